"""Open MPI's mpirun, and MPICH's mpiexec (Hydra, which Intel MPI and MVAPICH use too)."""

from samestep.launchers.placement import LOOPBACK, Placement
from samestep.launchers.variables import Variables


def openmpi_started(env: Variables) -> bool:
    return "OMPI_COMM_WORLD_RANK" in env or "OMPI_COMM_WORLD_SIZE" in env


def mpich_started(env: Variables) -> bool:
    # Not PMI_RANK, which `srun --mpi=pmi2` sets too.
    return "MPI_LOCALRANKID" in env


def read_openmpi(env: Variables) -> Placement:
    rank, size = env.place(("OMPI_COMM_WORLD_RANK",), ("OMPI_COMM_WORLD_SIZE",))
    local = env.place(("OMPI_COMM_WORLD_LOCAL_RANK",), ("OMPI_COMM_WORLD_LOCAL_SIZE",), within=size)
    job = f"openmpi/{env.get('PMIX_NAMESPACE')}" if "PMIX_NAMESPACE" in env else None
    return _with_rendezvous(env, Placement("openmpi", rank, size, *local), job)


def read_mpich(env: Variables) -> Placement:
    rank, size = env.place(("PMI_RANK",), ("PMI_SIZE",))
    local = env.place(("MPI_LOCALRANKID",), ("MPI_LOCALNRANKS",), within=size)
    return _with_rendezvous(env, Placement("mpich", rank, size, *local), job=None)


def _with_rendezvous(env: Variables, placement: Placement, job: str | None) -> Placement:
    return env.with_rendezvous(placement, LOOPBACK if placement.on_one_host else None, "rank 0's host", job)
