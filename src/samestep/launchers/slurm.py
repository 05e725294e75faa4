"""Slurm's srun. The step's variables count, since a step may use only part of the allocation."""

import re
import shutil
import subprocess

from braceexpand import braceexpand

from samestep.launchers.placement import LaunchError, Placement
from samestep.launchers.variables import MAX_PROCESSES, Variables

# Step ids from here up mark the batch script and salloc's interactive shell.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
_RANGE = r"\d{1,18}(?:-\d{1,18})?"
_HOSTS = rf"(?:[\w.-]|\[{_RANGE}(?:,{_RANGE})*\])+"


def started(env: Variables) -> bool:
    return "SLURM_STEP_ID" in env and env.number("SLURM_STEP_ID", high=2**32) < _FIRST_SPECIAL_STEP


def read(env: Variables) -> Placement:
    ranks, sizes = env.first("SLURM_PROCID"), env.first("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
    rank, size = env.place((ranks,), (sizes,))
    local_rank, local_size = env.number("SLURM_LOCALID"), _tasks_on_node(env, size)
    if local_rank >= local_size:
        raise LaunchError(f"SLURM_LOCALID={local_rank} contradicts the {local_size} tasks of this node.")
    nodes = env.first("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    job = "/".join(map(env.get, ("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID")))
    placement = Placement("slurm", rank, size, local_rank, local_size)
    return env.with_rendezvous(placement, _first_node(nodes, env.get(nodes)), nodes, f"slurm/{job}")


def hint(env: Variables) -> str | None:
    """For a process that runs alone in an allocation made for several."""
    tasks = env.get("SLURM_NTASKS")
    if "SLURM_JOB_ID" not in env or not tasks.isdecimal() or tasks == "1":
        return None
    return f"This Slurm job has {tasks} tasks, but the script runs as one process. Start it with srun."


def node_address(node: str) -> str | None:
    """Asks the controller, for a node whose name is no host name."""
    if shutil.which("scontrol") is None:
        return None
    try:
        shown = subprocess.run(["scontrol", "show", "node", node], capture_output=True, text=True, timeout=60)
    except subprocess.TimeoutExpired:
        return None
    found = re.search(r"\bNodeAddr=(\S+)", shown.stdout)
    return found[1] if found else None


def _tasks_on_node(env: Variables, size: int) -> int:
    name = env.first("SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE")
    runs = [re.fullmatch(r"(\d{1,7})(?:\(x(\d{1,7})\))?", run) for run in env.get(name).split(",")]
    if not all(runs):
        raise LaunchError(f"{name}={env.get(name)[:80]!r} is not a list of task counts such as '4(x2),3'.")
    counts = [(int(run[1]), int(run[2] or 1)) for run in runs if run]
    if sum(tasks * nodes for tasks, nodes in counts) != size:
        raise LaunchError(f"{name}={env.get(name)[:80]} contradicts the step's {size} tasks (SLURM_NTASKS).")
    node = env.number("SLURM_NODEID")
    for tasks, nodes in counts:
        if node < nodes:
            return tasks
        node -= nodes
    raise LaunchError(f"SLURM_NODEID={env.get('SLURM_NODEID')} lies beyond the nodes of {name}.")


def _first_node(name: str, nodes: str) -> str:
    listed = re.match(rf"({_HOSTS})(?:,|$)", nodes, re.ASCII)
    spans = re.findall(r"(?<=[\[,])(\d+)-(\d+)", listed[1]) if listed else []
    if not listed or not all(0 <= int(last) - int(first) <= MAX_PROCESSES for first, last in spans):
        raise LaunchError(f"{name}={nodes[:80]!r} is not a Slurm node list such as 'gpu[01-04,07]'.")

    def in_braces(group: re.Match[str]) -> str:
        ranges = [re.sub(r"(\d+)-(\d+)", r"{\1..\2}", part) for part in group[1].split(",")]
        return ranges[0] if len(ranges) == 1 else "{" + ",".join(ranges) + "}"

    return next(braceexpand(re.sub(r"\[(.*?)\]", in_braces, listed[1])))
