"""The soak's scripts for transformers, Lightning and Accelerate, on launchers that come and go."""

import re
import sys
from contextlib import ExitStack
from itertools import pairwise

import psutil
import pytest

from support.cluster import Launch, until
from support.soak import soak

pytestmark = pytest.mark.slow


class Job(ExitStack):
    def __init__(self, folder, library):
        super().__init__()
        self.folder, self.library, self.hosts = folder, library, {}
        soak.set_last(folder, 10**6)

    def start(self, name, **variables):
        meeting = ["--nnodes=1:3", "--rdzv-id=job", f"--rdzv-endpoint={self.folder}/hosts"]
        command = [sys.executable, "-m", "samestep", "launch", *meeting, "--local-addr=127.0.0.1"]
        command += soak.command_of(self.library, self.folder)
        variables |= {"SAMESTEP_HOST": name, "STEP_SECONDS": "0.05"}
        self.hosts[name] = self.enter_context(Launch(*command, **variables))
        return self.hosts[name]

    def steps(self):
        return [each.steps for each in soak.steps_in(self.folder)]

    def trains_on(self, processes):
        """From now on, and past a save."""
        known = len(self.steps())
        until(lambda: [each.processes for each in soak.steps_in(self.folder)[known:]].count(processes) > 14)

    def ends_as_if_undisturbed(self, name):
        soak.set_last(self.folder, last := max(self.steps()) + 20)
        assert self.hosts[name].wait() == 0, self.hosts[name].output
        expected = soak.undisturbed(self.library, self.folder / "undisturbed", last)
        assert soak.digests_in(self.folder) == {expected}


@pytest.mark.parametrize("library", ["transformers", "lightning", "accelerate"])
def test_a_join_repeats_no_step_and_a_host_that_comes_after_all_are_lost_goes_on_from_the_disk(
    tmp_path, library
):
    with Job(tmp_path, library) as job:
        job.start("a")
        job.trains_on(1)
        job.start("b")
        job.trains_on(2)
        launchers = [psutil.Process(host.process.pid) for host in job.hosts.values()]
        for launcher in launchers:
            launcher.kill()
        job.start("c")
        until(lambda: re.search("samestep: launcher", job.hosts["c"].output))
        job.trains_on(1)
        job.ends_as_if_undisturbed("c")
        steps = job.steps()
    back = [(before, after) for before, after in pairwise(steps) if after != before + 1]
    assert len(back) <= 1 and all(0 <= before - after < 12 for before, after in back)


def test_an_accelerate_script_that_starts_over_is_stopped_for_one_host_only(tmp_path):
    with Job(tmp_path, "accelerate") as job:
        first = job.start("a", RESUMES="")
        job.trains_on(1)
        job.start("b", RESUMES="")
        first.wait_for("the script has not loaded its last save")
        job.start("c", RESUMES="")
        until(lambda: len(list(tmp_path.glob("hosts/*/*/pause"))) == 2)
        job.trains_on(2)
        job.ends_as_if_undisturbed("a")
        assert job.steps().count(1) == 2
