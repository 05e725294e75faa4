"""`SamestepStrategy`: Lightning's extension points, each handed on to the part that does the work."""

import inspect
import os
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from samestep.checkpoint import redirect
from samestep.checkpoint.format.progress import KEY
from samestep.frameworks.gather import gather_nested
from samestep.frameworks.joining import scripts_seed
from samestep.frameworks.micro_batches import stated
from samestep.launchers.placement import Placement
from samestep.lightning import files, metrics, refusals
from samestep.lightning.audits import Audit
from samestep.lightning.evaluation import Evaluation, EvaluationLoader
from samestep.lightning.fit import Fit
from samestep.lightning.library import part, pl
from samestep.lightning.manual import Manual
from samestep.lightning.processes import join_job, launched
from samestep.lightning.restarts import InMemory, Restarter
from samestep.lightning.sizing import is_lightning_checking_none, is_script_sizing
from samestep.runtime.comm.broadcast import broadcast_model
from samestep.runtime.link import current_link
from samestep.runtime.run import Context
from samestep.runtime.start import init
from samestep.runtime.stop.signals import is_interactive
from samestep.step.meet.world import World

if TYPE_CHECKING:
    from lightning.pytorch.strategies import ParallelStrategy
else:
    ParallelStrategy = part("strategies").ParallelStrategy

_OF_INIT = frozenset(inspect.signature(init).parameters) - {"device"}
_REDUCTIONS: dict[str, Any] = {"sum": torch.sum, "max": torch.amax, "min": torch.amin, "product": torch.prod}


