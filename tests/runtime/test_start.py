import json
import logging
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist

import samestep as ss
from samestep.launchers.placement import LaunchError
from samestep.runtime.join import meeting_point, rendezvous
from samestep.runtime.run import context_of
from support import faults
from support.processes import agreed_on, errors_on, free_port, outcomes_on, run_on
from support.warned import refusal_of

TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


@pytest.fixture(scope="module")
def digest():
    return agreed_on(1, faults.train, "none")


def drop_torchrun():
    """The rank, the size and the port that the test's launcher gave."""
    found = {name: os.environ.pop(name) for name in TORCHRUN}
    return found["RANK"], found["WORLD_SIZE"], found["MASTER_PORT"]


def sockets():
    return {(found.laddr.ip, found.laddr.port) for found in psutil.Process().net_connections()}


def plain_python():
    drop_torchrun()
    with ss.init(device="cpu") as run:
        return faults.loop(run, "none"), run.launcher, dist.is_initialized(), sockets()


def test_plain_python_is_a_world_of_one_that_opens_no_port(digest):
    [outcome] = outcomes_on(1, plain_python)
    assert outcome.value == (digest, "none", False, set())
    assert "samestep: launcher none, 1 process, device cpu" in outcome.output


def addresses():
    with ss.init(device="cpu"):
        return {address for address, _ in sockets()}


def test_a_job_on_loopback_opens_no_port_to_the_network():
    assert set().union(*run_on(2, addresses)) <= {"127.0.0.1", "::ffff:127.0.0.1"}


def test_rank_0_alone_prints_the_start_up_line():
    first, *others = (outcome.output for outcome in outcomes_on(3, addresses, hosts="aab"))
    assert first == "samestep: launcher torchrun, 3 processes on 2 hosts, device cpu\n"
    assert others == ["", ""]


def test_a_bare_batch_script_gets_a_hint(monkeypatch, caplog):
    for name, value in {"SLURM_JOB_ID": "1", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}.items():
        monkeypatch.setenv(name, value)
    with ss.init(device="cpu") as run:
        assert run.world_size == 1
    assert ("samestep.run", logging.WARNING) in [record[:2] for record in caplog.record_tuples]
    assert "Start it with srun" in caplog.text


def test_an_unknown_launchers_process_does_not_train_alone(monkeypatch):
    monkeypatch.setenv("FLUX_TASK_RANK", "1")
    with pytest.raises(ss.PromiseError, match=r"\[unknown-launcher\] FLUX_TASK_RANK=1"):
        ss.init(device="cpu")
    with pytest.warns(ss.PromiseWarning, match="FLUX_TASK_RANK=1"):
        ss.init(device="cpu", allow=["unknown-launcher"]).close()
    ss.init(device="cpu", launcher="none").close()


def start_with_a_difference(variable=None):
    if variable and os.environ["RANK"] == "1":
        os.environ.update([variable])
    if not variable:
        ss.init(device="cpu").close()
        torch.set_float32_matmul_precision("medium" if os.environ["RANK"] == "1" else "highest")
    return refusal_of(ss.init, device="cpu")


def test_processes_that_would_compute_other_bits_are_refused():
    refusal = agreed_on(2, start_with_a_difference)
    assert "[different-hardware] The processes differ in the precision of fp32 matrix products" in refusal


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs MKL")
def test_so_are_those_whose_libraries_choose_other_kernels():
    assert "differ in the bits of" in agreed_on(2, start_with_a_difference, ("MKL_CBWR", "COMPATIBLE"))


def seed_by_rank():
    ss.init(seed=int(os.environ["RANK"] == "2"), device="cpu")


def test_processes_that_disagree_on_the_seed_all_get_an_error():
    for output in errors_on(3, seed_by_rank):
        assert "disagree on seed (rank 2: 1; ranks 0, 1: 0)" in output


def start_unless(absent, **options):
    if absent:
        ss.init(device="cpu").close()  # So that the others start together.
    if int(os.environ["RANK"]) in absent:
        raise SystemExit(1)
    ss.init(device="cpu", **options)


