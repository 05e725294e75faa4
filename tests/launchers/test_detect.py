import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from samestep import detect
from samestep.launchers import slurm
from samestep.launchers.placement import LaunchError
from samestep.launchers.variables import Variables

DATA = Path(__file__).parents[1] / "data"
CASES = {
    case["name"]: case for case in json.loads((DATA / "launcher_environments.json").read_text())["cases"]
}
NODELISTS = json.loads((DATA / "nodelists.json").read_text())

TORCHRUN, SRUN, OPENMPI, MPICH = (
    CASES[name]["env"]
    for name in ("torchrun-2-rank1", "srun-N2-n4-rank2", "openmpi-2-rank1", "mpich-2-rank1")
)
PADDLE = {
    "PADDLE_GLOBAL_RANK": "3",
    "PADDLE_TRAINER_ID": "3",
    "PADDLE_GLOBAL_SIZE": "4",
    "PADDLE_TRAINERS_NUM": "4",
    "PADDLE_LOCAL_RANK": "1",
    "PADDLE_LOCAL_SIZE": "2",
    "PADDLE_MASTER": "10.0.0.1:6170",
    "PADDLE_TRAINER_ENDPOINTS": "10.0.0.1:6171,10.0.0.1:6172,10.0.0.2:6171,10.0.0.2:6172",
    "FLAGS_selected_gpus": "5",
}
MSRUN = {
    "MS_ROLE": "MS_WORKER",
    "MS_NODE_ID": "3",
    "RANK_ID": "3",
    "MS_WORKER_NUM": "4",
    "RANK_SIZE": "4",
    "DEVICE_ID": "1",
    "MS_SCHED_HOST": "10.0.0.1",
    "MS_SCHED_PORT": "8118",
    "RANK_TABLE_FILE": "absent.json",
}
BY_HAND = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "head", "MASTER_PORT": "1234"}


def place(placement):
    names = ("launcher", "rank", "world_size", "local_rank", "local_world_size")
    return tuple(getattr(placement, name) for name in names)


def address(placement):
    return placement.master_addr, placement.master_port


@pytest.mark.parametrize("name", CASES)
def test_recorded_environments(name):
    placement = detect(CASES[name]["env"])
    assert {field: getattr(placement, field) for field in CASES[name]["expect"]} == CASES[name]["expect"]


@pytest.mark.parametrize("case", NODELISTS["cases"], ids=lambda case: case["nodelist"])
def test_slurm_meets_on_the_steps_first_node(case):
    assert detect({**SRUN, "SLURM_STEP_NODELIST": case["nodelist"]}).master_addr == case["hosts"][0]


@pytest.mark.parametrize("case", NODELISTS["cases"], ids=lambda case: case["nodelist"])
def test_node_lists_give_the_nodes_that_slurm_gives(case):
    nodes = slurm.step_nodes(Variables({"SLURM_STEP_NODELIST": case["nodelist"]}))
    assert sorted(nodes) == sorted(case["hosts"])


def test_a_vast_node_list_is_not_expanded():
    assert detect({**SRUN, "SLURM_STEP_NODELIST": "n" + "[0-999999]" * 200}).master_addr == "n" + "0" * 200


@pytest.mark.parametrize("kind", ["HET", "PACK"])
def test_a_heterogeneous_step_starts_on_its_first_component(kind):
    """Rank 2 of `srun -w node2 -n1 : -w node1 -n2`, as Slurm 22.05 describes it."""
    step = {"PROCID": "2", "LOCALID": "1", "NODEID": "1", "GTIDS": "1,2", "STEP_NUM_TASKS": "3"}
    step |= {"STEP_TASKS_PER_NODE": "2,1", "STEP_NODELIST": "node[1-2]"}
    step |= {f"JOB_NODELIST_{kind}_GROUP_0": "node2", f"JOB_NODELIST_{kind}_GROUP_1": "node1"}
    env = SRUN | {f"SLURM_{name}": value for name, value in step.items()}
    assert (place(detect(env)), detect(env).master_addr) == (("slurm", 2, 3, 1, 2), "node2")
    assert detect(env | {f"SLURM_JOB_NODELIST_{kind}_GROUP_0": "unused"}).master_addr == "node1"


