"""Starts a test's processes by forking a server that has done the imports, which take seconds."""

import multiprocessing
import os
import re
import sys
import threading
from functools import cache
from multiprocessing import forkserver
from pathlib import Path
from unittest.mock import patch

_COMMON = ["torch", "torch._dynamo", "numpy.ma", "numpy.random", "pytest", "hypothesis", "support.preload"]
# By what a test's file imports.
_LIBRARIES = {
    r"datasets|peft|transformers|support\.hf_cases": (
        *("datasets", "peft", "transformers.modeling_utils", "transformers.trainer"),
    ),
    r"lightning|accelerate|support\.(lightning|accelerate)_cases": ("lightning.pytorch", "accelerate"),
}
_starting = threading.Lock()


def fork(function, target, *args):
    """Runs `target(*args)` in a process that has the libraries which the file of `function` imports."""
    file = getattr(sys.modules.get(getattr(function, "__module__", None)), "__file__", None)
    process = multiprocessing.get_context("forkserver").Process(target=target, args=args)
    with _starting:
        # Those libraries read their variables as they are imported.
        settings = frozenset(item for item in os.environ.items() if item[0].startswith("HF_"))
        libraries = _libraries_of(file)
        server = _server(libraries, settings if libraries else None)
        with patch.object(forkserver, "connect_to_new_process", server.connect_to_new_process):
            process.start()
    return process


@cache
def _libraries_of(file):
    text = "" if file is None else Path(file).read_text()
    found = (
        names for words, names in _LIBRARIES.items() if re.search(rf"(?m)^ *(import|from) ({words})\b", text)
    )
    return next(found, ())


@cache
def _server(libraries, _settings):
    server = forkserver.ForkServer()
    server.set_forkserver_preload([*libraries, *_COMMON])
    path = os.pathsep.join(filter(None, (str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH"))))
    with patch.dict(os.environ, PYTHONPATH=path):
        server.ensure_running()
    return server
