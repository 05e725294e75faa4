"""What a step's micro-batches are told about their step, and the truncation that follows from it."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from samestep.arguments import suggest
from samestep.nested import map_tensors, with_children
from samestep.order.curriculum import Curriculum, Fields, metrics_of


class StepInfo(NamedTuple):
    # What `post_process` gets.
    state: dict[str, Any]
    # The fields to truncate, each with its length.
    cuts: tuple[tuple[Fields, int], ...] = ()


class StepInfos:
    """In evaluation, every difficulty is at its maximum and nothing is truncated."""

    def __init__(self, curriculum: Curriculum | None, *, training: bool) -> None:
        self._curriculum, self._training = curriculum, training

    def difficulties(self, step: int) -> dict[str, int]:
        if self._curriculum is None:
            return {}
        if self._training:
            return self._curriculum.difficulties(step + 1)
        return {metric.name: metric.schedule.maximum for metric in metrics_of(self._curriculum)}

    def at(self, step: int, epoch: int, consumed: int) -> StepInfo:
        state: dict[str, Any] = {"step": step, "epoch": epoch}
        if self._curriculum is None:
            return StepInfo(state)
        levels = self.difficulties(step)
        state.update(current_difficulties=levels, curriculum_step=step + 1, consumed_samples=consumed)
        metrics = metrics_of(self._curriculum) if self._training else []
        return StepInfo(state, tuple((m.truncate, levels[m.name]) for m in metrics if m.truncate))


def truncate(data: Any, fields: Fields, length: int) -> Any:
    if isinstance(fields, bool):
        return _shorten(data, length, "the micro-batch")
    keyed = isinstance(data, Mapping)
    known = list(data if keyed else range(len(data)) if isinstance(data, list | tuple) else ())
    changed: Any = copy.copy(data) if keyed else list(data) if known else []
    for field in fields:
        if field not in known:
            raise ValueError(
                f"The curriculum truncates the field {field!r}, which the micro-batch lacks. "
                + suggest(field, map(str, known))
            )
        changed[field] = _shorten(data[field], length, f"the field {field!r}")
    if keyed:
        return changed
    return with_children(data, changed)


def _shorten(data: Any, length: int, name: str) -> Any:
    found = False

    def shorten(leaf: Any) -> Any:
        nonlocal found
        if not isinstance(leaf, torch.Tensor) or leaf.ndim < 2:
            return leaf
        found = True
        return leaf[:, :length].contiguous()

    shortened = map_tensors(data, shorten)
    if not found:
        raise ValueError(
            f"The curriculum truncates sequences, but {name} has no tensor of shape (samples, tokens, ...). "
            "Collate sequences into tensors, or cut them yourself in post_process."
        )
    return shortened
