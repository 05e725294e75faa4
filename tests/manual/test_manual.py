"""The manual builds, and its code runs. A page's ```python blocks are one script; ```py marks a fragment."""

import ast
import re
import runpy
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest

import samestep as ss
from support.processes import ROOT, agreed_on, run_on


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


def run_page(page, folder):
    with chdir(folder):
        sys.argv = ["page.py"]
        names = runpy.run_path(str(page), run_name="__main__")
        return ss.digest(names["model"]) if "model" in names else None


def script_of(page, folder):
    script = folder / "page.py"
    script.write_text(code_of(page))
    return script


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if code_of(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path):
    run_on(1, run_page, script_of(page, tmp_path), tmp_path)


def test_the_first_script_prints_one_digest(tmp_path):
    script, digests = script_of(ROOT / "docs/index.md", tmp_path), set()
    for size in (1, 3):
        (tmp_path / str(size)).mkdir()
        digests.add(agreed_on(size, run_page, script, tmp_path / str(size)))
    assert len(digests - {None}) == len(digests) == 1


def test_it_builds_in_strict_mode(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    built = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    reference = (tmp_path / "api/index.html").read_text()
    assert [name for name in ss.__all__ if f'id="samestep.{name}"' not in reference] == []


def test_type_checkers_see_every_public_name():
    tree = ast.parse(Path(ss.__file__).read_text())
    homes = {
        alias.name: node.module.removeprefix("samestep.")
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.module.startswith("samestep.")
        for alias in node.names
    }
    assert homes == ss._HOMES
