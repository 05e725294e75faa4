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
_HUGGING_FACE = ["datasets", "peft", "transformers.modeling_utils", "transformers.trainer"]
_IMPORTS_THOSE = re.compile(
    r"^ *(import|from) (datasets|peft|transformers|support\.hf_cases)\b", re.MULTILINE
)
_starting = threading.Lock()


def fork(function, target, *args):
    """Runs `target(*args)` in a process that has the libraries which the file of `function` imports."""
    file = getattr(sys.modules.get(getattr(function, "__module__", None)), "__file__", None)
    process = multiprocessing.get_context("forkserver").Process(target=target, args=args)
    with _starting:
        # Those libraries read their variables as they are imported.
        settings = frozenset(item for item in os.environ.items() if item[0].startswith("HF_"))
        server = _server(settings if _uses_hugging_face(file) else None)
        with patch.object(forkserver, "connect_to_new_process", server.connect_to_new_process):
            process.start()
    return process


@cache
def _uses_hugging_face(file):
    return file is not None and bool(_IMPORTS_THOSE.search(Path(file).read_text()))


@cache
def _server(hugging_face):
    server = forkserver.ForkServer()
    server.set_forkserver_preload([*(_HUGGING_FACE if hugging_face is not None else ()), *_COMMON])
    path = os.pathsep.join(filter(None, (str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH"))))
    with patch.dict(os.environ, PYTHONPATH=path):
        server.ensure_running()
    return server
