"""Draw docs/timeline.png from traces that `tutee bench --trace` wrote.

python docs/draw_timeline.py 1f1b.json tspipe.json
"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot as plt
from matplotlib.patches import Patch

COLOURS = {
    "teacher": "#e69f00",
    "student": "#56b4e9",
    "backward": "#0072b2",
    "optimiser": "#009e73",
    "communication": "#dddddd",
}


def main():
    files = [Path(name) for name in sys.argv[1:]]
    figure, rows = plt.subplots(
        len(files), figsize=(10, 1.3 * len(files) + 0.7), sharex=True, squeeze=False, layout="constrained"
    )
    for axes, file in zip(rows[:, 0], files, strict=True):
        events = [event for event in json.loads(file.read_text())["traceEvents"] if event["name"] in COLOURS]
        for event in events:
            axes.barh(
                f"rank {event['pid']}",
                event["dur"] / 1e6,
                left=event["ts"] / 1e6,
                color=COLOURS[event["name"]],
                edgecolor="white",
                linewidth=0.4,
            )
        axes.set_title(file.stem, loc="left")
        axes.invert_yaxis()
    rows[-1, 0].set_xlabel("seconds")
    handles = [Patch(color=colour, label=name.replace("communication", "waiting")) for name, colour in COLOURS.items()]
    figure.legend(handles=handles, loc="outside upper right", ncols=len(handles), frameon=False)
    figure.savefig(Path(__file__).with_name("timeline.png"), dpi=110)


if __name__ == "__main__":
    main()
