"""`samestep curriculum`."""

import os
import pkgutil
import runpy
import sys
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import typer

from samestep.arguments import one_of
from samestep.cli.display import reporting, say
from samestep.text import printable

curriculum = typer.Typer(no_args_is_help=True, help="Score a dataset, and preview a curriculum.")


@curriculum.command()
def analyze(
    dataset: Annotated[str, typer.Argument(help="file.py:name or module:name of a dataset or its maker.")],
    metrics: Annotated[
        list[str], typer.Option("--metric", "-m", help="NAME=file.py:function, from a sample to an integer.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", file_okay=False, help="Gets a folder a metric.")],
    processes: Annotated[
        int | None, typer.Option("--processes", "-n", min=1, help="Default: the cores.")
    ] = None,
) -> None:
    """Score every sample and write DataAnalyzer's index files. Run it again to resume."""
    from samestep.loading import analysis

    with reporting(ValueError, OSError):
        named = {
            (spec.partition("=")[0] if "=" in spec else spec.rpartition(":")[2]): spec for spec in metrics
        }
        if len(named) < len(metrics):
            raise ValueError("Two metrics have the same name. Write NAME=file.py:function.")
        functions = {name: _find(spec.removeprefix(f"{name}=")) for name, spec in named.items()}
        source = _find(dataset)
    if isinstance(source, type) or (callable(source) and not hasattr(source, "__getitem__")):
        source = source()
    with reporting(analysis.AnalysisError):
        rankings = analysis.analyze(source, functions, output, processes)
    for name, (order, values, _) in rankings.items():
        assert values is not None
        say(f"{name}: {len(order):,} samples, from {values[0]} to {values[-1]}, in {output / name}")


@curriculum.command()
def show(
    config: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A DeepSpeed config.")],
    steps: Annotated[
        int | None, typer.Option(min=1, help="Default: until every schedule has settled.")
    ] = None,
    rows: Annotated[int, typer.Option(min=2, max=10_000, help="Steps to plot.")] = 16,
    custom: Annotated[list[str] | None, typer.Option(help="METRIC=file.py:function of the step.")] = None,
) -> None:
    """Plot each metric's difficulty, and the share of the samples that is eligible, over the steps."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from samestep.order.curriculum import Curriculum, filters_of, metrics_of, settles_at
    from samestep.order.pool import Cells

    with reporting(ValueError, TypeError, OSError):
        functions = {name: _find(spec) for name, _, spec in (text.partition("=") for text in custom or ())}
        loaded = Curriculum.from_config(config, custom=functions)
        cells = Cells(filters_of(loaded)) if filters_of(loaded) else None
        last = steps or settles_at(loaded)
        table = Table(box=None)
        for title in ["step", *(metric.name for metric in metrics_of(loaded)), "eligible"]:
            table.add_column(Text(printable(title)), justify="right")
            table.add_column(no_wrap=True)
        width = max(4, 36 // (len(metrics_of(loaded)) + 1))
        for step in sorted({1 + row * (last - 1) // (rows - 1) for row in range(rows)}):
            line = [f"{step:,}", ""]
            for metric, level in zip(metrics_of(loaded), loaded.difficulties(step).values(), strict=True):
                line += [f"{level:,}", _bar(level / max(1, metric.schedule.maximum), width)]
            share = 1.0 if cells is None else int(cells.require_eligible(step).sum()) / cells.length
            table.add_row(*line, f"{share:.1%}", _bar(share, width))
    Console().print(table)


def _bar(share: float, width: int) -> str:
    return "#" * round(min(1.0, share) * width)


def _find(spec: str) -> Any:
    """The object that `file.py:name` or `module:name` names."""
    home, colon, name = spec.rpartition(":")
    if not colon:
        raise ValueError(f"Write {spec!r} as file.py:name or module:name.")
    if home.endswith(".py"):
        names = _run(os.path.abspath(home))
        return names[one_of(f"name in {home}", name, [key for key in names if not key.startswith("__")])]
    sys.path.insert(0, os.getcwd())
    try:
        return pkgutil.resolve_name(spec)
    except (ModuleNotFoundError, AttributeError) as error:
        raise ValueError(f"Cannot find {spec}: {error}.") from None


@cache
def _run(path: str) -> dict[str, Any]:
    os.stat(path)
    sys.path.insert(0, os.path.dirname(path))
    try:
        return runpy.run_path(path)
    except Exception as error:
        raise ImportError(f"Could not import {path!r}.") from error  # With the traceback of the user's code.


def register(app: typer.Typer) -> None:
    app.add_typer(curriculum, name="curriculum")
