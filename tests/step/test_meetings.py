"""In a pass, each micro-batch is a rank of `torch.distributed`."""

import os
import threading
import warnings
from functools import cache

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.nn import functional as differentiable

import samestep as ss
from support import meetings
from support.marks import slow
from support.meetings import CASES, NORMS, M, built, data, loader_of, net, regression, trained
from support.processes import STRICT, agreed_on, run_on

# The second and the third leave a short last batch: with unequal micro-batches, and with empty ones.
LENGTHS = 36, 34, 29


def start(**options):
    """One process runs under plain python, with no process group."""
    warnings.simplefilter("ignore", FutureWarning)
    if os.environ["WORLD_SIZE"] == "1":
        del os.environ["RANK"]
    return ss.init(device="cpu", **options)


def noisy():
    return net(nn.Dropout(), meetings.Balanced(), nn.Dropout(), nn.BatchNorm1d(8)), regression


def as_a_function(make):
    model, optimizer, loss_fn = built(make)
    step = ss.Step(model, optimizer)
    for batch in loader_of(data()):
        step.for_each(batch, lambda micro_batch: step.backward(loss_fn(model, micro_batch)))
        step.update()
    return ss.digest(model)


def counted(model, batch):
    """Micro-batches count unequally, and some count nothing."""
    kept = batch[1][:, :1] > 0.3
    return ss.Loss(((model(batch[0]) - batch[1]).square() * kept).sum(), kept.sum())


def with_counts(sync=True):
    model = NORMS["default"](sync)[0]
    return model, counted if sync else lambda *both: torch.div(*counted(*both))


def train_then_evaluate():
    def loss_fn(model, batch):
        loss = regression(model, batch)
        with torch.no_grad():
            targets = model.eval()(batch[0])
        model.train()
        return loss * (1 + targets.square().mean())

    return NORMS["default"]()[0], loss_fn


def everything():
    with start():
        found = {name: trained(make) for name, make in CASES.items()}
        found |= {(name, n): trained(make, data(n)) for name, make in NORMS.items() for n in LENGTHS}
        found |= {("short", name): trained(CASES[name], data(34), 6) for name in ("negatives", "queue")}
        found |= {("noisy", p): trained(noisy, data(29), 4, precision=p) for p in ("fp32", "bf16")}
        found["rechecked"] = trained(noisy, data(29), 4, recheck_every=1)
        found["both modes"] = trained(train_then_evaluate)
        found["counts"] = trained(with_counts)
        found["fp16"] = trained(with_counts, precision="fp16", scaler=ss.Scaler(init_scale=64))
        found["for_each"] = as_a_function(CASES["queue"])
        return found


@cache
def alone():
    return agreed_on(1, everything)


@pytest.mark.parametrize(
    ("hosts", "env"), [("aa", {}), slow("aba", STRICT), slow("aaaa", {}), slow("abc", {})]
)
def test_the_bits_follow_no_number_of_processes(hosts, env):
    found = agreed_on(len(hosts), everything, hosts=hosts, env=env)
    assert [name for name in found if found[name] != alone()[name]] == []


def ddp():
    return meetings.under_ddp(CASES)


def test_the_weights_are_those_of_real_ddp_on_as_many_ranks():
    for name, expected in run_on(M, ddp)[0].items():
        assert alone()[name][1] == pytest.approx(expected, abs=1e-6), name


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("name", NORMS)
def test_sync_batch_norm_is_batch_norm_over_the_whole_batch(name, length):
    expected = meetings.on_the_whole_batch(NORMS[name], data(length), 3)
    assert alone()[name, length][1] == pytest.approx(expected, abs=1e-5)


def test_micro_batches_that_count_unequally_give_the_whole_batchs_gradient():
    expected = meetings.on_the_whole_batch(with_counts, data(), 3)
    assert alone()["counts"][1] == pytest.approx(expected, abs=1e-5)
    assert alone()["fp16"][1] == pytest.approx(expected, abs=2e-3)


def test_other_forms_of_a_step_have_the_same_bits():
    found = alone()
    assert found["for_each"] == found["queue"][0]
    assert found["rechecked"] == found["noisy", "fp32"]


