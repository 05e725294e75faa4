"""TRL's trainers note metrics as they compute a loss. Here every process gets every micro-batch's."""

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from operator import itemgetter
from typing import Any

from samestep.hf.internals import home_of_trl_metrics
from samestep.hf.world import as_ranks
from samestep.overrides import overriding
from samestep.runtime.comm.group import Group
from samestep.runtime.run import require_context

_Lists = dict[str, dict[str, list[Any]]]
_OF_A_LOSS = re.compile("loss|training_step")
_REWARD = re.compile("rewards/(.+)/mean")
_OTHER_REWARD = (
    "The reward {} gave other values when a micro-batch ran again, so the weights would follow the number of "
    "processes and change across a resume. Compute it from its arguments and the global generators alone, "
    "and keep nothing from one call to the next."
)
_GATHERS = ("gather", "gather_for_metrics", "reduce")


class TrlMetrics:
    """With any other trainer, it notes nothing."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._name = trainer, home_of_trl_metrics(trainer)
        self._are_kept = self._name is not None
        self._own: list[tuple[int, _Lists, int, int]] = []

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Around the blocks of `apart`, which may take turns."""
        accelerator = self._trainer.accelerator
        # The adaptive coefficient needs the whole batch's entropy.
        names = () if getattr(self._trainer, "use_adaptive_entropy", False) else _GATHERS
        with overriding(
            accelerator, **{name: self._apart_in_losses(getattr(accelerator, name)) for name in names}
        ):
            if not self._are_kept:
                yield
                return
            earlier, self._start = self._swap({}), self._tokens()
            try:
                yield
            finally:
                self._swap(earlier)
                self._set_tokens(*self._start)

    @contextmanager
    def apart(self, number: int, *, counts: bool = True) -> Iterator[None]:
        """Set aside what the block notes, until `merge`. A check's rerun only has its rewards compared."""
        if not self._are_kept:
            yield
            return
        self._swap({})
        self._set_tokens(*self._start)
        yield
        (own, of_all), (own_before, all_before) = self._tokens(), self._start
        noted = self._swap({})
        if counts:
            self._own.append((number, noted, own - own_before, of_all - all_before))
        else:
            self._compare_rewards(noted, next(entry[1] for entry in self._own if entry[0] == number))
        self._set_tokens(*self._start)

    def tables(self) -> list[dict[str, Any]]:
        """Where passes note them."""
        return [vars(self._trainer.state), *self._lists().values()] if self._are_kept else []

    def merge(self, group: Group) -> None:
        """A joint call."""
        if not self._are_kept:
            return
        trainer, own, self._own = self._trainer, self._own, []
        everyone = [entry for entries in group.gather("TRL's metrics", own) for entry in entries]
        trainer.state.num_input_tokens_seen += max((entry[3] for entry in everyone), default=0)
        for _, lists, tokens, _ in sorted(everyone, key=itemgetter(0)):
            self._set_tokens(self._tokens()[0] + tokens, self._tokens()[1])
            for mode, metrics in lists.items():
                for name, values in metrics.items():
                    self._lists()[mode][name] += values
                if "num_tokens" in metrics:
                    self._lists()[mode]["num_tokens"] = [self._tokens()[0] or self._tokens()[1]]

    def state_dict(self) -> dict[str, Any]:
        if not self._are_kept:
            return {}
        return {"tokens": self._tokens()[0], "train": dict(self._lists()["train"])}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._are_kept and state:
            self._set_tokens(state["tokens"], self._tokens()[1])
            self._swap({"train": state["train"]})

    def _compare_rewards(self, again: _Lists, real: _Lists) -> None:
        """Advantages hide a change that is alike within each group, until a later step."""
        for name, values in again["train"].items():
            if (match := _REWARD.fullmatch(name)) and repr(values) != repr(real["train"].get(name)):
                require_context("Trainer").promise.note("pass-state", _OTHER_REWARD.format(match[1]))

    def _apart_in_losses(self, gather: Callable[..., Any]) -> Callable[..., Any]:
        """TRL's losses gather for the log. To meet there, a process would hold all of its activations."""

        def call(*arguments: Any, **options: Any) -> Any:
            caller = sys._getframe(1)
            is_loss = caller.f_globals["__name__"].startswith("trl.") and _OF_A_LOSS.search(
                caller.f_code.co_qualname
            )
            with as_ranks(self._trainer.args) if is_loss else nullcontext():
                return gather(*arguments, **options)

        return call

    def _tokens(self) -> tuple[int, int]:
        """Offline trainers add their own to the first, and on-policy ones all ranks' to the second."""
        return getattr(self._trainer, "_total_train_tokens", 0), self._trainer.state.num_input_tokens_seen

    def _set_tokens(self, own: int, of_all: int) -> None:
        self._trainer._total_train_tokens, self._trainer.state.num_input_tokens_seen = own, of_all

    def _lists(self) -> _Lists:
        """By mode."""
        trainer = self._trainer
        if self._name == "stats":
            return {"train": trainer.stats}
        return {mode: getattr(trainer, str(self._name))[mode] for mode in ("train", "eval")}

    def _swap(self, new: _Lists) -> _Lists:
        old = {mode: dict(metrics) for mode, metrics in self._lists().items()}
        for mode, metrics in self._lists().items():
            blank = {} if isinstance(metrics, defaultdict) else {name: list[Any]() for name in metrics}
            metrics.clear()
            metrics.update(blank | new.get(mode, {}))
        return old
