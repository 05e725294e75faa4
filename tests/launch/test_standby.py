"""A restart's processes are forks of one that has done the imports, and must not be told from new ones."""

import json

import pytest

from samestep.launch.imports import leading_imports
from support.processes import samestep


def write(folder, **files):
    for name, text in files.items():
        (path := folder / f"{name.replace('__in__', '/')}.py").parent.mkdir(exist_ok=True)
        path.write_text(text)
    return folder / "script.py"


def test_imports_are_followed_through_the_scripts_own_modules_until_a_line_could_change_them(tmp_path):
    script = write(
        tmp_path,
        script="import os, own\nfrom parts.first import name\nimport json\nos.environ['A'] = ''\nimport late",
        own="import own\nA = os.environ['A']\nimport numpy as np\ndef f():\n    import inner",
        parts__in__first="from . import second\nfrom .third import name",
        parts__in__second="from torch import nn",
        parts__in__third="import csv\nnot python",
    )
    assert leading_imports(script)[0] == [
        "import os",
        "import numpy",
        "from torch import nn",
        "import csv",
        "import json",
    ]


def test_a_call_that_may_lead_to_such_a_line_ends_them_too(tmp_path):
    setup = "def setup():\n    os.environ.update(A='')"
    script = write(tmp_path, script="import csv, own\nsettings = own.setup()\nimport late", own=setup)
    assert leading_imports(script) == (["import csv"], False)
    assert leading_imports(write(tmp_path, script="import own, late")) == (["import late"], False)
    assert leading_imports(write(tmp_path, script="rate = abs(1)\nimport late")) == (["import late"], True)


SCRIPT = """
import json, os, sys
import keeps_rank, starts_thread, seeds
try:
    raise ValueError
except ValueError as error:
    file = error.__traceback__.tb_frame.f_code.co_filename
facts = [__name__, __file__, file, sys.argv, sys.path[0], sys.modules["__main__"].__dict__ is globals()]
facts += [seeds.random.random(), seeds.numpy.random.rand()]
facts += [keeps_rank.RANK == os.environ["RANK"], starts_thread.THREAD.is_alive()]
os.write(1, (json.dumps(facts) + "\\n").encode())
"""


@pytest.mark.slow
def test_a_fork_sees_what_a_new_process_would(tmp_path, monkeypatch):
    (library := tmp_path / "library").mkdir()
    threaded = "from threading import *\nTHREAD = Thread(target=Event().wait, daemon=True)\nTHREAD.start()"
    write(library, keeps_rank="import os\nRANK = os.getenv('RANK')", starts_thread=threaded)
    write(library, seeds="import random, numpy\nrandom.seed(1)\nnumpy.random.seed(1)")
    monkeypatch.setenv("PYTHONPATH", str(library), prepend=":")
    write(tmp_path, script=SCRIPT)
    new, forked = (
        samestep(
            "launch", "-n", 2, "--max-restarts", restarts, "script.py", "-x", cwd=tmp_path
        ).stdout.splitlines()
        for restarts in (0, 1)
    )
    assert forked == new and len(new) == 2 and json.loads(new[0])[-2:] == [True] * 2
