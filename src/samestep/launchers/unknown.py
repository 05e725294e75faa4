"""The signs that launchers leave which samestep does not read."""

from samestep.launchers.placement import Placement
from samestep.launchers.variables import Variables

# Each variable for a rank, with that for the size where there is one.
_RANKS = {
    "PMIX_RANK": "PMIX_SIZE",
    "PMI_RANK": "PMI_SIZE",
    "PMI_ID": "PMI_SIZE",
    "MV2_COMM_WORLD_RANK": "MV2_COMM_WORLD_SIZE",
    "MPIRUN_RANK": "MPIRUN_NPROCS",
    "FLUX_TASK_RANK": "FLUX_JOB_SIZE",
    "JSM_NAMESPACE_RANK": "JSM_NAMESPACE_SIZE",
    "HOROVOD_RANK": "HOROVOD_SIZE",
    "ALPS_APP_PE": "",
    "PALS_LOCAL_RANKID": "PALS_LOCAL_SIZE",
    "MP_CHILD": "MP_PROCS",
    "AWS_BATCH_JOB_NODE_INDEX": "AWS_BATCH_JOB_NUM_NODES",
}
# Platforms set these to 0 for a single process too.
_TELLING_ABOVE_ZERO = ("LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "RANK_ID", "MPI_RANK", "SLURM_PROCID")


def read(env: Variables) -> Placement:
    """For a process that no known launcher has started, though something may have given it a rank."""
    ranks = {name: env.get(name) for name in (*_RANKS, *_TELLING_ABOVE_ZERO) if env.get(name).isdecimal()}
    sizes = {name: env.get(_RANKS.get(name, "")) for name in ranks}
    certain = [name for name in ranks if ranks[name].strip("0") or sizes[name] not in ("", "1")]
    likely = [name for name in ranks if name in _RANKS and not sizes[name]]
    if (sign := next(iter(certain + likely), None)) is None:
        return Placement()
    hint = (
        f"{sign}={ranks[sign][:20]} suggests a launcher that samestep does not know, so each process that it "
        "started would train alone. To train together, export RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT "
        "to each. If this is meant, pass init(launcher='none')."
    )
    return Placement(hint=hint, is_stray=bool(certain))
