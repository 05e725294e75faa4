"""Finds where two runs first part, in the order that a step computes things."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from samestep.diagnose.audit.script_run import Event

Key = tuple[int, int, int]  # The step, which Step took it, and which time.


@dataclass
class Call:
    """One call of a Step, over all processes."""

    # By rank.
    before: list[dict[str, str]] = field(default_factory=list)
    after: list[dict[str, str]] = field(default_factory=list)
    # By micro-batch.
    parts: dict[int, dict[str, Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class Difference:
    step: int
    # One of: steps, start, data, forward, gradient, update.
    stage: str
    detail: str


def merge(events: Sequence[Sequence[Event]]) -> dict[Key, Call]:
    calls: dict[Key, Call] = {}
    for own in events:
        for event in own:
            if event["kind"] == "step":
                call = calls.setdefault(tuple(event["key"]), Call())
                call.before.append(event["before"])
                call.after.append(event["after"])
                call.parts |= {int(number): part for number, part in event["parts"].items()}
    return calls


def first_difference(expected: Mapping[Key, Call], found: Mapping[Key, Call]) -> Difference | None:
    for key, other in zip([*expected, None], [*found, None], strict=False):
        if key != other:
            then, now = (f"step {k[0]} of Step {k[1] + 1}" if k else "nothing" for k in (key, other))
            return Difference((key or other or (0,))[0], "steps", f"{now} ran, where {then} was expected")
        if key is not None:
            for stage, detail in _differences(expected[key], found[key]):
                return Difference(key[0], stage, detail + (f" (Step {key[1] + 1})" if key[1] else ""))
    return None


def _differences(expected: Call, found: Call) -> Iterator[tuple[str, str]]:
    for rank, before in enumerate(found.before):
        if names := _differing(expected.before[0], before):
            yield "start", f"before the step, rank {rank} has other values for {names}"
    parts = [
        (f"micro-batch {number}", expected.parts.get(number, {}), found.parts.get(number, {}))
        for number in sorted(expected.parts | found.parts)
    ]
    for where, then, now in parts:
        if then.get("samples") != now.get("samples"):
            yield (
                "data",
                f"{where} has the samples {_few(now.get('samples'))}, not {_few(then.get('samples'))}",
            )
        if then.get("data") != now.get("data"):
            yield "data", f"{where} has the same samples, {_few(now['samples'])}, with other contents"
    for where, then, now in parts:
        if then["loss"] != now["loss"]:
            yield "forward", f"{where} has the same data, but a loss of {now['loss']}, not {then['loss']}"
    for where, then, now in parts:
        # Backward spreads a fault towards the input, so the last parameter is nearest to where it began.
        names_in_order = [*reversed(expected.after[0])]
        gradients = ({name: part["gradients"].get(name) for name in names_in_order} for part in (then, now))
        if names := _differing(*gradients):
            yield "gradient", f"{where} has the same loss, but another gradient for {names}"
    for rank, after in enumerate(found.after):
        if names := _differing(expected.after[0], after):
            yield "update", f"after the update, rank {rank} has other values for {names}"


def _differing(expected: Mapping[str, object], found: Mapping[str, object]) -> str:
    names = [name for name in {**expected, **found} if expected.get(name) != found.get(name)]
    return "".join(names[:1]) + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def _few(samples: list[int] | None, shown: int = 8) -> str:
    samples = samples or []
    return f"[{', '.join(map(str, samples[:shown]))}{', ...' if len(samples) > shown else ''}]"
