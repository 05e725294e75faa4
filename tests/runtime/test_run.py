import time

import pytest
import torch

import samestep as ss
from support.processes import errors_on, outcomes_on, run_on


def use_helpers():
    with ss.init(device="cpu") as run:
        run.barrier()
        large = run.broadcast(torch.arange(100_000) * run.rank, source=run.world_size - 1)
        return run.gather({"rank": run.rank}), run.gather(None), run.broadcast(run.rank + 7), int(large[2])


@pytest.mark.parametrize(("size", "hosts"), [(1, None), (3, None), (3, "aba")])
def test_gather_and_broadcast(size, hosts):
    expected = [{"rank": rank} for rank in range(size)], [None] * size, 7, 2 * (size - 1)
    assert run_on(size, use_helpers, hosts=hosts) == [expected] * size


def broadcast_from_self():
    with ss.init(device="cpu") as run:
        run.broadcast("mine", source=run.rank)


def test_a_broadcast_needs_one_source_that_exists(run):
    with pytest.raises(ValueError, match="source"):
        run.broadcast(1, source=1)
    assert all("different calls" in output for output in errors_on(2, broadcast_from_self))


def take_turns():
    with ss.init(device="cpu") as run:
        spans = []
        for per_host in False, True:
            run.barrier()
            with run.main_first(per_host=per_host):
                entered = time.monotonic()
                time.sleep(0.1)
                spans.append((entered, time.monotonic()))
        return spans


def test_main_first():
    turns = zip(*run_on(4, take_turns, hosts="abab"), strict=True)
    for firsts, spans in zip([{0}, {0, 1}], turns, strict=True):
        others_entered = min(entered for rank, (entered, _) in enumerate(spans) if rank not in firsts)
        assert {rank for rank, (_, left) in enumerate(spans) if left <= others_entered} == firsts


def speak():
    with ss.init(device="cpu") as run:
        run.print("printed")
        run.log.info("step %d", 3)
        run.log.warning("disk at %d%%", 99)


def test_progress_comes_from_rank_0_and_trouble_from_every_rank():
    first, second = (outcome.output.splitlines() for outcome in outcomes_on(2, speak))
    assert first[1:] == ["printed", "step 3", "disk at 99%"]
    assert second == ["[rank 1] disk at 99%"]


def draw():
    with ss.init(seed=42, device="cpu") as run:
        return torch.rand(1).item(), run.rank_seed


def test_ranks_share_the_global_streams_and_can_ask_for_their_own():
    shared, own = zip(*run_on(2, draw), strict=True)
    ss.seed_everything(42)
    assert shared == (torch.rand(1).item(),) * 2
    assert own == (11634565476329561818, 16672190732089641252)


def test_running_out_of_memory_outside_a_step_gets_advice():
    with pytest.raises(RuntimeError, match="micro_batches"), ss.init(device="cpu"):
        torch.empty(2**60, dtype=torch.uint8)