def each_collective(model, batch):
    rank, size, op = dist.get_rank(), dist.get_world_size(), dist.ReduceOp
    own, seen = torch.tensor([rank + 1, 6]), {"size": size}

    def note(name, call, value, *arguments, **options):
        call(value, *arguments, **options)
        seen[name] = [getattr(each, "tolist", lambda each=each: each)() for each in value]

    def room(count=size):
        return [torch.zeros_like(own) for _ in range(count)]

    for name in "SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR":
        note(name, dist.all_reduce, own.clone(), getattr(op, name))
    note("AVG", dist.all_reduce, own.float(), op.AVG)
    note("broadcast", dist.broadcast, own.clone(), 2)
    note("reduce", dist.reduce, total := own.clone(), 1)
    seen["reduce"] = total.tolist() if rank == 1 else None
    note("all_gather", dist.all_gather, room(), own)
    note("into a tensor", dist.all_gather_into_tensor, torch.cat(room()), own)
    note("objects", dist.all_gather_object, [None] * size, "x" * rank)
    note("an object", dist.broadcast_object_list, [{"from": rank}], 3)
    note("scatter", dist.scatter, own.clone(), [own * n for n in range(size)] if rank == 1 else None, 1)
    dist.gather(own, gathered := room() if rank == 2 else None, 2)
    seen["gather"] = gathered and torch.stack(gathered).tolist()
    note("reduce_scatter", dist.reduce_scatter, own.clone(), [own * n for n in range(size)])
    note("of a tensor", dist.reduce_scatter_tensor, own.clone(), torch.arange(2 * size) * rank)
    sent = torch.arange(size).repeat_interleave(rank) + 10 * rank
    note("all_to_all", dist.all_to_all_single, torch.zeros(6).long(), sent, list(range(size)), [rank] * size)
    dist.all_reduce(own, async_op=True).get_future().wait()
    dist.barrier()
    SEEN[rank] = seen
    return regression(model, batch) if model else None


SEEN = {}


def collectives_in_passes():
    with start() as run:
        trained(lambda: (net(), each_collective), steps=1)
        assert (dist.get_world_size() if dist.is_initialized() else 1) == run.world_size
        return {rank: seen for each in run.gather(SEEN) for rank, seen in each.items()}


def collectives_on_real_ranks():
    dist.init_process_group("gloo")
    each_collective(None, None)
    return SEEN[dist.get_rank()]


def test_each_collective_gives_what_gloos_does():
    expected = dict(enumerate(run_on(M, collectives_on_real_ranks)))
    assert agreed_on(1, collectives_in_passes) == agreed_on(3, collectives_in_passes) == expected


def on_some(rank, call, otherwise=lambda: None):
    def loss_fn(model, batch):
        dist.barrier()
        (call if dist.get_rank() == rank else otherwise)()
        return regression(model, batch)

    return loss_fn


def fail():
    raise KeyError("the fault")


def out_of_memory():
    raise torch.OutOfMemoryError("CUDA out of memory.")


def reduces():
    dist.all_reduce(torch.ones(1))


def broadcasts():
    dist.broadcast(torch.ones(1), 0)


def only_the_last_arrives(model, batch):
    if dist.get_rank() == M - 1:
        reduces()
    return regression(model, batch)


FAULTS = {
    "another call": (
        on_some(1, reduces, broadcasts),
        r"broadcast.* in broadcasts; rank 1: all_reduce.* in reduces",
    ),
    "one stays away": (on_some(0, lambda: None, reduces), r"0(, 1)?: did not come to it.*:\d+, in reduces"),
    "the last stays away": (on_some(3, lambda: None, reduces), r"in reduces; rank.* 3: did not come to it"),
    "one arrives": (only_the_last_arrives, r"did not come to it; rank 3: all_reduce.* in reduces"),
    "the first raises": (on_some(0, fail, reduces), "the fault"),
    "another raises": (on_some(3, fail, reduces), "the fault"),
    "memory": (on_some(1, out_of_memory, reduces), "out of memory"),
    "point to point": (
        on_some(-1, None, lambda: dist.isend(torch.ones(1), (dist.get_rank() + 1) % M)),
        "point to point",
    ),
    "a new group": (on_some(-1, None, dist.new_group), "makes a process group"),
    "a kept size": (
        on_some(-1, None, lambda: dist.all_gather([torch.ones(1)], torch.ones(1))),
        "kept a world size",
    ),
}


def fail_and_go_on():
    with start(timeout=20):
        for name, (loss_fn, words) in FAULTS.items():
            step = ss.Step(*built(lambda loss_fn=loss_fn: (net(), loss_fn)))
            before = ss.digest(step.model)
            with pytest.raises(Exception, match=words) as caught:
                step(next(iter(loader_of(data()))))
            if caught.type is torch.OutOfMemoryError:
                assert "activation checkpointing" in " ".join(caught.value.__notes__)
            assert ss.digest(step.model) == before, name
            assert not [thread for thread in threading.enumerate() if "samestep-rank" in thread.name]
        return trained(CASES["queue"])


