"""What the person who started the run sees."""

import math
import sys
import textwrap
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from rich.console import Console, Group
from rich.live import Live
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.text import Text

from samestep.arguments import whole
from samestep.loading.loader import evaluation_steps
from samestep.text import printable
from samestep.trainer.builtin.evaluation import step_of_evaluation
from samestep.trainer.hook import Hook, Priority
from samestep.trainer.loop import TrainerLoop

_SECONDS_BETWEEN_FRAMES = 0.1
_FORMATS = {
    "samples_per_second": "{:,.1f} samples/s",
    "tokens_per_second": "{:,.0f} tokens/s",
    "data_wait": "data wait {:.0%}",
    "loss_scale": "loss_scale {:g}",
    "skipped": "{:.0f} skipped",
    "step_seconds": "",
}


class TextLoggerHook(Hook):
    """A progress bar in a terminal, and plain lines anywhere else. Rank 0 writes them to standard error.

    Args:
        interval: Steps between plain lines.
    """

    priority = Priority.VERY_LOW

    def __init__(self, interval: int = 10) -> None:
        self.interval = whole("interval", interval, 1)
        self._bars: _Bars | None = None

    def before_run(self, trainer: TrainerLoop) -> None:
        self._total = _total_steps(trainer)
        if trainer.iter:
            self._say(trainer, f"starting at step {trainer.iter}")
        if bars := self._open(trainer):
            self._training = bars.add(f"epoch {trainer.epoch}", trainer.iter, self._total)

    def after_train_iter(self, trainer: TrainerLoop) -> None:
        if self._bars:
            self._bars.figures = trainer.scalars
            self._bars.move(self._training, trainer.iter + 1, f"epoch {trainer.epoch}")
        elif self.every_n_iters(trainer, self.interval) or self.is_last_iter(trainer):
            share = f" ({100 * (trainer.iter + 1) // self._total}%)" if self._total else ""
            self._say(
                trainer, f"step {trainer.iter}{share}", f"epoch {trainer.epoch}", *_show(trainer.scalars)
            )

    def before_val(self, trainer: TrainerLoop) -> None:
        if bars := self._bars or self._open(trainer, transient=True):
            steps = None if trainer.val_loader is None else evaluation_steps(trainer.val_loader)
            self._evaluation = bars.add("evaluating", 0, steps)
            trainer._cleanup.callback(bars.progress.remove_task, self._evaluation)

    def after_val_iter(self, trainer: TrainerLoop) -> None:
        if self._bars:
            self._bars.move(self._evaluation, trainer.inner_iter + 1, "evaluating")

    def after_val(self, trainer: TrainerLoop) -> None:
        if trainer._in_loop:
            self._say(trainer, f"evaluation at step {step_of_evaluation(trainer)}", *_show(trainer.metrics))

    def after_run(self, trainer: TrainerLoop) -> None:
        if trainer.stop_reason:
            self._say(trainer, f"stopped after {trainer.iter} steps: {trainer.stop_reason}")

    def _open(self, trainer: TrainerLoop, *, transient: bool = False) -> "_Bars | None":
        console = Console(stderr=True, force_jupyter=False)
        if trainer.run.is_main and sys.stderr.isatty() and console.is_interactive:
            self._bars = _Bars(console)
            trainer._cleanup.callback(setattr, self, "_bars", None)
            trainer._cleanup.enter_context(self._bars.shown(transient))
        return self._bars

    def _say(self, trainer: TrainerLoop, *parts: str) -> None:
        line = printable("  ".join(parts))
        if self._bars:
            self._bars.console.print(Text(line))
        elif trainer.run.is_main:
            print(line, file=sys.stderr, flush=True)


class _Bars:
    """Drawn by the training thread. A thread of rich's own could hold a lock while loader workers fork."""

    def __init__(self, console: Console) -> None:
        self.console = console
        self.figures: Mapping[str, float] = {}
        self.progress = Progress(
            TextColumn("{task.description}"),
            BarColumn(bar_width=None),
            TextColumn("{task.completed}{task.fields[of]}"),
            TimeElapsedColumn(),
            TimeRemainingColumn(),
            console=console,
            expand=True,
        )
        self._drawn = -math.inf

    @contextmanager
    def shown(self, transient: bool) -> Iterator[None]:
        # Output that the user sends to a file must stay there.
        redirect = sys.stdout.isatty()
        with Live(
            console=self.console,
            auto_refresh=False,
            transient=transient,
            redirect_stdout=redirect,
            get_renderable=self._render,
        ) as self._live:
            self.console.show_cursor()  # A killed process could not bring it back.
            yield

    def add(self, label: str, done: int, total: int | None) -> TaskID:
        task = self.progress.add_task(
            label, completed=done, total=total, of="" if total is None else f"/{total}"
        )
        self.move(task, done, label)
        return task

    def move(self, task: TaskID, done: int, label: str) -> None:
        self.progress.update(task, completed=done, description=label)
        if (now := time.monotonic()) - self._drawn >= _SECONDS_BETWEEN_FRAMES:
            self._drawn = now
            self._live.refresh()

    def _render(self) -> Group:
        # Lines break between figures, not inside one.
        figures = [printable(part).replace(" ", "\N{NO-BREAK SPACE}") for part in _show(self.figures)]
        return Group(self.progress, Text(textwrap.fill("  ".join(figures), self.console.width)))


def _show(values: Mapping[str, float]) -> list[str]:
    parts = (
        _FORMATS[name].format(value) if name in _FORMATS else f"{name} {float(value):.4g}"
        for name, value in values.items()
    )
    return list(filter(None, parts))


def _total_steps(trainer: TrainerLoop) -> int | None:
    ends = [] if trainer.max_steps is None else [trainer.max_steps]
    if trainer.max_epochs is not None:
        with suppress(TypeError):  # A stream may have no length.
            ends.append(trainer.max_epochs * len(trainer.loader))
    return min(ends, default=None)
