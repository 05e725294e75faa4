"""The names of benchmarks/elastic/cluster.py, which runs the soak's scripts and reads their logs."""

import runpy
from types import SimpleNamespace

from support.processes import ROOT

soak = SimpleNamespace(**runpy.run_path(str(ROOT / "benchmarks/elastic/cluster.py")))
