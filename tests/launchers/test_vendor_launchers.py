"""The vendors' own launchers start the digits example. `install-vendors` installs them."""

import os
from pathlib import Path

import pytest

from support.cluster import DIGITS, digest_in, output_of
from support.processes import ROOT

VENDORS = Path(os.environ.get("SAMESTEP_VENDORS", ROOT / ".venv-vendors"), "bin").absolute()
# They listen on every interface, so they get a network of their own. That needs no root.
ALONE = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'PATH=$PATH:/sbin ip link set lo up && exec "$@"',
    "sh",
]

pytestmark = [
    pytest.mark.vendor,
    pytest.mark.skipif(not (VENDORS / "msrun").exists(), reason="run tests/launchers/install-vendors"),
]


@pytest.fixture(scope="module")
def digest():
    return digest_in(output_of(*DIGITS))


@pytest.mark.parametrize("options", [[], ["--ips=127.0.0.1", "--start_port=6070"]])
def test_paddle(digest, tmp_path, options):
    launch = [VENDORS / "python", "-m", "paddle.distributed.launch", "--nproc_per_node=2", *options]
    output_of(*ALONE, *launch, *DIGITS, cwd=tmp_path)
    log = (tmp_path / "log/workerlog.0").read_text()
    assert "launcher paddle, 2 processes" in log
    assert digest_in(log) == digest


def test_msrun(digest, tmp_path):
    launch = [VENDORS / "msrun", "--worker_num=2", "--local_worker_num=2", "--join=True"]
    output_of(*ALONE, *launch, DIGITS[1], cwd=tmp_path)
    log = (tmp_path / "worker_0.log").read_text()
    assert "launcher msrun, 2 processes" in log
    assert digest_in(log) == digest
    assert "msrun's scheduler" in (tmp_path / "scheduler.log").read_text()
