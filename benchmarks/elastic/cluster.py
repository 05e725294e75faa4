"""Hosts that are network namespaces on one bridge, and the faults that can befall them. It needs root."""

import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

HERE = Path(__file__).parent
JOBS = {
    "step": ["plain.py"],
    "sharded": ["plain.py", "sharded"],
    "transformers": ["hf_trainer.py"],
    "lightning": ["lightning_module.py"],
    "accelerate": ["accelerate_loop.py"],
}


class Logged(NamedTuple):
    time: float
    steps: int
    processes: int
    pid: int


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


def command_of(job, folder):
    script, *rest = JOBS[job]
    return [str(HERE / script), str(folder), *rest]


def steps_in(folder):
    """A kill may have cut a line short."""
    lines = (folder / "steps").read_text().split("\n")[:-1] if (folder / "steps").exists() else []
    return [Logged(float(at), *map(int, rest)) for at, *rest in map(str.split, lines) if len(rest) == 3]


def set_last(folder, step):
    (folder / "next").write_text(str(step))
    (folder / "next").replace(folder / "last")


def digests_in(folder):
    return {path.read_text() for path in folder.glob("digest-*")} - {""}


def undisturbed(job, folder, steps):
    """The digest of one process under plain Python."""
    folder.mkdir()
    set_last(folder, steps)
    variables = os.environ | {"STEP_SECONDS": "0", "SAVE_EVERY": str(10**6)}
    subprocess.run([sys.executable, *command_of(job, folder)], check=True, capture_output=True, env=variables)
    [digest] = digests_in(folder)
    return digest


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"nothing has happened for {seconds} s")
        time.sleep(0.02)
    return found


class Host:
    def __init__(self, cluster, number):
        self.number, self.address, self.space = number, f"10.214.0.{number + 1}", f"{cluster.name}-{number}"
        self._port, self.log = (
            f"-n {cluster.name} link set port{number}",
            cluster.folder / f"host{number}.log",
        )
        self.launcher, self.is_frozen, self.is_cut = None, False, False

    @property
    def is_up(self):
        return self.launcher is not None and self.launcher.poll() is None

    @property
    def is_well(self):
        return self.is_up and not (self.is_frozen or self.is_cut)

    def start(self, *command, **variables):
        own = {"SAMESTEP_HOST": f"host{self.number}", "GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "1"}
        with self.log.open("a") as log:
            self.launcher = subprocess.Popen(
                ["ip", "netns", "exec", self.space, sys.executable, *map(str, command)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | own | variables,
            )

    def processes(self):
        with suppress(psutil.Error):
            return [own := psutil.Process(self.launcher.pid), *own.children(recursive=True)]
        return []

    def workers(self):
        """They have threads, which a launcher's standby lacks."""
        found = []
        for process in self.processes()[1:]:
            with suppress(psutil.Error):
                found += [process] * (process.num_threads() > 3)
        return found

    def send(self, number):
        for process in self.processes() if self.is_up else ():
            with suppress(psutil.Error):
                process.send_signal(number)

    def kill(self):
        self.send(signal.SIGKILL)
        self.is_frozen = False
        if self.launcher is not None:
            self.launcher.wait()

    def freeze(self):
        self.is_frozen = True
        self.send(signal.SIGSTOP)
        self.send(signal.SIGSTOP)  # For one that was being forked.

    def cut(self):
        """Its packets vanish, and its own link stays up."""
        self.is_cut = True
        ip(f"{self._port} nomaster")

    def heal(self):
        self.send(signal.SIGCONT)
        ip(f"{self._port} master bridge0")
        self.is_frozen = self.is_cut = False


class Cluster(ExitStack):
    def __init__(self, folder, count):
        super().__init__()
        self.name, self.folder = f"samestep{os.getpid()}", folder
        self.hosts = [Host(self, number) for number in range(count)]

    def __enter__(self):
        with ExitStack() as undo:
            for space in (self.name, *(host.space for host in self.hosts)):
                ip(f"netns add {space}")
                undo.callback(ip, f"netns delete {space}")
            add = f"-n {self.name} link add"
            ip(f"{add} bridge0 up type bridge")
            for host in self.hosts:
                ip(f"{add} port{host.number} up type veth peer name eth0 netns {host.space}")
                ip(f"-n {host.space} address add {host.address}/24 dev eth0")
                ip(f"-n {host.space} link set lo up")
                ip(f"-n {host.space} link set eth0 up")
                host.heal()
                undo.callback(host.kill)
            self.push(undo.pop_all())
        return self

    def launch(self, host, job, processes=1, nnodes="1:3", **variables):
        meeting = ["--nnodes", nnodes, "--rdzv-endpoint", self.folder / "hosts", "--rdzv-id", "job"]
        launch = ["-m", "samestep", "launch", "-n", processes, *meeting, "--local-addr", host.address]
        host.start(*launch, *command_of(job, self.folder), **variables)

    def logs(self):
        return "".join(
            f"== {host.log.name}\n{host.log.read_text()}" for host in self.hosts if host.log.exists()
        )
