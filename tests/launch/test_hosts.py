"""Several launchers on loopback, as hosts that come and go. tests/cluster cuts their links too."""

import os
import re
import runpy
import signal
import stat
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from samestep.checkpoint.store.folder import Folder
from support.cluster import Launch, digest_in, until
from support.marks import slow
from support.processes import free_port, run_on, samestep

WORKER = Path(__file__).with_name("worker.py")
LAUNCH = [sys.executable, "-m", "samestep", "launch"]


def train_alone(folder):
    return runpy.run_path(str(WORKER))["train"](folder, 0)


class Job(ExitStack):
    def __init__(self, folder, nnodes="1:4", endpoint=None):
        super().__init__()
        self.folder, self.hosts = folder, {}
        self._meeting = [
            "--nnodes",
            nnodes,
            "--rdzv-endpoint",
            endpoint or folder / "hosts",
            "--rdzv-id",
            "a/b",
        ]

    def start(self, name, *options):
        command = [*LAUNCH, *self._meeting, "--local-addr", "127.0.0.1", *options, WORKER, self.folder]
        self.hosts[name] = self.enter_context(Launch(*command, SAMESTEP_HOST=name))
        return self.hosts[name]

    @property
    def output(self):
        return "".join(host.output for host in self.hosts.values())

    def steps(self):
        """Each with its rank, the number of processes and its process's id."""
        path = self.folder / "steps"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [tuple(map(int, line.split())) for line in lines]

    def trains_on(self, processes, steps=12):
        """From now on, and for long enough to have a checkpoint in memory."""
        known = len(self.steps())
        try:
            until(
                lambda: [each[2] for each in self.steps()[known:]].count(processes) >= steps * processes, 120
            )
        except AssertionError:
            pytest.fail(self.output)

    def says(self, pattern):
        with suppress(AssertionError):
            until(lambda: re.search(pattern, self.output), 120)
        assert re.search(pattern, self.output), self.output

    def send(self, name, number):
        launcher = psutil.Process(self.hosts[name].process.pid)
        for process in [launcher, *launcher.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def ends_as_if_undisturbed(self, *names):
        last = max(step for step, *_ in self.steps()) + 30
        (other := self.folder / "undisturbed").mkdir()
        for folder in (other, self.folder):
            (folder / "next").write_text(str(last))
            (folder / "next").replace(folder / "last")
        assert [self.hosts[name].wait() for name in names] == [0] * len(names), self.output
        assert [digest_in(self.output)] == run_on(1, train_alone, other)


def test_hosts_join_and_are_lost_and_the_run_goes_on_from_memory_to_the_same_bits(tmp_path):
    with Job(tmp_path) as job:
        job.start("first")
        job.trains_on(1)
        job.start("second", "-n", 3)
        job.says(
            r"host second \(127.0.0.1\) joined. .* in memory, on 3 processes of 2 hosts: .* 0 steps done"
        )
        job.trains_on(3)
        taken = [step for step, rank, *_ in job.steps() if not rank]
        assert taken == list(range(len(taken)))
        job.send("first", signal.SIGKILL)
        job.says(r"host first \S+ was killed. .* from step \d+ in memory, on 3 processes of 1 host:")
        job.trains_on(3)
        os.kill(job.steps()[-1][3], signal.SIGKILL)
        job.says(r"rank \d on host second \S+ was ended by signal 9 in step \d+. .* in memory")
        assert not Folder(tmp_path / "checkpoints").slots()
        job.ends_as_if_undisturbed("second")
        job.says(r"% of \d+ s went into training. The start took .* 3 restarts cost")
    [meeting] = (tmp_path / "hosts").iterdir()
    assert stat.S_IMODE(meeting.stat().st_mode) == 0o700


@pytest.mark.slow
@pytest.mark.parametrize("meets_in", ["a folder", "a store"])
def test_a_spare_takes_the_place_of_a_frozen_host_and_a_host_that_is_told_to_stop_loses_nothing(
    tmp_path, meets_in
):
    (tmp_path / "sharded").touch()
    with Job(tmp_path, endpoint=meets_in == "a store" and f"127.0.0.1:{free_port()}") as job:
        job.start("a", "-n", 2)
        job.trains_on(2)
        job.start("b")
        job.trains_on(3)
        job.start("spare")
        job.says("waits as a spare")
        job.send("b", signal.SIGSTOP)
        job.says(r"host b \S+ did not answer for 3 s; host spare \S+ joined. .* in memory, on 3 processes")
        job.send("b", signal.SIGCONT)
        job.hosts["b"].wait_for("waits as a spare")
        job.hosts["spare"].process.terminate()
        assert job.hosts["spare"].wait() == 75
        job.says(r"host spare \S+ left on SIGTERM; host b \S+ joined. .* 0 steps done again")
        job.ends_as_if_undisturbed("a", "b")


@pytest.mark.slow
def test_too_few_hosts_save_and_wait_and_lost_copies_mean_the_disk(tmp_path):
    with Job(tmp_path, "3:3") as job:
        for name in "abc":
            job.start(name)
        job.trains_on(3)
        job.send("b", signal.SIGKILL)
        job.says("waiting with 2 hosts for the 3")
        [saved], taken = Folder(tmp_path / "checkpoints").published(), job.steps()
        assert saved.step == taken[-1][0] + 1 > 1
        job.start("d")
        job.trains_on(3, 30)
        assert job.steps()[len(taken)][0] == saved.step
        job.send("c", signal.SIGKILL)
        job.send("d", signal.SIGKILL)
        job.start("e")
        job.start("f")
        job.says(rf"from step {saved.step} on the disk, since both copies of a share in memory are lost")
        job.trains_on(3)
        job.ends_as_if_undisturbed("a", "e", "f")


@pytest.mark.slow
def test_a_long_step_is_no_failure_and_an_error_that_recurs_ends_the_job_on_every_host(tmp_path):
    # The first holds the GIL, as a long call into native code may.
    (tmp_path / "at-3").write_text("import ctypes; order.unlink(); ctypes.PyDLL(None).sleep(8)")
    (tmp_path / "at-20").write_text("order.unlink(); raise OSError('only once')")
    (tmp_path / "at-40").write_text("raise KeyError('every time')")
    with Job(tmp_path, "2:2") as job:
        hosts = [job.start(name) for name in "ab"]
        assert [host.wait() for host in hosts] == [1, 1]
        for host in hosts:
            assert "KeyError: 'every time'" in host.output
            assert "raised KeyError in step 40, as it did before, so the job ends." in host.output
        assert "raised OSError in step 20. Training goes on" in job.output
        assert [step for step, rank, *_ in job.steps() if rank].count(3) == 1


@pytest.mark.slow
def test_a_job_that_is_preempted_whole_goes_on_under_the_same_name(tmp_path):
    with Job(tmp_path, "2:2") as job:
        hosts = [job.start(name) for name in "ab"]
        job.trains_on(2)
        for host in hosts:
            host.process.terminate()
        assert [host.wait() for host in hosts] == [75, 75]
        for name in "cd":
            job.start(name)
        job.trains_on(2)
        job.says("new hosts go on with the unfinished job")
        taken = [step for step, rank, *_ in job.steps() if not rank]
        assert taken == list(range(len(taken)))
        job.ends_as_if_undisturbed("c", "d")


@pytest.mark.slow
def test_a_spare_that_was_not_there_when_the_last_host_left_takes_over(tmp_path):
    with Job(tmp_path, "1:1") as job:
        first = job.start("a")
        job.trains_on(1)
        job.start("spare").wait_for("waits as a spare")
        job.send("spare", signal.SIGSTOP)
        first.process.terminate()
        assert first.wait() == 75
        job.send("spare", signal.SIGCONT)
        job.trains_on(1)
        job.ends_as_if_undisturbed("spare")


@pytest.mark.slow
def test_a_host_whose_script_fails_as_it_joins_is_left_out(tmp_path):
    with Job(tmp_path) as job:
        job.start("a")
        job.trains_on(1)
        assert job.start("broken").wait() == 1
        job.says(r"on host broken \S+ raised FileNotFoundError as it joined, so that host is left out")
        job.trains_on(1)
        taken = [step for step, *_ in job.steps()]
        assert taken == list(range(len(taken)))
        job.ends_as_if_undisturbed("a")


@pytest.mark.slow
def test_the_whole_job_saves_and_ends_with_the_host_of_its_store(tmp_path):
    with Job(tmp_path, endpoint=f"127.0.0.1:{free_port()}") as job:
        first = job.start("store")
        job.trains_on(1)
        second = job.start("other")
        job.trains_on(2)
        first.process.terminate()
        assert [first.wait(), second.wait()] == [75, 75], job.output
        assert Folder(tmp_path / "checkpoints").published()[-1].step == job.steps()[-1][0] + 1


def checkpoint_files(process):
    links = (os.readlink(path) for path in Path(f"/proc/{process.pid}/fd").iterdir())
    return sum("samestep-checkpoint" in link for link in links)


@pytest.mark.slow
def test_one_host_keeps_a_bounded_number_of_nameless_files_and_restarts_a_frozen_process(tmp_path):
    with Job(tmp_path) as job:
        job.hosts["only"] = host = job.enter_context(
            Launch(*LAUNCH, "-n", 2, "--max-restarts", 1, WORKER, tmp_path)
        )
        job.trains_on(2, 100)
        host.process.send_signal(signal.SIGSTOP)
        assert 3 <= checkpoint_files(host.process) <= 6
        host.process.send_signal(signal.SIGCONT)
        os.kill(job.steps()[-1][3], signal.SIGSTOP)
        job.says(r"rank \d was frozen for 3 s in step \d+. Training goes on from step \d+ in memory")
        job.ends_as_if_undisturbed("only")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--nnodes 2:1", "MIN:MAX"),
        ("--nnodes 1:2", "needs --rdzv-endpoint"),
        ("--nnodes 1:2 --rdzv-endpoint hosts/", "needs --rdzv-id"),
        slow("--nnodes 2 --rdzv-id a --rdzv-endpoint localhost:port", "a port from 1 to 65535"),
        slow("--nnodes 2 --rdzv-id a --rdzv-endpoint s3://bucket/hosts", "a folder that all hosts see"),
        slow("--nnodes 2 --rdzv-id a --rdzv-endpoint /proc/hosts --local-addr 127.0.0.1", "cannot meet in"),
    ],
)
def test_flags_that_cannot_work_are_refused_with_the_way_out(tmp_path, options, words):
    done = samestep("launch", *options.split(), WORKER, cwd=tmp_path)
    assert (done.returncode, words in done.stderr, "Traceback" in done.stderr) == (1, True, False), (
        done.stderr
    )