def test_ranks_that_never_arrive_are_named():
    outputs = errors_on(4, start_unless, (1, 3), timeout=2, warn_after=1.5)
    for output in outputs[0], outputs[2]:
        assert "LaunchError: Of 4 processes, ranks 1, 3 did not arrive at init()" in output
    assert "ranks 1, 3 did not arrive at init() within 1.5 s. Still waiting." in outputs[0]


def test_a_rank_0_that_never_arrives_is_named_with_the_variables():
    output = errors_on(2, start_unless, (0,), timeout=0.5)[1]
    assert "Rank 0 did not arrive at 127.0.0.1:" in output
    assert "MASTER_ADDR and MASTER_PORT" in output


def start_with(changes):
    rank = int(os.environ["RANK"])
    os.environ.update(changes.get(rank, {}))
    ss.init(device="cpu", timeout=20)


@pytest.mark.parametrize(
    ("change", "words"),
    [({"RANK": "1"}, "Two processes have RANK 1"), ({"WORLD_SIZE": "4"}, "WORLD_SIZE of 3, and rank 2 of 4")],
)
def test_processes_that_contradict_each_other_are_told_so(change, words):
    assert words in errors_on(3, start_with, {2: change})[0]


def start_beside_a_stranger(haste):
    rendezvous._STRANGER_SECONDS /= haste
    ss.init(device="cpu")


@pytest.mark.parametrize("haste", [20, pytest.param(1, marks=pytest.mark.slow)])
def test_a_port_in_use_is_named_on_every_process(haste):
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        port = stranger.getsockname()[1]
        for output in errors_on(2, start_beside_a_stranger, haste, env={"MASTER_PORT": str(port)}):
            assert f"127.0.0.1:{port}" in output
            assert "Set MASTER_PORT to a free one" in output


def under_openmpi(job, ports):
    meeting_point.job_ports = lambda job: ports
    rank, size, _ = drop_torchrun()
    for name, value in {"RANK": rank, "LOCAL_RANK": rank, "SIZE": size, "LOCAL_SIZE": size}.items():
        os.environ[f"OMPI_COMM_WORLD_{name}"] = str(value)
    os.environ["PMIX_NAMESPACE"] = job
    with ss.init(device="cpu") as run:
        return run.gather(job), faults.loop(run, "none")


def test_jobs_whose_derived_ports_collide_or_are_taken_keep_apart(digest):
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        ports = [stranger.getsockname()[1], *(free_port() for _ in range(3))]
        with ThreadPoolExecutor() as pool:
            jobs = {job: pool.submit(agreed_on, 2, under_openmpi, job, ports) for job in "xy"}
    for job, result in jobs.items():
        assert result.result() == ([job, job], digest)


def attempt(fault, restarts):
    os.environ["TORCHELASTIC_RESTART_COUNT"] = restarts[int(os.environ["RANK"])]
    if fault == "rank 0 is late" and os.environ["RANK"] == "0":
        time.sleep(0.5)
    return faults.train(fault)


