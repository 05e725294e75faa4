"""`Accelerator`: the stock class, with our loaders, sums and checkpoints in place of DDP's."""

import inspect
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import accelerate
import torch
from accelerate import PartialState
from accelerate.utils import InitProcessGroupKwargs, parse_flag_from_env
from torch import Tensor, nn

from samestep.accelerate import folders
from samestep.accelerate.evaluation import in_order
from samestep.accelerate.gathering import Padding, combined, concatenated, detached, has_only_tensors
from samestep.accelerate.layout import Layout
from samestep.accelerate.loader import PreparedLoader
from samestep.accelerate.loop import Loop
from samestep.accelerate.optimizer import PreparedOptimizer, PreparedScheduler
from samestep.accelerate.saving import Saving
from samestep.checkpoint import redirect
from samestep.frameworks.accelerate_state import tell_accelerate
from samestep.frameworks.gather import gather_nested
from samestep.frameworks.joining import join
from samestep.runtime.comm.broadcast import broadcast_model

_SPLITS = (
    "Leave it out. A model that does not fit one device can go through samestep.shard and samestep.Step."
)
# By their arguments, with their names and the variables that `accelerate launch` sets for them.
_PLUGINS = {
    "deepspeed_plugin": ("DeepSpeed", "ACCELERATE_USE_DEEPSPEED"),
    "deepspeed_plugins": ("DeepSpeed", "ACCELERATE_USE_DEEPSPEED"),
    "fsdp_plugin": ("FSDP", "ACCELERATE_USE_FSDP"),
    "megatron_lm_plugin": ("Megatron-LM", "ACCELERATE_USE_MEGATRON_LM"),
    "torch_tp_plugin": ("tensor parallelism", "ACCELERATE_USE_PARALLELISM_CONFIG"),
    "parallelism_config": ("a parallelism_config", "ACCELERATE_USE_PARALLELISM_CONFIG"),
}
_NO_STEP = (
    "accelerator.backward was called outside a training loop over a prepared DataLoader, so there is no "
    "micro-batch that its gradient belongs to. Pass the DataLoader to accelerator.prepare, and call "
    "model.train() before the loop over it. In place of itertools.cycle, which repeats copies of the first "
    "epoch, write `while True: yield from loader`."
)
_OF_THE_PROCESS = ("_context", "_layout", "_loop", "_saving")
_REDUCTIONS: dict[str, Any] = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """Accelerate's `Accelerator`, with the same weights on any number of processes and across a resume.

    It takes the stock arguments, and has the stock methods. A prepared loader yields this process's
    micro-batches, and `sync_gradients` is true on its last of a step.

    Args:
        micro_batches: The DataLoader's batches in an update, over all processes. On one process the default
            is `gradient_accumulation_steps`, and a resume keeps the checkpoint's.
    """

    flag_tensor: Tensor | None

    def __init__(self, *args: Any, micro_batches: int | None = None, **kwargs: Any) -> None:
        given = inspect.signature(accelerate.Accelerator).bind(*args, **kwargs).arguments
        _check_settings(given)
        self._context = context = join(**_options_for_init(given))
        threads = torch.get_num_threads()
        self._loop: Loop | None = None
        super().__init__(*args, **kwargs)
        torch.set_num_threads(threads)
        tell_accelerate(context.run)
        self._given = micro_batches
        self._start_loop()

    @property
    def micro_batches(self) -> int:
        """Those of a step."""
        return self._layout.micro_batches

    @property
    def num_processes(self) -> int:
        """The real number. In a training step, and as a factor before the first, it is `micro_batches`
        over `gradient_accumulation_steps`, so that no schedule or loss follows the processes.
        """
        real, loop = self._context.run.world_size, self._loop
        if loop is None or sys._getframe(1).f_globals.get("__name__") == accelerate.Accelerator.__module__:
            return real
        if loop.summing is not None and not loop.rounds:
            return self._layout.ranks
        return real if loop.has_begun else self._layout.processes(sys._getframe(1))

    def prepare_model(
        self, model: Any, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        is_new = not getattr(model, "_is_accelerate_prepared", False)
        model = super().prepare_model(model, device_placement, evaluation_mode=True)  # Which leaves DDP out.
        model._is_accelerate_prepared = True
        if is_new and not evaluation_mode and any(p.requires_grad for p in model.parameters()):
            broadcast_model(self._context.group, "accelerator.prepare()", model)
        return model

    def prepare_data_loader(
        self, data_loader: Any, device_placement: bool | None = None, slice_fn_for_dispatch: Any = None
    ) -> Any:
        if isinstance(data_loader, PreparedLoader):
            if data_loader in self._dataloaders:
                return data_loader
            data_loader = data_loader.base_dataloader
        moves = self.device_placement if device_placement is None else device_placement
        self._dataloaders.append(PreparedLoader(self._now, data_loader, len(self._dataloaders), moves=moves))
        return self._dataloaders[-1]

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        if hasattr(optimizer, "fused_backward"):
            raise ValueError(
                f"{type(optimizer).__name__} updates the weights during backward, before the micro-batches' "
                "gradients are summed. Use an optimizer that updates them in step()."
            )
        prepared = super().prepare_optimizer(optimizer, device_placement)
        prepared.__class__, prepared._loop = PreparedOptimizer, self._now
        return prepared

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = super().prepare_scheduler(scheduler)
        prepared.__class__, prepared._loop = PreparedScheduler, self._now
        return prepared

    @contextmanager
    def accumulate(self, *models: nn.Module) -> Iterator[None]:
        """In a training loop, the loader has set `sync_gradients` already."""
        if self._now.step is None:
            self._do_sync()
        yield

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        """On a step's last micro-batch, it leaves the whole batch's gradient in `.grad`."""
        loop = self._now
        if loop.step is not None:
            loop.backward(loss, {name: value for name, value in kwargs.items() if value is not None})
        elif self._context.run.world_size == 1 and self.micro_batches == 1:
            super().backward(loss, **kwargs)
        else:
            raise RuntimeError(_NO_STEP)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """There are none before the step's last backward."""
        if self._now.summing is None:
            super().unscale_gradients(optimizer)

    def gather(self, tensor: Any) -> Any:
        if self._is_alone_outside:
            return tensor
        return self._concatenated(self._parts(tensor), tensor)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        if self._is_alone_outside:
            return input_data
        parts = self._parts(input_data, cuts_rows=True)
        if use_gather_object or not has_only_tensors(input_data):
            return [item for part in parts for item in part]
        return self._concatenated(parts, input_data)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        parts, reduce = self._parts(tensor, joins_rows=False), _REDUCTIONS.get(reduction, torch.sum)
        whole = combined(parts, lambda tensors: reduce(torch.stack(list(tensors)), 0))
        return self._marked(whole, len(parts) if reduction == "mean" else 1)

    def pad_across_processes(
        self, tensor: Any, dim: int = 0, pad_index: int = 0, pad_first: bool = False
    ) -> Any:
        """In a training loop, other processes may be in other turns, so the gather does the rest."""
        step = None if self._now.rounds else self._now.step
        if step is None or step.is_summed:
            tensor = super().pad_across_processes(tensor, dim, pad_index, pad_first)
        if step is not None:
            step.gathers.pad_later(tensor, Padding(dim, pad_index, pad_first))
        return tensor

    def check_trigger(self) -> bool:
        """In a training loop, it is true only on a step's last micro-batch."""
        if not (self.sync_gradients or self._now.step is None or self._now.rounds):
            return False
        is_set, self.flag_tensor = self.flag_tensor is not None, None
        return any(self._context.group.gather("accelerator.check_trigger()", is_set))

    def wait_for_everyone(self) -> None:
        """In a training loop, it waits only on a step's last micro-batch."""
        if not self._saving.is_saving and (self.sync_gradients or self._now.step is None or self._now.rounds):
            self._context.group.gather("accelerator.wait_for_everyone()")

    @contextmanager
    def join_uneven_inputs(self, joinables: Any, even_batches: bool | None = None) -> Iterator[None]:
        """Every process takes every step."""
        yield

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        """After `load_state`, the loader has skipped them already."""
        if isinstance(dataloader, PreparedLoader):
            return dataloader.skipping(int(num_batches))
        return super().skip_first_batches(dataloader, num_batches)

    def save_state(self, output_dir: Any = None, safe_serialization: bool = True, **options: Any) -> Path:
        """It waits for no other process, so all may call it, or the main one alone."""
        saving, configuration = self._saving, self.project_configuration
        is_numbered = configuration.automatic_checkpoint_naming
        target = saving.next_folder() if is_numbered else Path(output_dir)
        if is_numbered and saving.writes() and not saving.may_number(target):
            raise ValueError(
                f"Checkpoint directory {target} ({self.save_iteration}) already exists. Set "
                "accelerator.project_configuration.iteration to the number to go on with."
            )
        saving.save(Path(os.path.abspath(target)), safe_serialization, options)
        configuration.iteration += 1
        if is_numbered and saving.writes() and configuration.total_limit:
            for outdated in saving.numbered()[: -configuration.total_limit]:
                shutil.rmtree(outdated)
        return target

    def load_state(self, input_dir: Any = None, load_kwargs: Any = None, **options: Any) -> None:
        """It also restores the position of each loader. Every process calls it."""
        self._context.group.gather("load_state()")  # The main process may still be saving.
        configuration = self.project_configuration
        numbered = self._saving.numbered() if configuration.automatic_checkpoint_naming else []
        if input_dir is None and not numbered:
            raise ValueError("No input_dir provided, and automatic checkpoint naming has left no checkpoint.")
        folder = Path(os.path.abspath(os.path.expanduser(numbered[-1] if input_dir is None else input_dir)))
        if not folder.is_dir():
            raise ValueError(f"Tried to find {folder} but folder does not exist")
        self._saving.load(folder, load_kwargs or {}, options)
        if numbered:
            configuration.iteration = max(configuration.iteration, int(numbered[-1].name.split("_")[1]) + 1)

    def free_memory(self, *objects: Any) -> Any:
        self._now.close_step()
        self._start_loop()
        return super().free_memory(*objects)

    def end_training(self) -> None:
        """The processes stay joined until the script ends."""
        self._now.close_step()
        self._now.recorder.flush()
        for tracker in self.trackers:
            tracker.finish()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _OF_THE_PROCESS}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """What it had prepared comes back in its stock form, and is prepared again."""
        self.__dict__.update(state, _context=join(), _loop=None, _dataloaders=[])
        self._start_loop()
        for each in (*state["_dataloaders"], *self._optimizers, *self._schedulers):
            self.prepare(each)

    @property
    def _now(self) -> Loop:
        assert self._loop is not None
        return self._loop

    @property
    def _is_alone_outside(self) -> bool:
        """The stock gathers then return whatever they are given."""
        return self._context.group.size == 1 and self._now.step is None and not self._now.rounds

    def _start_loop(self) -> None:
        is_alone = self._context.run.world_size == 1 and redirect.replayed is None
        self._layout = Layout(
            self._context,
            self._given,
            lambda: self.gradient_accumulation_steps,
            lambda: folders.likely_micro_batches(self.project_dir, only_named=is_alone),
        )
        self._loop = Loop(self, self._context, self._layout)
        self._saving = Saving(self._loop, super().save_state)

    def _parts(self, data: Any, *, cuts_rows: bool = False, joins_rows: bool = True) -> list[Any]:
        """What a gather gets from each batch, or outside the loops from each process."""
        loop, caller = self._now, sys._getframe(2)
        if loop.rounds:
            return loop.rounds[-1].parts(data, cuts_rows=cuts_rows)
        if (step := loop.step) is None:
            rows = gather_nested(self._context, "accelerator.gather()", (detached(data), loop.evaluated))
            return (joins_rows and in_order(rows)) or [each for each, _ in rows]
        return step.gathers.parts((caller.f_code, caller.f_lasti), step.number, data, is_last=step.is_last)

    def _concatenated(self, parts: list[Any], own: Any) -> Any:
        if (step := self._now.step) is not None and not self._now.rounds:
            parts = step.gathers.padded(parts, own)
        return self._marked(concatenated(parts), len(parts))

    def _marked(self, data: Any, count: int) -> Any:
        step = self._now.step
        return data if step is None or self._now.rounds else step.gathers.marked(data, count)


