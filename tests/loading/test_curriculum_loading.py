import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

import samestep as ss
from samestep.order.pool import PoolPlan

TOKENS = torch.arange(40)[:, None].expand(40, 12)
SCHEDULE = ss.Schedule.linear(2, 12, steps=5, multiple_of=2)


def loader_over(dataset, curriculum, **options):
    return ss.Loader(dataset, batch_size=4, micro_batches=2, curriculum=curriculum, **options)


def first_part(dataset, **curriculum):
    return next(iter(next(iter(loader_over(dataset, ss.Curriculum(SCHEDULE, **curriculum))))))


@pytest.mark.parametrize("workers", [0, 2])
def test_post_process_sees_its_own_steps_difficulty_whatever_the_prefetch(workers):
    curriculum = ss.Curriculum(SCHEDULE, np.arange(40), name="rank") & ss.Curriculum(SCHEDULE, truncate=True)
    options = {
        "num_workers": workers,
        "prefetch_factor": 8,
        "post_process": lambda part, state: (part, state),
    }
    loader = loader_over(TOKENS, curriculum, **options)
    for step, level in enumerate([4, 6, 8, 10, 12, 12]):
        batch = next(iter(loader))
        assert batch.difficulties == {"rank": level, "difficulty": level}
        for tokens, state in batch:
            assert tokens.shape == (2, level) and tokens.is_contiguous() and tokens.max() <= level
            assert state == {
                "step": step,
                "epoch": 0,
                "current_difficulties": batch.difficulties,
                "curriculum_step": step + 1,
                "consumed_samples": 4 * (step + 1),
            }


def test_prefetch_does_not_make_the_plan_step_back(monkeypatch):
    starts, samples = [], PoolPlan._samples
    monkeypatch.setattr(PoolPlan, "_samples", lambda *args: starts.append(args[1:]) or samples(*args))
    list(loader_over(TOKENS, ss.Curriculum(SCHEDULE, np.arange(40)), num_workers=1).repeat(steps=25))
    assert starts == sorted(set(starts))


def test_truncation_cuts_every_sequence_or_the_fields_named():
    rows = [{"ids": row, "mask": row, "label": 1} for row in TOKENS]
    assert [value.shape for value in first_part(rows, truncate=True).values()] == [(2, 4), (2, 4), (2,)]
    assert [value.shape for value in first_part(rows, truncate=["mask"]).values()] == [(2, 12), (2, 4), (2,)]
    assert [value.shape for value in first_part(TensorDataset(TOKENS, TOKENS), truncate=[0])] == [
        (2, 4),
        (2, 12),
    ]
    with pytest.raises(ValueError, match=r"lacks\. Did you mean 'mask'"):
        first_part(rows, truncate=["masks"])
    with pytest.raises(ValueError, match="the field 'label' has no tensor of shape"):
        first_part(rows, truncate=["label"])


def test_the_legacy_config_truncates():
    stages = {"difficulty": [3, 12], "max_step": [1]}
    legacy = {"enabled": True, "curriculum_type": "seqlen", "min_difficulty": 3, "max_difficulty": 12}
    config = {"curriculum_learning": {**legacy, "schedule_type": "fixed_discrete", "schedule_config": stages}}
    batches = loader_over(TOKENS, ss.Curriculum.from_config(config)).repeat(steps=2)
    assert [part.shape[1] for batch in batches for part in batch] == [3, 3, 12, 12]


def test_evaluation_sees_every_sample_whole(run):
    loader = loader_over(TOKENS, ss.Curriculum(SCHEDULE, np.arange(40), truncate=True))
    metrics = ss.evaluate(torch.nn.Identity(), loader, lambda _, part: {"sum": part.sum(1).double().mean()})
    assert metrics == {"sum": 12 * 19.5}


def test_filtering_refuses_what_it_would_silently_override():
    curriculum = ss.Curriculum(SCHEDULE, np.arange(40))
    with pytest.raises(ValueError, match="Remove shuffle=False"):
        loader_over(TOKENS, curriculum, shuffle=False)
    with pytest.raises(ValueError, match="would change a Mixture's proportions"):
        loader_over(ss.Mixture([TOKENS]), curriculum)