def test_a_restart_finds_no_keys_of_the_attempt_before(digest):
    """torchrun's agent keeps its store, and each of its hosts counts restarts for itself."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    env = {"TORCHELASTIC_USE_AGENT_STORE": "True", "MASTER_PORT": str(store.port)}
    assert "rank 1 (host" in errors_on(2, attempt, "kill", "00", env=env)[0]
    assert agreed_on(2, attempt, "rank 0 is late", "01", env=env) == digest


def adopt(folder, fault):
    rank, size, port = drop_torchrun()
    method = f"file://{folder}/store" if folder else f"tcp://127.0.0.1:{port}"
    dist.init_process_group("gloo", method, timedelta(seconds=60), int(size), int(rank))
    digests = {faults.train(fault), faults.train(fault)}
    with ss.init(device="cpu") as run:
        place = run.rank, run.local_rank, run.local_world_size
    total = torch.ones(1)
    dist.all_reduce(total)
    return digests, place, total.item()


@pytest.mark.parametrize("in_a_file", [False, True])
def test_the_scripts_own_process_group_is_adopted_and_stays(digest, tmp_path, in_a_file):
    places = [(0, 0, 2), (1, 0, 1), (2, 1, 2)]
    results = run_on(3, adopt, in_a_file and tmp_path, "none", hosts="aba")
    assert results == [({digest}, place, 3) for place in places]


def adopt_with_no_interface():
    dist.init_process_group("gloo")
    del os.environ["GLOO_SOCKET_IFNAME"]  # As if only NCCL had connected so far.
    with ss.init(device="cpu"):
        return os.environ["GLOO_SOCKET_IFNAME"]


def test_gloos_interface_is_chosen_for_an_adopted_group_too():
    assert agreed_on(2, adopt_with_no_interface) == "lo"


def on_sagemaker():
    rank, _, _ = drop_torchrun()
    hosts = ["127.0.0.1", "localhost"]
    os.environ.update(SM_HOSTS=json.dumps(hosts), SM_CURRENT_HOST=hosts[int(rank)])
    with ss.init(device="cpu") as run:
        return faults.loop(run, "none"), run.launcher, run.world_size


def test_the_hosts_of_a_sagemaker_job_train_together(digest):
    env = {"TRAINING_JOB_NAME": str(free_port())}
    assert agreed_on(2, on_sagemaker, hosts="ab", env=env) == (digest, "sagemaker", 2)


def test_failures_are_reported_in_an_adopted_group():
    assert "died at step 5" in errors_on(2, adopt, None, "kill")[0]


def under(launcher, table):
    rank, size, port = drop_torchrun()
    os.environ.update(
        {
            "paddle": {
                "PADDLE_TRAINER_ID": rank,
                "PADDLE_TRAINERS_NUM": size,
                "PADDLE_MASTER": f"127.0.0.1:{port}",
            },
            "ascend": {
                "RANK_ID": rank,
                "RANK_SIZE": size,
                "RANK_TABLE_FILE": str(table),
                "MASTER_PORT": port,
            },
        }[launcher]
    )
    with ss.init(device="cpu") as run:
        return run.launcher, run.local_rank, run.local_world_size, faults.loop(run, "none")


@pytest.mark.parametrize("launcher", ["paddle", "ascend"])
def test_other_launchers_variables_give_the_same_bits(digest, tmp_path, launcher):
    devices = [{"device_id": str(4 + rank), "rank_id": str(rank)} for rank in range(2)]
    table = tmp_path / "table.json"
    table.write_text(json.dumps({"server_list": [{"server_id": "127.0.0.1", "device": devices}]}))
    assert run_on(2, under, launcher, table) == [(launcher, rank, 2, digest) for rank in range(2)]


def test_msruns_scheduler_leaves_without_joining(monkeypatch):
    monkeypatch.setenv("MS_ROLE", "MS_SCHED")
    monkeypatch.setenv("MS_WORKER_NUM", "2")
    with pytest.raises(SystemExit, match="0"):
        ss.init()
    assert not dist.is_initialized()


def test_a_launcher_can_be_forced(monkeypatch):
    monkeypatch.setenv("RANK", "nonsense")
    with pytest.raises(LaunchError, match="RANK"):
        ss.init()
    with ss.init(launcher="none", device="cpu") as run:
        assert run.world_size == 1


def test_an_interface_that_does_not_exist_is_named():
    for output in errors_on(2, start_unless, (), env={"GLOO_SOCKET_IFNAME": "absent0"}):
        assert "GLOO_SOCKET_IFNAME='absent0'. Try setting it to lo" in output


def test_debug_is_eager_synchronous_and_undone(monkeypatch):
    monkeypatch.delenv("CUDA_LAUNCH_BLOCKING", raising=False)
    with pytest.warns(UserWarning, match="eagerly"), ss.init(device="cpu", debug=True, mode="graph") as run:
        assert context_of(run).settings.mode == "eager"
        assert os.environ["CUDA_LAUNCH_BLOCKING"] == "1"
        assert torch.is_anomaly_enabled()
    assert not torch.is_anomaly_enabled()
    assert "CUDA_LAUNCH_BLOCKING" not in os.environ


@pytest.mark.parametrize(
    ("name", "value"),
    [("timeout", 0), ("timeout", "9"), ("warn_after", float("nan")), ("backend", "mpi"), ("device", "tpu:0")],
)
def test_a_bad_argument_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        ss.init(**{name: value})
