"""One measurement in a fresh process: python -m benchmarks.peers.one OPTIONS_AS_JSON SIDE WORK ARGUMENT..."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace


def main(options, side, work, *arguments):
    given, more = SimpleNamespace(**json.loads(options)), {"fast": False} if side == "plain" else {}
    if work == "launches":  # The simulated device must come before tutee.
        from benchmarks.peers.launches import measured

        print(json.dumps(measured(side, *arguments)))
        return
    if work == "command":
        from benchmarks.peers import commands as module

        more = {"source": given.released if side == "released" else str(Path(__file__).parents[2] / "src")}
    elif side == "lightly":
        from benchmarks.peers import with_lightly as module
    elif side == "anomalib":
        from benchmarks.peers import with_anomalib as module
    elif side in ("timm", "onnx"):
        from benchmarks.peers import with_timm as module
    else:
        from benchmarks.peers import with_tutee as module
    if side == "mkl":
        from tutee.nets.layers import linear

        linear.onednn_is_faster = lambda: False
    print(json.dumps(getattr(module, work)(given, *arguments, **more)))


if __name__ == "__main__":
    main(*sys.argv[1:])
