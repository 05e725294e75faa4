"""The stored format: what it can hold, that others can read it, and that version 1 keeps opening."""

import hashlib
import json
import math
import shutil
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn
from torch.optim import lr_scheduler as schedulers

import samestep as ss
from samestep.checkpoint.format.values import Encoder, decode
from samestep.errors import CheckpointError
from samestep.weights.layout import DTYPES
from support.box import Box
from support.processes import agreed_on, run_on
from support.workloads import build, classification_loss, course, mlp, points

VERSION_1 = Path(__file__).parents[1] / "data/checkpoint-v1"


def round_trip(folder, state):
    ss.Checkpoints(folder, Box(state)).close()
    ss.Checkpoints(folder, box := Box()).close()
    return box.state


def plain_values():
    return [
        *(
            None,
            True,
            2**80,
            -0.0,
            math.inf,
            math.nan,
            1e-320,
            1 + 2j,
            "\0\u2028\udc80$",
            b"\xff\0",
            Path("a/b"),
        ),
        *({"$": 1}, {1: "a", "1": "b", (2, 3): None}, {4}, frozenset({5}), (), [[]], torch.Size([2, 3])),
        *(OrderedDict(b=1, a=2), Counter("aab"), defaultdict(list, a=[1]), deque([1, 2], maxlen=3)),
        *(
            torch.bfloat16,
            torch.device("cuda:1"),
            np.float64(0.1),
            np.int8(3),
            np.array(2.0),
            np.zeros((0, 2)),
        ),
        *(np.arange(6).reshape(2, 3).T, np.array(["ab", "c"]), np.arange(3, dtype=">u2")),
        np.random.default_rng(0).bit_generator.state,
    ]


def test_values_come_back_with_their_types(tmp_path, run):
    found = round_trip(tmp_path, plain_values())
    assert list(map(repr, found)) == list(map(repr, plain_values()))


def test_tensors_of_every_type_and_shape_come_back(tmp_path, run):
    kinds = [*DTYPES, torch.complex128]
    tensors = [torch.arange(3.0).to(dtype) for dtype in kinds if dtype != torch.float4_e2m1fn_x2]
    tensors += [torch.tensor(1.5), torch.empty(0, 3), torch.eye(3)[:, 1], torch.ones(1).expand(4)]
    tensors += [torch.randn(2, 3, 2, 2).to(memory_format=torch.channels_last), torch.eye(3).to_sparse()]
    tied = torch.randn(3)
    found = round_trip(tmp_path, {"all": tensors, "a/b": tied, "a": {"b": tied + 1}, "again": tied})
    assert [(t.dtype, t.shape, t.layout) for t in found["all"]] == [
        (t.dtype, t.shape, t.layout) for t in tensors
    ]
    assert [t.to_dense().tolist() for t in found["all"]] == [t.to_dense().tolist() for t in tensors]
    assert found["again"] is found["a/b"]
    assert torch.equal(found["a"]["b"], tied + 1)


LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text("$ab/") | st.binary()


@given(
    st.recursive(LEAVES, lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(LEAVES, inner))
)
def test_any_nesting_survives_strict_json(value):
    text = json.dumps(Encoder().encode(value, "value"), allow_nan=False)
    assert repr(decode(json.loads(text), None, "cpu")) == repr(value)


def test_state_that_would_need_pickle_is_refused_at_once(tmp_path, run):
    with pytest.raises(CheckpointError, match="Cannot save Box/hooks/0: it is a function"):
        ss.Checkpoints(tmp_path, Box({"hooks": [lambda: 0]}))
    with pytest.raises(CheckpointError, match="Cannot save Box: it is a ndarray"):
        ss.Checkpoints(tmp_path, Box(np.array([None])))
    (cycle := []).append(cycle)
    with pytest.raises(CheckpointError, match="contains itself"):
        ss.Checkpoints(tmp_path, Box(cycle))


