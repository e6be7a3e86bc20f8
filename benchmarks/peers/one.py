"""One measurement in a fresh process: python -m benchmarks.peers.one OPTIONS_AS_JSON SIDE WORK ARGUMENT..."""

import json
import sys
from types import SimpleNamespace


def main(options, side, work, *arguments):
    if side == "lightly":
        from benchmarks.peers import with_lightly as module
    else:
        from benchmarks.peers import with_tutee as module
    if side == "mkl":
        from tutee.nets.layers import linear

        linear.onednn_is_faster = lambda: False
    plain = {"fast": False} if side == "plain" else {}
    print(json.dumps(getattr(module, work)(SimpleNamespace(**json.loads(options)), *arguments, **plain)))


if __name__ == "__main__":
    main(*sys.argv[1:])
