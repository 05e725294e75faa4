"""The last import of the servers in forking.py."""

import gc
import importlib

import samestep

for name in samestep.__all__:
    getattr(samestep, name)
for name in ("hooks", "diagnose.checks.data", "diagnose.checks.passes"):
    importlib.import_module(f"samestep.{name}")
# A collection in a child would otherwise visit, and so copy, every page of the imports.
gc.freeze()
