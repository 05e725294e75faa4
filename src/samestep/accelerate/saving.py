"""`save_state` and `load_state`: the stock files, and ours beside them. Every process has the whole state."""

import re
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.checkpointing import load_accelerator_state
from accelerate.utils import load
from accelerate.utils.other import TORCH_SAFE_GLOBALS
from safetensors.torch import load_file, save_file

from samestep.accelerate import folders
from samestep.accelerate.loop import Loop
from samestep.checkpoint import redirect
from samestep.checkpoint.convert.foreign import check_files
from samestep.checkpoint.format.progress import HEADER, TENSORS, Progress
from samestep.checkpoint.store.folder import Folder
from samestep.checkpoint.store.joint import jointly
from samestep.errors import CheckpointError
from samestep.files import sync, whole_file
from samestep.frameworks import progress
from samestep.overrides import overriding
from samestep.runtime.link import confirm_round, current_link
from samestep.step.optim.schedulers import stepping_alone
from samestep.text import printable

_CUSTOM = "custom_checkpoint_{}.pkl"
_NUMBERED = re.compile(r"checkpoint_([0-9]+)")
_OTHER_SCHEDULE = (
    "The saved run had {then} stock processes' worth of micro-batches for each accumulation, and this one "
    "has {now}. The script sizes its schedule by num_processes, and that schedule now gives {rates} where "
    "the saved one gave {saved}. Pass the gradient_accumulation_steps of the saved run."
)


