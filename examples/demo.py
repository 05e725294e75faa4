"""Trains digits.py on 1, 2 and 3 processes, then kills a run on 2 and finishes it on 3. All end alike.

python examples/demo.py [--steps 400]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

DIGITS = Path(__file__).with_name("digits.py")


def command(processes, *arguments):
    return [sys.executable, "-m", "samestep", "launch", "-n", str(processes), str(DIGITS), *arguments]


def train(title, processes, *arguments):
    """Prints a row, and returns the digest."""
    done = subprocess.run(command(processes, *arguments), capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    said = dict(line.rsplit(" ", 1) for line in done.stdout.splitlines())
    if "--checkpoints" in arguments:
        title += f" from step {said['resumed at step']}"
    print(f"{title:<44}{said['accuracy']:<10}{said['digest'][:24]}", flush=True)
    return said["digest"]


def kill_after_a_save(processes, folder, *arguments):
    """SIGKILL takes the launcher, and its processes with it."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command(processes, *arguments), **quiet) as job:
        while not any(Path(folder).glob("*/manifest.json")):
            if job.poll() is not None:
                sys.exit(f"The run ended before it could be killed: {' '.join(job.args)}")
            time.sleep(0.01)
        if sys.platform == "linux":
            job.kill()
        else:
            job.terminate()  # Elsewhere, they would outlive a killed launcher.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    steps = parser.parse_args().steps
    length = ["--steps", str(steps)]
    print(f"{'run':<44}{'accuracy':<10}digest of the weights", flush=True)
    digests = [
        train(title, n, *length) for n, title in enumerate(["1 process", "2 processes", "3 processes"], 1)
    ]
    with tempfile.TemporaryDirectory() as folder:
        saving = [*length, "--checkpoints", folder, "--every", str(max(1, steps // 4))]
        kill_after_a_save(2, folder, *saving)
        digests.append(train("killed on 2, finished on 3", 3, *saving))
    if len(set(digests)) > 1:
        sys.exit("The digests differ.")
    print("The same weights, bit for bit.")


if __name__ == "__main__":
    main()
