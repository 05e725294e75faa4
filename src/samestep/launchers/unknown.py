"""The signs that launchers leave which samestep does not read."""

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


def hint(env: Variables) -> str | None:
    """For a process that runs alone, though something has given it a rank."""
    signs = [rank for rank, size in _RANKS.items() if env.get(size) != "1" or env.get(rank) != "0"]
    signs += [rank for rank in _TELLING_ABOVE_ZERO if env.get(rank) != "0"]
    if (sign := next((rank for rank in signs if env.get(rank).isdecimal()), None)) is None:
        return None
    return (
        f"{sign}={env.get(sign)[:20]} suggests a launcher that samestep does not know, so each process that "
        "it started trains alone. To train together, export RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT "
        "to each. If this is meant, pass init(launcher='none')."
    )