class SamestepStrategy(ParallelStrategy):
    """A Lightning strategy with the same weights on any number of processes and across a resume.

    A DataLoader's batch is one micro-batch, and one batch of the training loop is a whole step.

    Args:
        micro_batches: The DataLoader's batches in an update, over all processes. On one process the default
            is `accumulate_grad_batches`, and a resume keeps the checkpoint's.
        start_method: How `Trainer(devices=N)` starts its processes: "popen", "spawn", "fork" or "forkserver".
            The default is "popen", or "fork" in a notebook.
        **options: Arguments of `samestep.init`, such as `allow`, and of Lightning's `ParallelStrategy`.
    """

    strategy_name = "samestep"

    def __init__(
        self, micro_batches: int | None = None, *, start_method: str | None = None, **options: Any
    ) -> None:
        self._fit: Fit | None = None
        self._init_options = {name: options.pop(name) for name in _OF_INIT.intersection(options)}
        super().__init__(**options)
        self.micro_batches = None if micro_batches is None else stated(micro_batches)
        self._start_method = start_method or ("fork" if is_interactive() else "popen")
        self.num_nodes, self._accumulation = 1, 1
        self._outside: Placement | None = None
        self._context: Context | None = None
        self._evaluation: Evaluation | None = None
        self._undo = ExitStack()

    # Where the process stands. In a training pass, each micro-batch is a rank, and in others there is one.

    @property
    def num_processes(self) -> int:
        return len(self.parallel_devices or ())

    @property
    def global_rank(self) -> int:
        if self._is_in_pass:
            return dist.get_rank()
        return super().global_rank if self._outside is None else self._outside.rank

    @property
    def world_size(self) -> int:
        if self._is_in_pass:
            return dist.get_world_size()
        if is_lightning_checking_none():
            return 1
        real = super().world_size if self._outside is None else self._outside.world_size
        return self._size_for_script() or real

    @property
    def parallel_devices(self) -> list[torch.device] | None:
        devices = self._parallel_devices
        return devices[:1] * size if devices and (size := self._size_for_script()) else devices

    @parallel_devices.setter
    def parallel_devices(self, devices: list[torch.device] | None) -> None:
        self._parallel_devices = devices

    @property
    def num_nodes(self) -> int:
        return 1 if self._size_for_script() else self._num_nodes

    @num_nodes.setter
    def num_nodes(self, count: int) -> None:
        self._num_nodes = count

    @property
    def local_rank(self) -> int:
        return super().local_rank if self._outside is None else self._outside.local_rank

    @property
    def root_device(self) -> torch.device:
        if self._context is not None:
            return self._context.device
        assert self.parallel_devices is not None
        return self.parallel_devices[self.local_rank % len(self.parallel_devices)]

    def set_world_ranks(self) -> None:
        self._outside = launched()
        if self._outside is None and (cluster := self.cluster_environment) is not None:
            cluster.set_global_rank(self.node_rank * self.num_processes + self.local_rank)
            cluster.set_world_size(self.num_nodes * self.num_processes)
        part("utilities.rank_zero").rank_zero_only.rank = self.global_rank

    def _configure_launcher(self) -> None:
        launchers = part("strategies.launchers")
        if redirect.adjust is not None:
            self._launcher = Audit()  # type: ignore[assignment]
        elif current_link() is not None:
            self._launcher = Restarter(partial(join_job, self, self._init_options))  # type: ignore[assignment]
        elif self._outside is not None or self.num_nodes * self.num_processes == 1:
            self._launcher = None
        elif self._start_method == "popen":
            self._launcher = launchers._SubprocessScriptLauncher(
                self.cluster_environment, self.num_processes, self.num_nodes
            )
        else:
            self._launcher = launchers._MultiProcessingLauncher(self, self._start_method)

    # The course of a run.

    def setup_environment(self) -> None:
        trainer = self._trainer
        refusals.check(trainer)
        self.set_world_ranks()
        self._context, self._evaluation = join_job(self, self._init_options), None
        if self._outside is not None:  # Some launchers leave the local rank for `init` to count.
            self._outside = replace(self._outside, local_rank=self._context.run.local_rank)
        super().setup_environment()
        self._undo.enter_context(metrics.building_without_syncing())
        if trainer.state.fn == "fit":
            self._absorb_accumulation(trainer)
            self._fit = Fit(self._context, trainer, self.micro_batches, self._accumulation)

    def setup(self, trainer: Any) -> None:
        assert self.model is not None
        if trainer.state.fn == "fit" and self._layer_sync is not None:
            self.model = self._layer_sync.apply(self.model)
        super().setup(trainer)
        if trainer.state.fn == "fit":
            refusals.check_optimizers(self.optimizers)
            self._running_fit.begin()

    def model_to_device(self) -> None:
        assert self.model is not None
        self.model.to(self.root_device)
        broadcast_model(self._joined.group, "Trainer()", self.model)

    def process_dataloader(self, dataloader: Any) -> Any:
        trainer = self._trainer
        if trainer.state.fn == "fit" and trainer.training:
            return self._running_fit.loader(dataloader)
        return EvaluationLoader(dataloader, trainer, self._seed())

    def on_train_start(self) -> None:
        self._running_fit.start()

    def on_train_end(self) -> None:
        self._running_fit.end()

    def on_validation_start(self) -> None:
        if self._trainer.state.fn == "fit":
            self._running_fit.before_validation()
        self.on_test_start()

    def on_test_start(self) -> None:
        self._evaluation = Evaluation(self._joined, self._trainer, self._seed())

    on_predict_start = on_test_start

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        module, transfer = self.lightning_module, super().batch_to_device
        if module is None or module._current_fx_name != "batch_to_device":  # The script's own call.
            return transfer(batch, device, dataloader_idx)
        if self._trainer.training:
            return self._running_fit.take_batch(batch, transfer)
        assert self._evaluation is not None
        if self._trainer.state.fn == "fit" and self._trainer.validating:
            self._running_fit.look_for_signals()
        return self._evaluation.batch_to_device(batch, dataloader_idx)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._running_fit.training_step(args[0], args[1:])

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        assert self._evaluation is not None
        return self._evaluation.step(*args)

    test_step = predict_step = validation_step

    def backward(self, closure_loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> Tensor:
        if (manual := self._manual) is not None:
            return manual.backward(closure_loss, *args, **kwargs)
        refusals.check_backward(self._trainer)
        return super().backward(closure_loss, optimizer, *args, **kwargs)

    def optimizer_step(
        self, optimizer: Any, closure: Callable[[], Any], model: Any = None, **kwargs: Any
    ) -> Any:
        step, nothing = super().optimizer_step, part("core.optimizer").do_nothing_closure
        if (manual := self._manual) is not None:
            own = None if closure is nothing else closure
            return manual.step(
                optimizer, lambda given: step(optimizer, given or nothing, model, **kwargs), own
            )
        fit, place = self._running_fit, self._trainer.fit_loop.total_batch_idx
        with nullcontext() if fit.data is None else fit.driver.summing.updating(optimizer, place):
            return step(optimizer, closure, model, **kwargs)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        fit = self._fit
        if self._is_in_pass and self._trainer.training:
            raise RuntimeError("A checkpoint cannot be saved in the middle of training_step. Save in a hook.")
        is_resumable = (
            fit is not None and fit.module is self.lightning_module and "optimizer_states" in checkpoint
        )
        if fit is not None and is_resumable and (entry := fit.entry()) is not None:
            checkpoint[KEY] = entry
        if isinstance(filepath, InMemory):
            if self.is_global_zero:
                filepath.write(checkpoint)
        elif self.is_global_zero:
            files.save(self.checkpoint_io, checkpoint, filepath, storage_options)
            if fit is not None and KEY in checkpoint:
                fit.note_save(filepath, checkpoint[KEY])

    def remove_checkpoint(self, filepath: Any) -> None:
        if self.is_global_zero:
            files.remove(self.checkpoint_io, filepath)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        checkpoint = super().load_checkpoint(checkpoint_path, weights_only)
        if (
            self._context is not None
            and self._trainer.state.fn == "fit"
            and self._trainer.state.status == "running"
        ):
            self._running_fit.read(checkpoint, checkpoint_path)
        return checkpoint

    def teardown(self) -> None:
        self._undo.close()
        if self._fit is not None:
            self._fit.close()
        self._evaluation, module = None, self.lightning_module
        if module is not None and self._layer_sync is not None and self._trainer.state.fn == "fit":
            self.model = self._layer_sync.revert(module)
        size = os.environ.get("WORLD_SIZE")
        super().teardown()
        if self._outside is not None and size is not None:  # Lightning has taken it for its own.
            os.environ["WORLD_SIZE"] = size

    # Outside the passes, all processes hold the same. Values that are alike are one value, and are not added.

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        rows, name = (
            self.all_gather(tensor, group),
            str(getattr(reduce_op, "name", reduce_op or "sum")).lower(),
        )
        if len(rows) == 1:
            return tensor
        return _REDUCTIONS[name](rows, 0) if name in _REDUCTIONS else rows.sum(0) / len(rows)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if self._is_in_pass:
            return super().all_gather(tensor, group, sync_grads)
        rows = [tensor] if self._context is None else gather_nested(self._context, "all_gather()", tensor)
        bits = [row.detach().reshape(-1).contiguous().view(torch.uint8) for row in rows]
        return tensor[None] if all(torch.equal(bits[0], each) for each in bits) else torch.stack(rows)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if self._context is None or self._is_in_pass:
            return super().reduce_boolean_decision(decision, all)
        decisions = self._context.group.gather("a callback's decision", bool(decision))
        return min(decisions) if all else max(decisions)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        if self._is_in_pass:
            dist.broadcast_object_list(holder := [obj], src)
            return holder[0]
        return obj if self._context is None else self._context.run.broadcast(obj, src)

    def barrier(self, name: str | None = None) -> None:
        if self._context is not None and not self._is_in_pass:
            self._context.group.gather("strategy.barrier()")

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            "_context": None,
            "_fit": None,
            "_evaluation": None,
            "_undo": ExitStack(),
        }

    @property
    def _trainer(self) -> Any:
        assert self.lightning_module is not None
        return self.lightning_module.trainer

    @property
    def _joined(self) -> Context:
        assert self._context is not None
        return self._context

    @property
    def _running_fit(self) -> Fit:
        assert self._fit is not None
        return self._fit

    @property
    def _manual(self) -> Manual | None:
        driver = getattr(self._fit, "driver", None)
        return driver if isinstance(driver, Manual) and driver.is_running else None

    @property
    def _is_in_pass(self) -> bool:
        return self._context is not None and World.shows_a_pass(self._context)

    def _size_for_script(self) -> int | None:
        fit = self._fit
        is_sizing = fit is not None and fit.is_open and is_script_sizing(has_started=hasattr(fit, "driver"))
        return fit.stock_processes() if fit is not None and is_sizing else None

    def _seed(self) -> int:
        return self._running_fit.seed if self._trainer.state.fn == "fit" else scripts_seed(self._joined)

    def _absorb_accumulation(self, trainer: Any) -> None:
        """A step has all the batches of an update, and the settings that counted those now count steps."""
        if (count := trainer.accumulate_grad_batches) == 1:
            return
        if any(isinstance(each, pl.callbacks.GradientAccumulationScheduler) for each in trainer.callbacks):
            raise ValueError("Use either accumulate_grad_batches or GradientAccumulationScheduler, not both.")
        self._accumulation, trainer.accumulate_grad_batches = count, 1
        for name in ("limit_train_batches", "val_check_interval"):
            if isinstance(batches := getattr(trainer, name), int):
                setattr(trainer, name, -(-batches // count))
