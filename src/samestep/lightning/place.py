"""Where in its loops Lightning saves, and the way on from there.

Lightning's own resume leaves out what follows the save in that batch or epoch: later hooks, a validation, and
a scheduler that waits for a metric. So the rest of the epoch is run from here, by the loops' own methods.
"""

import copy
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from samestep.lightning.library import part, pl
from samestep.overrides import shadowing

NEW_EPOCH, BETWEEN, BATCH_END = "new epoch", "between batches", "on_train_batch_end"
VALIDATING, VALIDATED, EPOCH_END = "validating", "on_validation_end", "on_train_epoch_end"
_MODULE = "the module"
_calls = part("trainer.call")


def locate(trainer: Any) -> dict[str, Any]:
    """The stage, the hooks that are still due in it, and the loops' counters as they are to go on."""
    loop = trainer.fit_loop
    counters = copy.deepcopy(loop.state_dict())
    epochs, batches = counters["epoch_progress"], counters["epoch_loop.batch_progress"]
    epoch, batch, repeats_batch = dict(epochs["total"]), batches["total"], False
    if epoch["ready"] > epoch["started"]:
        stage = NEW_EPOCH
        _rewind(epochs, epoch["started"], "ready")
    elif epoch["started"] == epoch["processed"]:
        stage = EPOCH_END if epoch["processed"] > epoch["completed"] else NEW_EPOCH
        # As by max_steps. A longer run would have gone on in that epoch.
        if batches["current"]["ready"] and not loop.epoch_loop._num_ready_batches_reached():
            stage = BETWEEN
        if stage != NEW_EPOCH:
            _rewind(epochs, epoch["started"] - 1, "processed", "completed")
    elif batch["ready"] > batch["processed"]:
        stage, repeats_batch = BETWEEN, True
        for tracker in (batches["total"], batches["current"]):
            tracker["ready"] = tracker["started"] = tracker["processed"]
    elif batch["processed"] > batch["completed"]:
        stage, repeats_batch = BATCH_END, True
    elif trainer.validating:
        stage = VALIDATED if trainer.lightning_module._current_fx_name == VALIDATED else VALIDATING
    else:
        stage = BETWEEN
    batches["is_last_batch"] &= stage != BETWEEN
    return {"stage": stage, "due": _due(trainer, stage), "counters": counters, "repeats_batch": repeats_batch}


def running_to_the_end(trainer: Any) -> ExitStack:
    """Lightning skips a fit with no step left, and so its last validation, its metrics and `on_train_end`."""
    loop, undo = trainer.fit_loop, ExitStack()

    def run() -> None:
        undo.close()
        loop.setup_data()
        if not loop.done or not trainer.limit_train_batches:
            loop.run()
            return
        loop.reset()
        loop.on_run_start()
        loop.restarting = False
        loop.on_run_end()

    undo.enter_context(shadowing(loop, run=run))
    return undo


def go_on(trainer: Any, place: Mapping[str, Any], outputs: Any, fetch: Callable[[Any], Any]) -> None:
    """To the saved epoch's end. `outputs` are the saved batch's, and `fetch` makes that for the hooks."""
    fit_loop, stage = trainer.fit_loop, place["stage"]
    loop, fetcher = fit_loop.epoch_loop, fit_loop._data_fetcher
    fit_loop.load_state_dict(place["counters"])
    for each in (fit_loop, loop, loop.val_loop, loop.automatic_optimization, loop.manual_optimization):
        each.on_iteration_done()
    if stage == NEW_EPOCH:
        return
    if stage != EPOCH_END:
        for callback in trainer.callbacks:
            # These build there what the epoch needs, and do nothing twice.
            if isinstance(callback, pl.callbacks.ProgressBar | pl.callbacks.StochasticWeightAveraging):
                callback.on_train_epoch_start(trainer, trainer.lightning_module)
        if not trainer.current_epoch:  # Later, the next line does it.
            iter(fetcher)
        loop.on_run_start(fetcher)
        trainer._logger_connector._first_loop_iter = False if loop.batch_progress.current.ready else None
        _finish_batch(trainer, place, outputs, fetch)
        while not loop.done:
            try:
                loop.advance(fetcher)
                loop.on_advance_end(fetcher)
            except StopIteration:
                break
    with _only(trainer, EPOCH_END, place["due"]) if stage == EPOCH_END else ExitStack():
        fit_loop.on_advance_end()


def _finish_batch(trainer: Any, place: Mapping[str, Any], outputs: Any, fetch: Callable[[Any], Any]) -> None:
    loop, fetcher, stage = trainer.fit_loop.epoch_loop, trainer.fit_loop._data_fetcher, place["stage"]
    if stage == BATCH_END:
        fetcher.fetched -= 1
        trainer._logger_connector.on_batch_start(batch := fetch(next(fetcher)[0]))
        _call(trainer, place, outputs, batch, loop.batch_idx)
        trainer._logger_connector.on_batch_end()
        loop.batch_progress.increment_completed()
        trainer._logger_connector.update_train_step_metrics()
    elif stage == VALIDATED:
        trainer.validating = True
        _call(trainer, place)
        trainer.training, loop._skip_next_val = True, True
    if stage != BETWEEN:
        loop.on_advance_end(fetcher)


def _call(trainer: Any, place: Mapping[str, Any], *arguments: Any) -> None:
    with _only(trainer, hook := place["stage"], place["due"]):
        _calls._call_callback_hooks(trainer, hook, *arguments)
        _calls._call_lightning_module_hook(trainer, hook, *arguments)


@contextmanager
def _only(trainer: Any, hook: str, due: list[str]) -> Iterator[None]:
    """The callbacks stay in their list, since a later one may save them all."""
    with ExitStack() as undo:
        for name, receiver in _receivers(trainer, hook):
            if name not in due:
                undo.enter_context(shadowing(receiver, **{hook: None}))
        yield


def _due(trainer: Any, hook: str) -> list[str]:
    """Those that come after the one whose hook is saving."""
    if hook not in (BATCH_END, VALIDATED, EPOCH_END):
        return []
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code not in _CALLERS:
        frame = frame.f_back
    if frame is None:
        return []
    saver = frame.f_locals["callback" if frame.f_code is _CALLERS[0] else "pl_module"]
    receivers = _receivers(trainer, hook)
    after = next((at + 1 for at, (_, receiver) in enumerate(receivers) if receiver is saver), len(receivers))
    return [name for name, _ in receivers[after:]]


def _receivers(trainer: Any, hook: str) -> list[tuple[str, Any]]:
    """In the order of their calls."""
    named = [(callback.state_key, callback) for callback in trainer.callbacks]
    monitors = pl.callbacks.EarlyStopping, pl.callbacks.Checkpoint
    last = [each for each in named if hook == EPOCH_END and isinstance(each[1], monitors)]
    return [*(each for each in named if each not in last), (_MODULE, trainer.lightning_module), *last]


def _rewind(progress: dict[str, Any], count: int, *names: str) -> None:
    for name in names:
        back = progress["total"][name] - count
        progress["total"][name], progress["current"][name] = count, progress["current"][name] - back


_CALLERS = _calls._call_callback_hooks.__code__, _calls._call_lightning_module_hook.__code__