SCHEDULERS = {
    "lambda": lambda o: schedulers.LambdaLR(o, lambda n: 1 / (1 + n)),
    "one cycle": lambda o: schedulers.OneCycleLR(o, 0.1, total_steps=9),
    "cyclic": lambda o: schedulers.CyclicLR(o, 0.01, 0.1, 2),
    "chained": lambda o: schedulers.ChainedScheduler([schedulers.StepLR(o, 2), schedulers.PolynomialLR(o)]),
    "sequential": lambda o: schedulers.SequentialLR(
        o, [schedulers.LinearLR(o), schedulers.CosineAnnealingLR(o, 5)], [4]
    ),
    "swa": lambda o: torch.optim.swa_utils.SWALR(o, 0.05, 5),
}
OPTIMIZERS = ["ASGD", "Adadelta", "Adafactor", "Adagrad", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop"]


@pytest.mark.parametrize(
    ("kind", "schedule"),
    [*(("Adam", name) for name in SCHEDULERS), *((name, "lambda") for name in OPTIMIZERS)],
)
def test_torchs_optimizers_and_schedulers_resume(tmp_path, run, kind, schedule):
    def train(folder, until):
        ss.seed_everything(0)
        model = mlp()
        optimizer = getattr(torch.optim, kind)(model.parameters())
        step = ss.Step(model, optimizer, classification_loss, scheduler=SCHEDULERS[schedule](optimizer))
        loader = ss.Loader(points(), batch_size=16, micro_batches=2)
        with ss.Checkpoints(tmp_path / folder, step, loader):
            return course(step, loader, until)[0]

    assert train("cut", 3) != train("cut", 7) == train("unbroken", 7)


def save_language(folder):
    with ss.init(device="cpu"):
        step, loader = build("language")
        with ss.Checkpoints(folder, step, loader):
            course(step, loader, 2)
        return step.model.embedding.weight.tolist()


def test_the_files_are_what_the_documentation_says(tmp_path):
    """Read with the safetensors library and the standard one alone."""
    embedding = agreed_on(2, save_language, tmp_path)
    folder = tmp_path / "step-000000002"
    manifest = json.loads((folder / "manifest.json").read_text())
    checksum = manifest.pop("sha256")
    assert checksum == hashlib.sha256(json.dumps(manifest, separators=(",", ":")).encode()).hexdigest()
    assert sorted(path.name for path in folder.iterdir()) == ["manifest.json", *manifest["files"]]
    tensors = {}
    for name, part in manifest["files"].items():
        assert hashlib.sha256((folder / name).read_bytes()).hexdigest() == part["sha256"]
        own = load_file(folder / name)
        assert sorted(own) == sorted(part["tensors"])
        assert not own.keys() & tensors.keys()
        assert any("/model/" in key for key in own) and any("/optimizer/" in key for key in own)
        tensors |= own
    assert tensors["Step/model/embedding.weight"].tolist() == embedding
    assert "Step/model/output.weight" not in tensors
    assert tensors["Step/optimizer/embedding.weight/state/exp_avg"].shape == (300, 128)


class Exact(nn.Module):
    """Small whole numbers times powers of two, in doubles: no kernel rounds, so no CPU differs."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.arange(4.0, dtype=torch.float64))
        self.tied = self.weight
        self.narrow = nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
        self.register_buffer("seen", torch.zeros((), dtype=torch.float64))

    def forward(self, x):
        self.seen += x.sum()
        noise = torch.randint(3, (4,))
        return ((x + noise) * self.weight).sum(1).mean() + self.tied.square().sum() + self.narrow.sum()


def train_exactly(folder, until):
    with ss.init(seed=1, device="cpu", allow=["buffer-writes"]):
        model = Exact()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.25, momentum=0.5)
        scheduler = schedulers.MultiStepLR(optimizer, [2, 5], 0.5)
        scaler = ss.Scaler(4.0, growth_interval=2)
        step = ss.Step(model, optimizer, lambda model, x: model(x), scheduler=scheduler, scaler=scaler)
        loader = ss.Loader(torch.arange(64.0).view(16, 4) % 7, batch_size=8, micro_batches=4)
        box = Box({"draws": [], "values": plain_values()})
        with ss.Checkpoints(folder, step, loader, box, keep=1) as checkpoints:
            for batch in loader.repeat(steps=until):
                step(batch)
                box.state["draws"].append((torch.randint(99, ()).item(), int(np.random.randint(99))))
        return checkpoints.resumed_from, ss.digest(model), scaler.get_scale(), repr(box.state)


@pytest.mark.parametrize("size", [1, 3])
def test_version_1_opens_and_continues(tmp_path, size):
    """The fixture is `train_exactly(folder, 3)` on 2 processes. Never write it again."""
    shutil.copytree(VERSION_1, tmp_path / "old")
    resumed_from, *found = agreed_on(size, train_exactly, tmp_path / "old", 7)
    assert resumed_from == 3
    assert found == list(run_on(1, train_exactly, tmp_path / "new", 7)[0][1:])
    assert found[0] == "b803341d6123c39c7476f7e87e8df1138e893a6713859a0de28174b9a14d9123"