@pytest.mark.parametrize("size", [1, 2, slow(4)])
def test_passes_that_do_not_meet_end_with_both_lines_and_spoil_nothing(size):
    assert agreed_on(size, fail_and_go_on) == alone()["queue"]


def refusals():
    with ss.init(device="cpu") as run:
        model, optimizer, loss_fn = built(CASES["negatives"])
        step, batch = ss.Step(model, optimizer), next(iter(loader_of(data())))
        with pytest.raises(ss.PromiseError, match=r"all_gather.*step\.for_each\(batch, body\)"):
            for micro_batch in step.micro_batches(batch):
                step.backward(loss_fn(model, micro_batch))
        with pytest.raises(ss.PromiseError, match="BatchLoss's encode calls SyncBatchNorm"):
            trained(
                lambda: (NORMS["default"]()[0], ss.BatchLoss(lambda m, b: m(b[0]), lambda _, y: y.mean()))
            )
        group = dist.new_group()
        with pytest.raises(ss.PromiseError, match="another group than the default one"):
            trained(lambda: (net(), on_some(-1, None, lambda: dist.barrier(group))))
        with pytest.raises(ss.JobError, match="from 2 to 3 samples"):
            trained(CASES["negatives"], data(10))
        criterion = meetings.KeepsItsRank(0, 1)
        with pytest.raises(ss.PromiseError, match=r"kept-rank.*criterion was built with world_size=1"):
            trained(lambda: (net(), lambda model, batch: criterion(model(batch[0]), batch[1])))
        return run.world_size


def test_what_cannot_meet_is_refused_with_the_way_out():
    assert agreed_on(2, refusals) == 2


def meet_nobody():
    def loss_fn(model, batch):
        seen.add((dist.get_rank(), dist.get_world_size(), threading.current_thread().name))
        return regression(model, batch)

    def metrics(model, batch):
        total = differentiable.all_reduce(model(batch[0]).mean())
        return {"size": dist.get_world_size(), "difference": total - model(batch[0]).mean()}

    with start():
        seen, model = set(), net(nn.SyncBatchNorm(8).eval())
        trained(lambda: (model, loss_fn))
        return seen, ss.evaluate(model, loader_of(data()), metrics), dist.is_initialized()


def test_a_pass_that_meets_nobody_starts_no_thread_and_evaluation_is_alone():
    seen, metrics, has_group = agreed_on(1, meet_nobody)
    assert seen == {(rank, M, "MainThread") for rank in range(M)}
    assert metrics == {"size": 1, "difference": 0} and not has_group


def with_a_metric():
    from torchmetrics import MeanMetric

    def loss_fn(model, batch):
        metric.update(torch.tensor(dist.get_rank()))
        means.append(float(metric.compute()))
        return regression(model, batch)

    metric, means = MeanMetric(), []
    with start():
        return trained(lambda: (NORMS["default"]()[0], loss_fn)), means[-1]


@pytest.mark.slow
def test_a_metric_computes_its_processs_value_in_a_pass():
    assert run_on(2, with_a_metric) == [(alone()["default", 36], mean) for mean in (0.5, 2.5)]


def compiled():
    with start(mode="graph"):
        return trained(NORMS["default"]), trained(lambda: (net(), scaled_by_the_batch))


def scaled_by_the_batch(model, batch):
    dist.all_reduce(total := batch[1].abs().sum())
    return regression(model, batch) * total / 100 * (1 + dist.get_rank())


def eager():
    with start():
        return trained(lambda: (net(), scaled_by_the_batch))


@pytest.mark.slow
def test_compiled_passes_meet_too():
    norm, scaled = agreed_on(1, compiled)
    assert (norm, scaled) == agreed_on(2, compiled)
    assert norm[1] == pytest.approx(alone()["default", 36][1], abs=1e-5)
    assert scaled[1] == pytest.approx(agreed_on(1, eager)[1], abs=1e-5)


def resumed(folder, steps):
    with start():
        step, loader = ss.Step(*built(CASES["queue"])), loader_of(data(34))
        with ss.Checkpoints(folder, step, loader):
            for batch in loader.repeat(steps=steps):
                step(batch)
        return ss.digest(step.model)


def test_a_resume_at_the_short_batch_on_another_size(tmp_path):
    agreed_on(3, resumed, tmp_path, 2)
    assert agreed_on(2, resumed, tmp_path, 6) == alone()["short", "queue"][0]
