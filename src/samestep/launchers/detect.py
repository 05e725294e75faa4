"""Finds the launcher that started this process."""

from collections.abc import Mapping

from samestep.arguments import one_of
from samestep.launchers import ascend, mpi, msrun, paddle, pals, sagemaker, slurm, torchrun, unknown
from samestep.launchers.placement import LaunchError, Placement
from samestep.launchers.variables import Variables

__all__ = ["Placement", "detect"]

# A process inherits the variables of every launcher around it, so the innermost comes first. The first
# four start a host's workers, often from one task of MPI or Slurm. msrun may also export a rank table.
# MPI runs its daemons as a Slurm step.
_READERS = {
    "torchrun": (torchrun.started, torchrun.read),
    "paddle": (paddle.started, paddle.read),
    "msrun": (msrun.started, msrun.read),
    "ascend": (ascend.started, ascend.read),
    "openmpi": (mpi.openmpi_started, mpi.read_openmpi),
    "mpich": (mpi.mpich_started, mpi.read_mpich),
    "slurm": (slurm.started, slurm.read),
    "pals": (pals.started, pals.read),
    "sagemaker": (sagemaker.started, sagemaker.read),
}
_OUTER_RANKS = {
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",
    "SLURM_PROCID": "SLURM_STEP_NUM_TASKS",
}


def detect(env: Mapping[str, str], launcher: str = "auto") -> Placement:
    """The placement that a mapping of environment variables describes.

    Args:
        env: Such as `os.environ`. Nothing else is read, but for the files of a rank table or of PALS that it
            names, and under `srun --pty`, this process's parents.
        launcher: Forces "torchrun", "slurm", "openmpi", "mpich", "pals", "paddle", "msrun", "ascend",
            "sagemaker" or "none". "pytorch" means torchrun, and "mpi" whichever mpiexec is found.
    """
    one_of("launcher", launcher, ("auto", "none", "pytorch", "mpi", *_READERS))
    variables = Variables(env)
    if launcher == "auto":
        return _innermost(variables)
    if launcher == "none":
        return Placement()
    either_mpi = next(
        (name for name in ("openmpi", "mpich", "pals") if _READERS[name][0](variables)), "openmpi"
    )
    _, read = _READERS[{"pytorch": "torchrun", "mpi": either_mpi}.get(launcher, launcher)]
    try:
        return read(variables)
    except LaunchError as error:
        raise LaunchError(f"With launcher={launcher!r}: {error}") from None


def _innermost(env: Variables) -> Placement:
    for started, read in _READERS.values():
        if started(env):
            placement = read(env)
            if placement.launcher == "torchrun" and "LOCAL_WORLD_SIZE" not in env:
                _refuse_stale_rank(env)
            return placement
    if slurm.was_typed(env):
        return Placement(hint=slurm.TYPED_HINT)
    # Some of a launcher's variables are missing. Training alone on every process would be worse than the
    # error that its reader gives.
    if "RANK" in env or env.get("WORLD_SIZE") not in ("", "1"):
        return torchrun.read(env)
    if "RANK_TABLE_FILE" in env or env.get("RANK_SIZE") not in ("", "1"):
        return ascend.read(env)
    if env.get("PMI_SIZE") not in ("", "1"):
        return mpi.read_mpich(env)
    alone = unknown.read(env)
    return alone if alone.is_stray else Placement(hint=slurm.hint(env) or alone.hint)


def _refuse_stale_rank(env: Variables) -> None:
    """`export RANK=$SLURM_PROCID` in a batch script gives every task rank 0."""
    for rank, size in _OUTER_RANKS.items():
        if env.get(size) == env.get("WORLD_SIZE") and rank in env:
            if env.get(rank) != env.get("RANK"):
                raise LaunchError(
                    f"RANK={env.get('RANK')} contradicts {rank}={env.get(rank)[:40]!r}. Do not export RANK, "
                    "or choose the launcher with init(launcher=...)."
                )
            return
