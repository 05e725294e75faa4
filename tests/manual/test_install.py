"""What a user installs, run away from the checkout. Dependencies are borrowed from this environment."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from support.processes import ROOT


def call(*command, **options):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=env, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(folder):
    call(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


def git_url(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    return f"git+{ROOT.as_uri()}@{call('git', 'rev-parse', 'HEAD', cwd=ROOT).strip()}"


@pytest.mark.parametrize("source", [wheel, pytest.param(git_url, marks=pytest.mark.slow)])
def test_an_install_runs_the_digits_example(source, tmp_path):
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    packages = next(tmp_path.glob("env/lib/*/site-packages"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    options = "--no-deps", "--no-build-isolation", "--ignore-installed", "--no-compile"
    call(python, "-m", "pip", "install", *options, source(tmp_path))
    shutil.copy(ROOT / "examples/digits.py", tmp_path)

    assert (packages / "samestep/py.typed").exists()
    where = call(python, "-c", "import samestep; print(samestep.__file__)", cwd=tmp_path)
    assert where.startswith(str(packages))
    assert "verify" in call(tmp_path / "env/bin/samestep", "--help")
    assert "\ndigest " in call(python, "digits.py", "--steps=5", cwd=tmp_path)
