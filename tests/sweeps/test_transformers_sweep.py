"""transformers' models: each is right and quiet, or refused. docs/compatibility.md has the counts."""

import pytest
import torch

from sweeps.architectures import ARCHITECTURES, build
from sweeps.harness import Case, check, sweep

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
# With labels that end early, and how many of a row's first labels the model ignores.
PADDED = {"gpt2": 1, "llama": 1, "bloom": 1, "mamba": 1, "bert": 0, "t5": 0, "whisper": 0, "mixtral": 1}
NAMES = [*ARCHITECTURES, *(f"{name} padded" for name in PADDED)]
REFUSED = {
    "reformer": "not-repeatable",
    "ibert": "buffer-writes",
    "big_bird": "pass-state",
    "mixtral padded": "mixed-means",
}


def case(name):
    kind, _, padded = name.partition(" ")
    model, data, options = build(kind)
    found = Case(model, data, lambda model, rows: model(**rows, **options).loss)
    if not padded:
        return found
    for sample in data:
        sample["labels"] = sample["labels"].clone()
        sample["labels"][torch.randint(2, 8, ()) :] = -100
    return found._replace(count=lambda rows: (rows["labels"][:, PADDED[kind] :] != -100).sum().item())


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return sweep(case, NAMES, tmp_path_factory)


@pytest.mark.parametrize("name", NAMES)
def test_right_or_refused(runs, name):
    check(runs[name], REFUSED.get(name))
