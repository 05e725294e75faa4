"""`Curriculum`: which samples each step may draw, and how long their sequences are."""

import os
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from samestep.arguments import one_of, suggest
from samestep.order.config import Section
from samestep.order.ranking import Ranking, index_prefixes
from samestep.order.schedule import Schedule, read_schedule
from samestep.order.seeds import fingerprint

Fields = bool | tuple[str | int, ...]
_KINDS = ("value", "percentile")


@dataclass(frozen=True)
class Metric:
    name: str
    schedule: Schedule
    # None if the metric filters nothing.
    ranking: Ranking | None = None
    by: str = "value"
    truncate: Fields = False

    def admitted(self, difficulty: int) -> int:
        """How many samples, from the easiest up, pass at this difficulty."""
        assert self.ranking is not None
        order, values, ends = self.ranking
        if self.by == "percentile":
            top = self.schedule.maximum
            return len(order) if difficulty >= top else max(0, difficulty) * (len(order) // top)
        assert values is not None and ends is not None
        rows = int(np.searchsorted(values, difficulty, side="right"))
        return int(ends[rows - 1]) if rows else 0

    def describe(self) -> str:
        """Equal wherever the files lie, and quick however long they are."""
        text = f"{self.schedule!r}, truncate={self.truncate}"
        if self.ranking is None:
            return text
        arrays = self.ranking if self.by == "value" else self.ranking[:1]
        probes = (a[:: -(-len(a) // 256)].astype("<f8").tobytes() for a in arrays if a is not None)
        return f"{text}, by {self.by} of {fingerprint(*probes)}"


class Curriculum:
    """Lets a `Loader` draw only the samples that are easy enough for each step. `a & b` applies both.

    Args:
        schedule: The difficulty at each step.
        values: The metric, as one number for each sample, or its folder from `samestep curriculum analyze`
            or DataAnalyzer. Without it, no sample is filtered.
        by: "value" admits the samples whose metric is at most the difficulty. "percentile" admits the
            easiest `difficulty` parts in `schedule.maximum`.
        name: The key of this difficulty in the state that `post_process` gets.
        truncate: Cut sequences to the difficulty. True cuts dimension 1 of every tensor that has one; a
            list names the keys or positions in the micro-batch to cut.
    """

    def __init__(
        self,
        schedule: Schedule,
        values: ArrayLike | os.PathLike[str] | None = None,
        *,
        by: str = "value",
        name: str = "difficulty",
        truncate: bool | Collection[str | int] = False,
    ) -> None:
        if not isinstance(schedule, Schedule):
            raise TypeError(
                f"Curriculum needs a Schedule, not {type(schedule).__name__}. For a DeepSpeed config, call "
                "Curriculum.from_config."
            )
        if isinstance(values, str | os.PathLike):
            ranking: Ranking | None = Ranking.read(*index_prefixes(Path(values)))
        else:
            ranking = None if values is None else Ranking.of(values)
        self._adopt([Metric(name, schedule, ranking, one_of("by", by, _KINDS), _fields(truncate))])

    @classmethod
    def from_config(
        cls,
        config: Mapping[str, Any] | str | os.PathLike[str],
        *,
        custom: Mapping[str, Callable[[int], int]] | None = None,
        truncate: str | Mapping[str, bool | Collection[str | int]] | None = None,
    ) -> Self:
        """From a DeepSpeed config, or the path of one in JSON, in the current or the legacy form.

        Args:
            config: The whole config, or its `data_efficiency` or `curriculum_learning` section.
            custom: A function of the step for each metric whose `schedule_type` is "custom".
            truncate: The metric whose difficulty cuts sequences, or `{metric: fields}`. The legacy form
                has one metric, "seqlen", which cuts them unless this says otherwise.
        """
        sections, legacy = _metric_sections(Section.load(config))
        cuts = {truncate: True} if isinstance(truncate, str) else dict(truncate or {})
        for name in [*cuts, *(custom or {})] if sections else []:
            one_of("metric", name, sections)
        metrics = []
        for name, section in sections.items():
            schedule = read_schedule(section, (custom or {}).get(name))
            ranking, by = (None, "value") if name in legacy else _read_ranking(section)
            metrics.append(Metric(name, schedule, ranking, by, _fields(cuts.get(name, name in legacy))))
        return cls.__new__(cls)._adopt(metrics)

    def difficulties(self, step: int) -> dict[str, int]:
        """Each metric's difficulty. Steps count from 1, so a batch's are `difficulties(batch.step + 1)`."""
        return {metric.name: metric.schedule.difficulty(step) for metric in self._metrics}

    def __and__(self, other: "Curriculum") -> Self:
        if not isinstance(other, Curriculum):
            return NotImplemented
        return self.__new__(type(self))._adopt(self._metrics + other._metrics)

    def _adopt(self, metrics: list[Metric]) -> Self:
        names = [metric.name for metric in metrics]
        for metric in metrics:
            if names.count(metric.name) > 1:
                raise ValueError(f"Two curriculum metrics are named {metric.name!r}. Give each its own name.")
            step, lowest = metric.schedule._lowest()
            if metric.truncate and lowest < 1:
                raise ValueError(
                    f"The curriculum would cut sequences to {lowest} tokens at step {step}. "
                    f"Raise the lowest difficulty of {metric.name!r}."
                )
        self._metrics = metrics
        self._filters = [metric for metric in metrics if metric.ranking is not None]
        return self


def _fields(truncate: bool | Collection[str | int]) -> Fields:
    if isinstance(truncate, bool):
        return truncate
    return (truncate,) if isinstance(truncate, str) else tuple(sorted(truncate, key=str))


def _metric_sections(config: Section) -> tuple[dict[str, Section], list[str]]:
    """The section of each enabled metric, and the names of those in the legacy form."""
    found = []
    if "data_efficiency" in config.values or "data_sampling" in config.values:
        outer = config.section("data_efficiency") if "data_efficiency" in config.values else config
        outer.allow("enabled", "seed", "data_sampling", "data_routing")
        if "data_sampling" in outer.values:
            sampling = outer.section("data_sampling").allow(
                "enabled",
                "num_epochs",
                "num_workers",
                "pin_memory",
                "curriculum_learning",
                "dynamic_batching",
            )
            if "curriculum_learning" in sampling.values:
                found.append(sampling.section("curriculum_learning"))
    if "curriculum_learning" in config.values:
        found.append(config.section("curriculum_learning"))
    if "curriculum_metrics" in config.values or "curriculum_type" in config.values:
        found.append(config)
    if not found:
        starts = ("data_efficiency", "curriculum_learning")
        near = [f" It has the key {k!r}. {h}" for k in config.values if "mean" in (h := suggest(k, starts))]
        raise ValueError(
            "The config has no curriculum, under data_efficiency.data_sampling.curriculum_learning or "
            f"curriculum_learning.{''.join(near[:1]) if 'data_efficiency' not in config.values else ''}"
        )
    sections, legacy = {}, []
    for section in found:
        is_legacy = not {"curriculum_type", "schedule_type"}.isdisjoint(section.values)
        if not is_legacy:
            section.allow("enabled", "data_cluster_path", "curriculum_metrics")
        elif "enabled" not in section.values:
            read_schedule(section, abs)  # Names a misspelt "enabled".
        enabled = section.values.get("enabled", False)
        if not isinstance(enabled, bool):
            raise TypeError(f"{section.name('enabled')} must be true or false, not {enabled!r}.")
        if enabled and is_legacy:
            legacy.append(section.choice("curriculum_type", ("seqlen",)))
            sections[legacy[-1]] = section
        elif enabled:
            metrics = section.section("curriculum_metrics")
            sections.update({name: metrics.section(name) for name in metrics.values})
    if not sections:
        warnings.warn(f"The curriculum is off: {found[0].name('enabled')} is not true.", stacklevel=3)
    return sections, legacy


def _read_ranking(section: Section) -> tuple[Ranking | None, str]:
    if section.choice("clustering_type", ("schedule_based", "single_cluster")) == "single_cluster":
        return None, "value"
    by = section.choice("difficulty_type", _KINDS)
    values = str(section.require("index_to_metric_path")) if by == "value" else None
    return Ranking.read(str(section.require("index_to_sample_path")), values), by


def metrics_of(curriculum: Curriculum | None) -> list[Metric]:
    return [] if curriculum is None else curriculum._metrics


def filters_of(curriculum: Curriculum | None) -> list[Metric]:
    """The metrics that limit which samples a step may draw."""
    return [] if curriculum is None else curriculum._filters


def settles_at(curriculum: Curriculum) -> int:
    """The step from which no difficulty changes."""
    return max((metric.schedule._settles() for metric in curriculum._metrics), default=1)
