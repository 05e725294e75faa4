"""Errors for processes that do not do, or hold, the same thing."""

from collections.abc import Mapping, Sequence

from samestep.text import PrintableError

_LISTED = 8


class JobError(PrintableError, RuntimeError):
    """The processes of the job cannot go on together."""


def name_ranks(ranks: Sequence[int]) -> str:
    listed = ", ".join(map(str, ranks[:_LISTED]))
    rest = f" and {len(ranks) - _LISTED} more" if len(ranks) > _LISTED else ""
    return f"rank{'s' if len(ranks) > 1 else ''} {listed}{rest}"


def who_has_what(values: Sequence[object]) -> str:
    """Each rank's value, the rarest first, since that is the likely culprit."""
    ranks: dict[str, list[int]] = {}
    for rank, value in enumerate(values):
        ranks.setdefault(str(value), []).append(rank)
    rarest_first = sorted(ranks.items(), key=lambda entry: len(entry[1]))[:_LISTED]
    return "; ".join(f"{name_ranks(holders)}: {value}" for value, holders in rarest_first)


def different_calls(calls: Sequence[str]) -> JobError:
    return JobError(
        f"The processes are in different calls ({who_has_what(calls)}). Every process must take the same "
        "steps and call evaluate, save and barrier together. Look for a call under `if run.is_main`, or a "
        "loop that ends early on some ranks."
    )


def different_facts(facts: Sequence[Mapping[str, object]], remedy: str) -> JobError:
    for name in dict.fromkeys(name for known in facts for name in known):
        values = [repr(known[name]) if name in known else "absent" for known in facts]
        if len(set(values)) > 1:
            return JobError(f"The processes disagree on {name} ({who_has_what(values)}). {remedy}")
    return JobError(f"The processes list the same things in different orders. {remedy}")