class Saving:
    def __init__(self, loop: Loop, stock_save: Callable[..., Any]) -> None:
        self._loop, self._accelerator, self._context = loop, loop.accelerator, loop.context
        self._stock_save = stock_save
        self.is_saving = self._has_numbered = False

    def next_folder(self) -> Path:
        """For `automatic_checkpoint_naming`."""
        configuration = self._accelerator.project_configuration
        return Path(configuration.project_dir, "checkpoints", f"checkpoint_{configuration.iteration}")

    def numbered(self) -> list[Path]:
        """The folders of `automatic_checkpoint_naming`, oldest first."""
        paths = self.next_folder().parent.glob("checkpoint_*")
        found = {int(match[1]): path for path in paths if (match := _NUMBERED.fullmatch(path.name))}
        return [found[number] for number in sorted(found)]

    def may_number(self, target: Path) -> bool:
        """A restarted script may come to a folder again that it has saved itself."""
        link, key = current_link(), f"accelerate numbers in {target.parent.resolve()}"
        iteration = self._accelerator.project_configuration.iteration
        if link is not None and key in link.round.notes:
            return iteration >= link.round.notes[key] or not target.exists()
        if link is not None and not target.exists() and not self._has_numbered:
            self._has_numbered = True
            link.note(key, iteration)
        return not target.exists()

    def writes(self) -> bool:
        run = self._context.run
        return (
            run.local_rank == 0 if self._accelerator.project_configuration.save_on_each_node else run.is_main
        )

    def save(self, target: Path, safe_serialization: bool, options: dict[str, Any]) -> None:
        """It waits for no other process, so all may call it, or the main one alone."""
        configuration, activity = self._accelerator.project_configuration, self._context.group.activity
        with ExitStack() as undo:
            undo.enter_context(overriding(self, is_saving=True))
            undo.enter_context(overriding(activity, phase="saving"))
            undo.enter_context(overriding(configuration, automatic_checkpoint_naming=False, iteration=0))
            if (step := self._loop.step) is not None:
                undo.enter_context(step.as_it_began())
            if not self.writes():
                if self._accelerator._save_model_state_pre_hook:  # Which may expect every process.
                    self._stock_save(undo.enter_context(tempfile.TemporaryDirectory()))
                return
            self._stock_save(str(staging := folders.staging_of(target)), safe_serialization, **options)
            confirm_round()
            self._check_custom_files(staging)
            self._write_progress(staging)
            folders.publish(staging, target)
            if self._loop.joins is not None:
                self._loop.joins.has_saved = True
        if redirect.adjust is None:
            self._loop.recorder.write_to(str(target))
        activity.advances += 1

    def load(self, folder: Path, load_kwargs: dict[str, Any], options: dict[str, Any]) -> None:
        """A joint call."""
        loop, run = self._loop, self._context.run
        together = partial(
            jointly, self._context.group, "load_state()", f"Cannot load {printable(str(folder))}"
        )
        together(lambda: folders.recover(folder) if self.writes() else None)
        saved: Progress | None = together(lambda: folders.read_progress(folder))[0]
        if saved is None:
            together(
                partial(self._load_stock_files, folder, self._accelerator._schedulers, load_kwargs, options)
            )
            return
        together(partial(check_files, Folder(folder), saved, slice(run.rank, None, run.world_size)))
        if redirect.replayed is not None and saved.step > redirect.replayed:
            raise CheckpointError(
                f"{printable(str(folder))} is from step {saved.step}, after the one to replay. Give the "
                "script an earlier checkpoint, or none."
            )
        loop.close_step()
        training = loop.begin(saved.seed, saved.micro_batches)
        training.follow()
        state = progress.read(self._context, saved, load_file(folder / TENSORS))
        loaders = self._accelerator._dataloaders
        for number, position in state["loaders"].items():
            if number >= len(loaders):
                raise CheckpointError(
                    f"The saved run had trained on its loader number {number + 1}, and {len(loaders)} are "
                    "prepared. Prepare the loaders before load_state."
                )
            loaders[number].epochs().load_state_dict(position)
        loaded = self._restore_schedulers(state["schedulers"])
        together(partial(self._load_stock_files, folder, loaded, load_kwargs, options))
        training.sums.load_state_dict(state["step"])
        training.steps, training.awaits_update = saved.step, False
        progress.restore_generators(self._context, state)

    def _write_progress(self, folder: Path) -> None:
        loop, training = self._loop, self._loop.training
        if training is None:  # Nothing has trained, so the stock files are all that there is.
            return
        state = {
            "step": training.sums.state_dict(),
            "loaders": {
                number: epochs.state_dict() for number, epochs in training.epochs.items() if epochs.is_used
            },
            "schedulers": [
                (each.updates, each.steps_per_update, _rates(each)) for each in self._accelerator._schedulers
            ],
            **({} if loop.step is None else {"random": loop.step.random}),
        }
        facts = training.steps, training.micro_batches, training.seed
        saved, tensors = progress.capture(self._context, *facts, state)
        save_file(tensors, folder / TENSORS)
        names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
        saved.files = {name: list(Folder(folder).measure(name)) for name in names}
        for path in folder.rglob("*"):
            sync(path)  # Before the header, which says that they are whole.
        with whole_file(folder / HEADER) as file:
            file.write(saved.to_text().encode())

    def _restore_schedulers(self, states: list[tuple[int, int, list[float]]]) -> list[Any]:
        """Returns those that take their files. One sized for another layout is stepped to its place."""
        schedulers = self._accelerator._schedulers
        for scheduler, (updates, times, rates) in zip(schedulers, states, strict=False):
            if times == scheduler.steps_per_update or not self._loop.layout.has_scaled:
                scheduler.updates, scheduler.times = updates, times
                continue
            with stepping_alone():
                while scheduler.updates < updates:
                    scheduler.advance()
            if _rates(scheduler) != rates:
                facts = {"then": times, "now": scheduler.steps_per_update, "saved": rates}
                message = _OTHER_SCHEDULE.format(rates=_rates(scheduler), **facts)
                self._context.promise.refuse("changed-schedule", message)
            schedulers = [_Unchanged() if each is scheduler else each for each in schedulers]
        return list(schedulers)

    def _load_stock_files(
        self, folder: Path, schedulers: list[Any], load_kwargs: dict[str, Any], options: dict[str, Any]
    ) -> None:
        """As the stock method, which would let the file of a registered object run code."""
        accelerator, models = self._accelerator, list(self._accelerator._models)
        if (count := len(list(folder.glob(_CUSTOM.format("*"))))) != len(accelerator._custom_objects):
            raise CheckpointError(
                f"It has the state of {count} registered objects, and {len(accelerator._custom_objects)} are "
                "registered. Make the same calls of register_for_checkpointing as the saved run."
            )
        for hook in accelerator._load_model_state_pre_hook.values():
            hook(models, str(folder))
        options = dict(options)
        place = accelerator.process_index, accelerator.scaler, options.pop("map_location", "cpu")
        optimizers = accelerator._optimizers
        load_accelerator_state(
            str(folder), models, optimizers, schedulers, [], *place, load_kwargs, **options
        )
        for number, each in enumerate(accelerator._custom_objects):
            each.load_state_dict(load(folder / _CUSTOM.format(number), map_location="cpu", **load_kwargs))

    def _check_custom_files(self, folder: Path) -> None:
        """Now, and not when the run is to be resumed."""
        known = torch.serialization.get_safe_globals()
        for number, each in enumerate(self._accelerator._custom_objects):
            with torch.serialization.safe_globals([each for each in TORCH_SAFE_GLOBALS if each not in known]):
                names = torch.serialization.get_unsafe_globals_in_checkpoint(folder / _CUSTOM.format(number))
            if names:
                self._context.run.log.warning(
                    "samestep: the state of the registered %s holds a %s, which load_state builds only if "
                    "the script has passed it to torch.serialization.add_safe_globals.",
                    *(type(each).__name__, names[0]),
                )


class _Unchanged:
    def load_state_dict(self, state: Any) -> None:
        pass


def _rates(scheduler: Any) -> list[float]:
    return [float(group["lr"]) for group in scheduler.scheduler.optimizer.param_groups]
