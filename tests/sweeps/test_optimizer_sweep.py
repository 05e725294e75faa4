"""Every optimizer of torch, timm and pytorch_optimizer: beside a plain loop, on 2 processes, and resumed.

Needs `pip install --no-deps timm pytorch_optimizer schedulefree einops`. With `-s` it prints the counts.
"""

import copy
import importlib.util
import inspect
import sys
import traceback
import warnings
from collections import Counter
from functools import partial
from types import ModuleType

import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import samestep as ss
from samestep.runtime.rng.streams import Streams
from samestep.runtime.run import context_of
from support.processes import agreed_on, run_on

pytestmark = pytest.mark.slow

SEED, CUT, STEPS = 3, 4, 9
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
# Words of the error, by name or by case.
REFUSED = {
    **dict.fromkeys(["LBFGS", "AliG", "BSAM", "FriendlySAM", "LookSAM", "SAM", "WSAM"], "closure"),
    **dict.fromkeys(["adahessian", "AdaHessian", "SophiaH"], "differentiates the gradients again"),
    **dict.fromkeys(["LOMO", "AdaLOMO"], "updates the weights during backward"),
    "SafeFP16Optimizer": "has no param_groups",
    ("DeMo", "bf16"): "fp32 master weights",
    # They need a process group, so they start only on several processes.
    **dict.fromkeys(["DeMo", "DistributedMuon"], "calls a torch.distributed collective"),
}


def import_timm_optim():
    """timm's own `__init__` imports torchvision, which its optimizers do not need."""
    package, models = ModuleType("timm"), ModuleType("timm.models")
    package.__path__ = list(importlib.util.find_spec("timm").submodule_search_locations)
    models.group_parameters = None
    sys.modules.update({"timm": package, "timm.models": models})
    return importlib.import_module("timm.optim")


def matrices(model):
    return [parameter for parameter in model.parameters() if parameter.dim() == 2]


def torch_optimizers():
    kinds = {name: getattr(optim, name) for name in optim.__all__ if name != "Optimizer"}
    makers = {
        name: lambda model, kind=kind: kind(model.parameters(), lr=0.01)
        for name, kind in kinds.items()
        if inspect.isclass(kind)
    }
    return makers | {
        "Muon": lambda model: optim.Muon(matrices(model)),
        "SGD": lambda model: optim.SGD(model.parameters(), lr=0.01, momentum=0.9),
        "SparseAdam": lambda model: optim.SparseAdam(model.embedding.parameters()),
    }


def timm_optimizers():
    timm = import_timm_optim()
    names = [name for name in timm.list_optimizers() if not name.startswith(("fused", "bnb"))]  # CUDA only.
    names += ["lookahead_adamw", "lookahead_sgd", "lookahead_lamb"]
    return {
        name: lambda model, name=name: timm.create_optimizer_v2(model, name, lr=0.01, weight_decay=0.01)
        for name in names
    }


def pytorch_optimizer_optimizers():
    import pytorch_optimizer as library

    def make(kind, model):
        taken = inspect.signature(kind.__init__).parameters
        first = list(taken)[1]
        options = {"num_iterations": STEPS, "num_data": 64, "num_embeds": 8, "num_heads": 2}
        options = {name: value for name, value in options.items() if name in taken}
        if first == "optimizer":
            return kind(optim.AdamW(model.parameters(), lr=0.01), **options)
        if "base_optimizer" in taken:
            leading = [model] if first == "model" else []
            return kind(*leading, model.parameters(), base_optimizer=optim.SGD, lr=0.01)
        if first.startswith("model"):
            return kind(model, **options)
        if kind is library.LoRARite:
            return kind([model.down, model.up])
        if kind in (library.SpectralSphere, library.DeMo):
            return kind(matrices(model))
        if ".muon." in kind.__module__:
            others = [parameter for parameter in model.parameters() if parameter.dim() != 2]
            groups = [{"params": matrices(model), "use_muon": True}, {"params": others, "use_muon": False}]
            return kind(groups, **options)
        return kind(list(model.parameters()), **options)

    kinds = {
        name: kind
        for name, kind in vars(library).items()
        if inspect.isclass(kind) and issubclass(kind, optim.Optimizer) and not inspect.isabstract(kind)
    }
    makers = {
        name: partial(make, kind) for name, kind in kinds.items() if kind.__module__.startswith("pytorch_opt")
    }
    del makers["GSAM"]  # Its closure is set apart from its step.
    # Only these settings put objects into the state.
    for name in ("GaLore", "Fira", "APOLLO"):
        makers[f"{name} with a rank"] = lambda model, name=name: kinds[name](
            matrices(model), rank=2, update_proj_gap=3, scale=0.5, projection_type="std"
        )
    return makers


def schedulefree_optimizers():
    import schedulefree

    names = ("AdamWScheduleFree", "RAdamScheduleFree", "SGDScheduleFree")
    return {
        name: lambda model, name=name: getattr(schedulefree, name)(model.parameters(), lr=0.01)
        for name in names
    }


LIBRARIES = {
    "torch": torch_optimizers,
    "timm": timm_optimizers,
    "pytorch_optimizer": pytorch_optimizer_optimizers,
    "schedulefree": schedulefree_optimizers,
}


class Model(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.embedding = nn.Embedding(12, 8, sparse=sparse)
        self.convolution = nn.Conv1d(8, 6, 2)
        self.head = nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 4))
        self.down, self.up = nn.Parameter(torch.randn(2, 8) / 4), nn.Parameter(torch.randn(8, 2) / 4)

    def forward(self, tokens):
        embedded = self.embedding(tokens)
        embedded = embedded + embedded @ (self.up @ self.down).T
        return self.head(self.convolution(embedded.mT).tanh().mean(2))


