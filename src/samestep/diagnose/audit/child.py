"""A module to run with `OPTIONS SCRIPT [ARGUMENTS]`: the script, with every Step observed."""

import json
import os
import runpy
import sys

from samestep.diagnose.audit.replayer import Replayer
from samestep.diagnose.audit.tracer import Tracer


def main() -> None:
    options, sys.argv = json.loads(sys.argv[1]), sys.argv[2:]
    {"verify": Tracer, "replay": Replayer}[options.pop("task")](**options).install()
    sys.path.insert(0, os.path.dirname(os.path.realpath(sys.argv[0])))
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
