"""TRL's trainers note metrics as they compute a loss. Here every process gets every micro-batch's."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from operator import itemgetter
from typing import Any

from samestep.hf.internals import keeps_trl_metrics
from samestep.runtime.comm.group import Group

_Lists = dict[str, dict[str, list[Any]]]


class TrlMetrics:
    """With any other trainer, it does nothing."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer if keeps_trl_metrics(trainer) else None
        self._own: list[tuple[int, _Lists, int]] = []

    @contextmanager
    def apart(self, number: int | None) -> Iterator[None]:
        """Set aside what the block notes, until `merge`. Without a number, drop it."""
        if (trainer := self._trainer) is None:
            yield
            return
        earlier, tokens = self._swap({}), trainer._total_train_tokens
        try:
            yield
        finally:
            noted = self._swap(earlier), trainer._total_train_tokens - tokens
            self._own += [] if number is None else [(number, *noted)]
            trainer._total_train_tokens = tokens

    def tables(self) -> list[dict[str, Any]]:
        """Where passes note them."""
        return [] if self._trainer is None else list(self._trainer._metrics.values())

    def merge(self, group: Group) -> None:
        """A joint call."""
        if (trainer := self._trainer) is None:
            return
        own, self._own = self._own, []
        everyone = [entry for entries in group.gather("TRL's metrics", own) for entry in entries]
        for _, lists, tokens in sorted(everyone, key=itemgetter(0)):
            trainer._total_train_tokens += tokens
            for mode, metrics in lists.items():
                for name, values in metrics.items():
                    trainer._metrics[mode][name] += values
                if "num_tokens" in metrics:
                    trainer._metrics[mode]["num_tokens"] = [trainer._total_train_tokens]

    def state_dict(self) -> dict[str, Any]:
        if (trainer := self._trainer) is None:
            return {}
        return {"tokens": trainer._total_train_tokens, "train": dict(trainer._metrics["train"])}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._trainer is not None and state:
            self._trainer._total_train_tokens = state["tokens"]
            self._swap({"train": state["train"]})

    def _swap(self, new: _Lists) -> _Lists:
        assert self._trainer is not None
        old = {mode: dict(metrics) for mode, metrics in self._trainer._metrics.items()}
        for mode, metrics in self._trainer._metrics.items():
            metrics.clear()
            metrics.update(new.get(mode, {}))
        return old
