"""Slurm's srun. The step's variables count, since a step may use only part of the allocation."""

import os
import re
import shutil
import subprocess
from contextlib import suppress
from itertools import chain, count, pairwise, takewhile

from samestep.launchers.nodelist import nodes_in
from samestep.launchers.placement import LaunchError, Placement
from samestep.launchers.variables import Variables

# Step ids from here up mark the batch script and salloc's interactive shell.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
_NODE_LISTS = ("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
_COMPONENT_LISTS = [f"SLURM_{job}NODELIST_{kind}_GROUP_" for kind in ("HET", "PACK") for job in ("JOB_", "")]
_SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish"}
TYPED_HINT = (
    "This script was started in the shell of `srun --pty`, so it runs as one process. Start it with "
    "`srun --overlap` for several. If every task did start it, pass init(launcher='slurm')."
)


def started(env: Variables) -> bool:
    in_step = "SLURM_STEP_ID" in env and env.number("SLURM_STEP_ID", high=2**32) < _FIRST_SPECIAL_STEP
    return in_step and not was_typed(env)


def read(env: Variables) -> Placement:
    ranks, sizes = env.first("SLURM_PROCID"), env.first("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
    rank, size = env.place((ranks,), (sizes,))
    local_rank, local_size = env.number("SLURM_LOCALID"), _tasks_on_node(env, size)
    if local_rank >= local_size:
        raise LaunchError(f"SLURM_LOCALID={local_rank} contradicts the {local_size} tasks of this node.")
    placement = Placement("slurm", rank, size, local_rank, local_size)
    return env.with_rendezvous(placement, _likeliest_node(env), env.first(*_NODE_LISTS), step_name(env))


def step_name(env: Variables) -> str:
    return "/".join(["slurm", *map(env.get, ("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID"))])


def step_nodes(env: Variables) -> list[str]:
    return list(nodes_in(env, env.first(*_NODE_LISTS)))


def hint(env: Variables) -> str | None:
    """For a process that runs alone in an allocation made for several."""
    tasks = env.get("SLURM_NTASKS")
    if "SLURM_JOB_ID" not in env or not tasks.isdecimal() or tasks == "1":
        return None
    return f"This Slurm job has {tasks} tasks, but the script runs as one process. Start it with srun."


def node_addresses(env: Variables) -> dict[str, str]:
    """Asks the controller, for nodes whose names are no host names."""
    if shutil.which("scontrol") is None:
        return {}
    command = ["scontrol", "--oneliner", "show", "node", env.get(env.first(*_NODE_LISTS))]
    try:
        shown = subprocess.run(command, capture_output=True, text=True, timeout=60)
    except subprocess.TimeoutExpired:
        return {}
    return dict(re.findall(r"\bNodeName=(\S+).*?\bNodeAddr=(\S+)", shown.stdout))


def was_typed(env: Variables) -> bool:
    """Under `srun -n4 --pty bash`, the other three shells end at once, and task 0's keeps its variables."""
    size = env.get("SLURM_STEP_NUM_TASKS") or env.get("SLURM_NTASKS")
    if "SLURM_PTY_PORT" not in env or env.get("SLURM_PROCID") != "0" or size == "1":
        return False
    import psutil

    # The variable also reaches `srun --pty python`, and every step that is started from that shell.
    with suppress(psutil.Error):
        for process in (own := psutil.Process(), *own.parents()):
            if _is_interactive_shell(process.cmdline()):
                break
            if str(process.pid) == env.get("SLURM_TASK_PID"):
                return False
    return True


def _is_interactive_shell(command: list[str]) -> bool:
    """One that was given neither a script nor a command."""
    if not command or os.path.basename(command[0]).lstrip("-") not in _SHELLS:
        return False
    return all(
        word.startswith("-") or before in ("--rcfile", "--init-file") for before, word in pairwise(command)
    )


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
            # A heterogeneous step numbers its nodes in one order, and lists their counts in another.
            ranks = env.get("SLURM_GTIDS").split(",")
            return len(ranks) if env.get("SLURM_PROCID") in ranks and len(ranks) in dict(counts) else tasks
        node -= nodes
    raise LaunchError(f"SLURM_NODEID={env.get('SLURM_NODEID')} lies beyond the nodes of {name}.")


def _likeliest_node(env: Variables) -> str:
    """Rank 0's. The step's list is sorted, while its ranks follow a heterogeneous job's components."""
    components = [
        name
        for prefix in _COMPONENT_LISTS
        for name in takewhile(env.__contains__, (f"{prefix}{number}" for number in count()))
    ]
    in_step = set(step_nodes(env) if components else ())
    by_component = (node for name in components for node in nodes_in(env, name) if node in in_step)
    return next(chain(by_component, nodes_in(env, env.first(*_NODE_LISTS))))