def loss_fn(model, micro_batch):
    return F.cross_entropy(model(micro_batch[0]).float(), micro_batch[1])


def start(name, dtype):
    ss.seed_everything(SEED)
    tokens = torch.randint(12, (64, 4))
    loader = ss.Loader(TensorDataset(tokens, tokens[:, 0] % 4), batch_size=8, micro_batches=2)
    return Model(sparse=name == "SparseAdam").to(dtype), loader


def call(optimizer, method):
    getattr(optimizer, method, lambda: None)()


def evaluate_at(step, optimizer):
    """As schedule-free optimizers ask, and not last before the save."""
    if step in (2, 6):
        call(optimizer, "eval")
        call(optimizer, "train")


def plain_loop(name, make, dtype):
    """Half-precision weights follow an fp32 copy, which the optimizer is built on."""
    model, loader = start(name, dtype)
    masters = copy.deepcopy(model).float()
    optimizer = make(masters)
    call(optimizer, "train")
    for batch in loader.repeat(steps=STEPS):
        halves = [torch.autograd.grad(loss_fn(model, each), list(model.parameters())) for each in batch]
        for master, first, second in zip(masters.parameters(), *halves, strict=True):
            parts = [part.coalesce() if part.is_sparse else part for part in (first, second)]
            master.grad = (parts[0].float() + parts[1].float()) / 2
        with Streams(SEED) as streams:
            streams.key("update", batch.step, 0)
            optimizer.step()
        evaluate_at(batch.step, optimizer)
        model.load_state_dict(masters.state_dict())
    return ss.digest(model)


def with_samestep(folder, until, name, make, dtype):
    model, loader = start(name, dtype)
    step = ss.Step(model, optimizer := make(model), loss_fn)
    call(optimizer, "train")
    with ss.Checkpoints(folder / f"{name} {dtype}", step, loader) as checkpoints:
        for batch in loader.repeat(steps=until):
            step(batch)
            evaluate_at(batch.step, optimizer)
            checkpoints.maybe_save()
    return ss.digest(model)


def each_case(library, train):
    """By case, its digest or error, and what it was warned of."""
    torch.compiler.set_stance("force_eager")  # Some compile their kernels, which takes minutes.
    found = {}
    with ss.init(seed=SEED, device="cpu") as run:
        for name, make in LIBRARIES[library]().items():
            for precision, dtype in DTYPES.items():
                with warnings.catch_warnings(record=True) as caught:
                    warnings.simplefilter("always")
                    try:
                        outcome = train(name, make, dtype)
                        context_of(run).promise.flush()
                    except Exception as error:
                        outcome = " ".join(traceback.format_exception_only(error))
                told = [str(each.message) for each in caught if each.category is ss.PromiseWarning]
                found[name, precision] = outcome, told
    return found


@pytest.mark.parametrize("library", LIBRARIES)
def test_each_ends_right_or_names_the_cause(library, tmp_path):
    plain = agreed_on(1, each_case, library, plain_loop)
    first_leg = run_on(2, each_case, library, partial(with_samestep, tmp_path, CUT))[0]
    resumed = agreed_on(1, each_case, library, partial(with_samestep, tmp_path, STEPS))
    counts, faults = Counter(), {}
    for case, (expected, _) in plain.items():
        outcomes = [leg[case][0] for leg in (first_leg, resumed)]
        told = [text for leg in (first_leg, resumed) for text in leg[case][1]]
        if words := REFUSED.get(case) or REFUSED.get(case[0]):
            verdict, holds = "refused", words in outcomes[0]
        else:  # A digest has no spaces.
            verdict, holds = (
                "right",
                " " not in expected + outcomes[0] and outcomes[1] == expected and not told,
            )
        counts[verdict] += 1
        if not holds:
            faults[case] = [each[:200] for each in (expected, *outcomes, *told)]
    print(f"\n{library}: {len(plain) // len(DTYPES)} optimizers, cases {dict(counts)}")
    assert not faults, "\n".join(f"{case}: {fault}" for case, fault in faults.items())


def sharded_or_not(folder, shards, name, make, dtype):
    for until in (CUT, STEPS) if shards else (STEPS,):
        model, loader = start(name, dtype)
        model = ss.shard(model, [nn.Conv1d, nn.Linear]) if shards else model
        step = ss.Step(model, optimizer := make(model), loss_fn)
        call(optimizer, "train")
        with ss.Checkpoints(folder / f"{name} {dtype} {shards}", step, loader):
            for batch in loader.repeat(steps=until):
                step(batch)
    return ss.digest(model)


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("library", ["timm", "pytorch_optimizer"])
def test_with_a_sharded_model_each_ends_right_or_is_refused(library, tmp_path):
    plain = agreed_on(1, each_case, library, partial(sharded_or_not, tmp_path, False))
    sharded = run_on(2, each_case, library, partial(sharded_or_not, tmp_path, True), patience=900)[0]
    working = [case for case in plain if " " not in plain[case][0]]
    refused = {case for case in working if "would need the whole model" in sharded[case][0]}
    faults = {case: sharded[case] for case in working if case not in refused and sharded[case] != plain[case]}
    print(
        f"\n{library}: {len(working) - len(refused)} cases right, refused {sorted({n for n, _ in refused})}"
    )
    assert not faults, "\n".join(f"{case}: {str(fault)[:300]}" for case, fault in faults.items())
    assert {name.lower() for name, _ in refused}.isdisjoint({"lion", "adabelief", "adopt", "nadamw"})
