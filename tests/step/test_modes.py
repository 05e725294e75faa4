"""Graph mode, debug mode and deterministic kernels."""

import pytest
import torch
from torch import nn, optim

import samestep as ss
from support.processes import agreed_on, errors_on, run_on
from support.workloads import build, classification_loss, course, mlp, points


def compiled_loss(model, micro_batch):
    loss, _ = classification_loss(model, micro_batch)
    return loss, {"compiled": torch.tensor(float(torch.compiler.is_compiling()))}


def train_in(mode, **options):
    """Micro-batches hold 5 or 4 samples, and the last process of three never meets 5."""
    with ss.init(device="cpu", mode=mode, **options):
        model = nn.Sequential(mlp(), nn.Dropout(0.2))
        step = ss.Step(model, optim.AdamW(model.parameters()), compiled_loss)
        results = [step(batch) for batch in ss.Loader(points(42), batch_size=14, micro_batches=3)]
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    return ss.digest(model), {result.metrics["compiled"] for result in results}, graphs


@pytest.mark.slow
def test_graph_mode_compiles_each_shape_and_keeps_the_bits(tmp_path):
    env = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    digest, compiled, graphs = agreed_on(1, train_in, "graph", env=env)
    assert (compiled, graphs) == ({1}, 2)
    assert run_on(3, train_in, "graph", env=env) == [(digest, {1}, 1)] * 3


def test_debug_mode_is_eager_with_the_same_bits():
    with pytest.warns(UserWarning, match="mode='graph' is ignored"):
        digest, compiled, _ = train_in("graph", debug=True)
    assert compiled == {0}
    assert agreed_on(2, train_in, "eager")[0] == agreed_on(2, train_in, "eager", debug=True)[0] == digest


def test_debug_mode_names_the_operation_behind_a_nan():
    with ss.init(device="cpu", debug=True):
        model = mlp()
        step = ss.Step(model, optim.SGD(model.parameters()), lambda m, b: (0 * m(b[0])).norm(0.5).sqrt() * 0)
        with pytest.warns(UserWarning, match="Traceback"), pytest.raises(RuntimeError, match="SqrtBackward"):
            course(step, ss.Loader(points(), batch_size=8, micro_batches=2), 1)
    assert not torch.is_anomaly_enabled()


def tamper():
    with ss.init(device="cpu", debug=True) as run:
        step, loader = build("vision")
        course(step, loader, 2)
        step.model.frozen.bias += run.rank
        course(step, loader, 4)


def test_debug_mode_names_weights_that_differ():
    assert all("frozen.bias" in output and "By step 2" in output for output in errors_on(2, tamper))


def use_a_nondeterministic_operation(**options):
    def loss_fn(model, micro_batch):
        torch.zeros(2).put_(torch.tensor([0, 0]), torch.tensor([1.0, 2.0]))
        return classification_loss(model, micro_batch)

    with ss.init(device="cpu", threads=2, **options):
        model = mlp()
        step = ss.Step(model, optim.SGD(model.parameters()), loss_fn)
        course(step, ss.Loader(points(), batch_size=8, micro_batches=2), 1)
        return step.updates


def fail_and_opt_out():
    with pytest.raises(RuntimeError, match=r"(?s)put_.*init\(deterministic=False\)"):
        use_a_nondeterministic_operation()
    return use_a_nondeterministic_operation(deterministic=False)


def test_a_nondeterministic_operation_is_named_with_the_way_out():
    assert agreed_on(1, fail_and_opt_out) == 1