def _check_settings(given: dict[str, Any]) -> None:
    for argument, (name, variable) in _PLUGINS.items():
        if given.get(argument) is not None or parse_flag_from_env(variable):
            raise ValueError(
                f"samestep cannot keep its promise under {name} ({argument}, or {variable} from `accelerate "
                f"launch`), which sums gradients in an order that follows the processes. {_SPLITS}"
            )
    if str(given.get("mixed_precision") or os.environ.get("ACCELERATE_MIXED_PRECISION")) == "fp8":
        raise ValueError(
            "fp8's scales follow the micro-batches that a process has seen. Use mixed_precision='bf16'."
        )
    if not getattr(given.get("gradient_accumulation_plugin"), "sync_with_dataloader", True):
        raise ValueError(
            "A step ends with its epoch, so sync_with_dataloader=False cannot hold. Leave it out."
        )
    for handler in given.get("kwargs_handlers") or ():
        if getattr(getattr(handler, "comm_hook", None), "value", "no") != "no":
            raise ValueError("A comm_hook changes the sum by the number of processes. Leave it out.")


def _options_for_init(given: dict[str, Any]) -> dict[str, Any]:
    on_cpu = given.get("cpu") or parse_flag_from_env("ACCELERATE_USE_CPU")
    options: dict[str, Any] = {"device": "cpu" if on_cpu else "auto"}
    if PartialState._shared_state and not on_cpu:
        options["device"] = PartialState().device.type
    for handler in given.get("kwargs_handlers") or ():
        if isinstance(handler, InitProcessGroupKwargs) and handler.timeout is not None:
            options["timeout"] = handler.timeout.total_seconds()
    return options
