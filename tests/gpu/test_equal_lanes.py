"""The accelerators' exchange, and what else differs there, on the CPU."""

import pytest
import safetensors.torch
import torch
from features import mixed_parameters
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import links
import samestep as ss
from samestep.checkpoint.format.parts import SnapshotMemory
from samestep.step.exchange import layout
from samestep.step.exchange.lanes import Legs
from samestep.step.tree import halves
from samestep.weights.layout import DTYPES
from support.processes import STRICT, agreed_on, errors_on
from support.workloads import course, points


@pytest.mark.parametrize("gpus", [8, 64])
@pytest.mark.parametrize("model", links.MODELS)
def test_the_model_keeps_the_links_busy(model, gpus):
    times = links.link_times(links.collective_calls, links.MODELS[model], gpus)
    assert len(times) == 1 + (gpus > 8)
    assert all(1 <= time <= links.TARGET for time in times)


@given(st.lists(st.integers(0, 3), min_size=2, max_size=12), st.integers(0, 30))
def test_the_legs_of_any_placement_meet_and_sum_the_whole_tree(placement, spare):
    hosts = [[rank for rank, at in enumerate(placement) if at == host] for host in dict.fromkeys(placement)]
    ranks, legs = range(len(placement)), Legs(hosts, len(placement) + spare)
    held = [{(lane, node) for lane in ranks for node in legs.routes.nodes(rank)} for rank in ranks]
    for leg in zip(*map(legs.of, ranks), strict=True):
        rows = [[(lane, node) for lane in own.lanes for node in own.nodes] for own in leg]
        assert list(map(set, rows)) == held
        for rank, own in enumerate(leg):
            arrived = [rows[peer].pop(0) for peer in ranks for _ in range(leg[peer].rows_sent[rank])]
            assert arrived == [(lane, n) for nodes in own.sources for lane in own.collected for n in nodes]
            nodes = {node for _, node in arrived}
            for left, right in own.sums:
                parent = left[0], right[1]
                assert halves(parent) == (left, right) and {left, right} <= nodes
                nodes = nodes - {left, right} | {parent}
            held[rank] = {(lane, node) for lane in own.collected for node in nodes}
    assert held == [{(rank, legs.routes.root)} for rank in ranks]


@pytest.mark.parametrize("name", ["_foreach_norm", "_foreach_mul_"])
def test_no_list_of_totals_mixes_types_or_holds_an_empty_tensor(run, monkeypatch, name):
    """CUDA would take another kernel for the whole list."""
    lists, plain = [], getattr(torch, name)
    monkeypatch.setattr(torch, name, lambda tensors, *rest: lists.append(tensors) or plain(tensors, *rest))
    mixed_parameters(run, clip_norm=0.01)
    assert {frozenset(t.dtype for t in each) for each in lists} == {
        frozenset([torch.float32]),
        frozenset([torch.float64]),
    }
    assert all(tensor.numel() for each in lists for tensor in each)


def fail_in_backward(layers):
    """In step 1, after some buckets have left: on each rank at its own layer, if `layers` has any."""

    def fail(gradient):
        if armed:
            raise MemoryError(armed.pop())

    pytest.MonkeyPatch().setattr(layout, "BUCKET_BYTES", 2**17)
    armed = []
    with ss.init(device="cpu") as run:
        model = nn.Sequential(nn.Linear(8, 256), *(nn.Linear(256, 256) for _ in range(8)))
        step = ss.Step(model, torch.optim.SGD(model.parameters(), 0.1), lambda m, x: m(x[0]).square().mean())
        loader = ss.Loader(points(), batch_size=8, micro_batches=2)
        course(step, loader, 1)
        batch = next(iter(loader))
        if layers:
            armed.append(model[layers[run.rank]].weight.register_hook(fail))
            with pytest.raises(MemoryError):
                step(batch)
        return course(step, loader, 4)


def test_a_step_given_up_while_its_buckets_travel_spoils_no_later_one():
    assert agreed_on(2, fail_in_backward, (2, 2), env=STRICT) == agreed_on(1, fail_in_backward, ())


def test_calls_are_never_paired_across_steps():
    for output in errors_on(2, fail_in_backward, (1, 4), env=STRICT):
        assert "different points of the exchange" in output


def test_a_part_holds_every_type_as_safetensors_does(tmp_path):
    data = torch.arange(48, dtype=torch.uint8).view(2, 24) % 2
    kinds = {kind for kind in safetensors.torch._SIZE if not kind.is_complex}  # Those are saved as reals.
    assert kinds <= set(DTYPES)
    tensors = {str(kind): data.view(kind) for kind in kinds}
    (path := tmp_path / "part").write_bytes(SnapshotMemory(torch.device("cpu")).snapshot(tensors))
    for name, found in safetensors.torch.load_file(path).items():
        assert str(found.dtype) == name
        assert torch.equal(found.view(torch.uint8), data)