def test_the_shell_of_srun_pty_is_no_launcher_but_a_task_of_it_is():
    env = SRUN | {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_PTY_PORT": "40000", "PMI_SIZE": "4"}
    typed = detect(env | {"SLURM_TASK_PID": "0"})
    assert typed.world_size == 1 and "srun --pty" in typed.hint
    assert detect(env | {"SLURM_TASK_PID": str(os.getpid())}).world_size == 4
    assert detect(env | {"SLURM_PROCID": "1"}).world_size == detect(env, "slurm").world_size == 4


def test_pals():
    env = {"PALS_RANKID": "3", "PMIX_RANK": "3", "PALS_LOCAL_RANKID": "1", "PALS_LOCAL_SIZE": "2"}
    for size in ("PMI_SIZE", "WORLD_SIZE"):
        assert place(detect(env | {size: "4", "PALS_APINFO": __file__})) == ("pals", 3, 4, 1, 2)
    assert detect(env | {"PMI_SIZE": "4"}, "mpi").launcher == "pals"
    assert detect(SRUN | env).launcher == "slurm"
    with pytest.raises(LaunchError, match=r"PALS_RANKID=3 .* Export WORLD_SIZE"):
        detect({"PALS_RANKID": "3", "PMIX_RANK": "3"})
    assert "Export WORLD_SIZE" in detect({"PALS_RANKID": "0"}).hint


def test_sagemaker():
    env = {"SM_HOSTS": '["algo-2", "algo-10", "algo-1"]', "SM_CURRENT_HOST": "algo-2", "SM_NUM_GPUS": "1"}
    assert (place(found := detect(env)), found.master_addr) == (("sagemaker", 2, 3, 0, 1), "algo-1")
    assert found.hint is None and "one of its 8 GPUs" in detect(env | {"SM_NUM_GPUS": "8"}).hint
    told = detect(env | {"MASTER_ADDR": "algo-2", "MASTER_PORT": "7777"})
    assert (told.rank, *address(told)) == (0, "algo-2", 7777)
    group = detect(env | {"SM_CURRENT_INSTANCE_GROUP_HOSTS": '["algo-10","algo-2"]', "MASTER_ADDR": "algo-1"})
    assert (group.rank, group.world_size, group.master_addr) == (1, 2, "algo-10")
    assert detect(env | {"SM_CURRENT_INSTANCE_GROUP_HOSTS": "[]"}) == found
    assert detect(env | {"SM_HOSTS": '["algo-2"]'}).launcher == "none"
    assert [detect(env | inner).launcher for inner in (TORCHRUN, OPENMPI)] == ["torchrun", "openmpi"]
    for fault in {"SM_HOSTS": "algo-1,algo-2"}, {"SM_HOSTS": "[1, 2]"}, {"SM_CURRENT_HOST": "algo-3"}:
        with pytest.raises(LaunchError, match=next(iter(fault))):
            detect(env | fault)


def test_an_unknown_launchers_rank_gets_a_hint():
    for name in ("PMIX_RANK", "PMI_RANK", "FLUX_TASK_RANK", "ALPS_APP_PE", "LOCAL_RANK", "SLURM_PROCID"):
        found = detect({name: "3", "SLURM_JOB_ID": "1", "SLURM_NTASKS": "4"})
        assert found.is_stray and found.hint.startswith(f"{name}=3 suggests a launcher")
    assert detect({"FLUX_TASK_RANK": "0", "FLUX_JOB_SIZE": "2"}).is_stray
    maybe_alone = detect({"PMIX_RANK": "0"})
    assert maybe_alone.hint and not maybe_alone.is_stray
    for env in (
        {"LOCAL_RANK": "0"},
        {"LOCAL_RANK": "-1"},
        {"PMI_RANK": "0", "PMI_SIZE": "1"},
        {"LORA_RANK": "8"},
    ):
        assert detect(env).hint is None
    assert detect({"PMIX_RANK": "3"}, "none").hint is None


def test_the_port_is_shared_by_a_step_and_by_no_other():
    assert address(detect(SRUN)) == address(detect(CASES["srun-N2-n4-rank3"]["env"]))
    others = [{"SLURM_JOB_ID": str(job), "SLURM_STEP_ID": str(step)} for job in range(5) for step in range(5)]
    assert len({detect({**SRUN, **other}).master_port for other in others}) == len(others)
    assert detect(OPENMPI).master_port != detect({**OPENMPI, "PMIX_NAMESPACE": "7"}).master_port


@pytest.mark.parametrize("env", [SRUN, OPENMPI, MPICH, PADDLE])
def test_the_users_address_comes_first(env):
    assert address(detect({**env, "MASTER_ADDR": "head", "MASTER_PORT": "1234"})) == ("head", 1234)


def test_mpi_knows_an_address_only_on_one_host():
    assert detect(MPICH).master_addr == "127.0.0.1"
    assert detect(CASES["mpich-in-sbatch-rank3"]["env"]).master_addr is None


def test_an_allocation_without_srun_gets_a_hint():
    batch = CASES["sbatch-n4-no-srun-rank0"]["env"]
    assert "srun" in detect(batch).hint
    assert detect({**batch, "SLURM_NTASKS": "1"}).hint is None
    assert detect({**SRUN, "SLURM_STEP_ID": "4294967290"}).launcher == "none"  # salloc's shell.


def test_paddle():
    placement = detect({**SRUN, **PADDLE})
    assert place(placement) == ("paddle", 3, 4, 1, 2)
    assert (*address(placement), placement.device_index) == ("10.0.0.1", 6170, 5)
    placement = detect({**PADDLE, "PADDLE_MASTER": "", "FLAGS_selected_gpus": "2,3"})
    assert (*address(placement), placement.device_index) == ("10.0.0.1", 6171, 2)


def test_msrun_and_its_scheduler():
    placement = detect({**OPENMPI, **MSRUN})
    assert place(placement) == ("msrun", 3, 4, 1, None)
    assert (*address(placement), placement.device_index) == ("10.0.0.1", 8118, 1)
    scheduler = detect({**MSRUN, "MS_ROLE": "MS_SCHED", "RANK_ID": "0"})
    assert not scheduler.is_worker
    assert scheduler.rank != 0


def test_variables_set_by_hand_need_no_local_ones():
    assert place(detect(BY_HAND)) == ("torchrun", 1, 2, 0, None)
    assert detect({**BY_HAND, "MASTER_PORT": " 1234\r"}).master_port == 1234
    assert detect({**SRUN, "WORLD_SIZE": "4", "RANK": ""}).launcher == "slurm"


@pytest.mark.parametrize(
    ("forced", "env", "expected"),
    [
        ("pytorch", TORCHRUN, "torchrun"),
        ("slurm", {**SRUN, **TORCHRUN}, "slurm"),
        ("mpi", {**OPENMPI, **TORCHRUN}, "openmpi"),
        ("mpi", {**MPICH, **TORCHRUN}, "mpich"),
        ("none", TORCHRUN, "none"),
    ],
)
def test_forcing_a_launcher(forced, env, expected):
    assert detect(env, forced).launcher == expected


def test_forcing_a_launcher_that_is_absent_or_unknown():
    with pytest.raises(LaunchError, match=r"launcher='slurm'.*SLURM_PROCID"):
        detect(TORCHRUN, "slurm")
    with pytest.raises(ValueError, match="Did you mean 'torchrun'"):
        detect({}, "torchrn")


@pytest.mark.parametrize(
    ("env", "name", "value"),
    [
        *(
            (TORCHRUN, name, "")
            for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")
        ),
        *((TORCHRUN, "RANK", value) for value in ("one", "-1", "1.0", "2", "1_0", "9" * 5000)),
        (BY_HAND, "RANK", ""),
        (BY_HAND, "WORLD_SIZE", ""),
        ({**SRUN, **BY_HAND, "WORLD_SIZE": "4"}, "RANK", "0"),
        (TORCHRUN, "WORLD_SIZE", "0"),
        (TORCHRUN, "LOCAL_RANK", "2"),
        (TORCHRUN, "LOCAL_WORLD_SIZE", "3"),
        (TORCHRUN, "MASTER_PORT", "65536"),
        (SRUN, "SLURM_PROCID", "4"),
        (SRUN, "SLURM_LOCALID", "3"),
        (SRUN, "SLURM_NODEID", "2"),
        *((SRUN, "SLURM_STEP_TASKS_PER_NODE", value) for value in ("3(x", "3,2")),
        *((SRUN, "SLURM_STEP_NODELIST", value) for value in ("n[3-1]", "n[1-", "n[]", "n[0-99999999999]")),
        (OPENMPI, "OMPI_COMM_WORLD_SIZE", ""),
        (OPENMPI, "OMPI_COMM_WORLD_LOCAL_RANK", "x"),
        (MPICH, "PMI_SIZE", "1"),
        (MPICH, "MPI_LOCALRANKID", ""),
        (PADDLE, "PADDLE_TRAINER_ID", "2"),
        *((PADDLE, "PADDLE_MASTER", value) for value in ("head", "head:http")),
        (PADDLE, "FLAGS_selected_gpus", "all"),
        (MSRUN, "MS_NODE_ID", ""),
        (MSRUN, "MS_ROLE", "MS_PSERVER"),
        (MSRUN, "RANK_SIZE", "8"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_bad_variable_is_named(env, name, value):
    with pytest.raises(LaunchError, match=name):
        detect({**env, name: value})


@given(st.sampled_from([TORCHRUN, SRUN, OPENMPI, MPICH, PADDLE, MSRUN]), st.data())
def test_any_damage_gives_a_sound_placement_or_a_launch_error(env, data):
    values = st.text("0123456789[],-(x): n", max_size=6)
    damage = data.draw(st.dictionaries(st.sampled_from(sorted(env)), values, max_size=3))
    try:
        placement = detect({**env, **damage})
    except LaunchError:
        return
    assert 0 <= placement.rank < placement.world_size
    assert placement.local_world_size is None or placement.local_rank < placement.local_world_size


def test_detecting_imports_neither_torch_nor_mpi():
    code = f"import sys, samestep; samestep.detect({MPICH}); print({{'torch', 'mpi4py'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
