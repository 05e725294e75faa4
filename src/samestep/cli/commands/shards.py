"""`samestep shards`."""

from pathlib import Path
from typing import Annotated

import typer

from samestep.cli.display import reporting, say

shards = typer.Typer(no_args_is_help=True, help="Pack, index and stage WebDataset tar files.")

_Urls = Annotated[
    list[str], typer.Argument(help="Paths, folders, globs, brace patterns, URLs or a counts file.")
]
_Cache = Annotated[Path | None, typer.Option(help="Default: $SAMESTEP_CACHE, or else ~/.cache/samestep.")]
_Budget = Annotated[str | None, typer.Option(help="The most bytes to stage, such as 200GB.")]
_MaxUnpacked = Annotated[str, typer.Option(help="The most that a compressed shard may unpack to.")]


@shards.command()
def pack(
    source: Annotated[
        Path, typer.Argument(exists=True, file_okay=False, help="a.jpg and a.txt form a sample.")
    ],
    target: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    max_samples: Annotated[int, typer.Option(min=1, help="In one shard.")] = 10_000,
    max_size: Annotated[str, typer.Option(help="Of one shard, before compression.")] = "1GB",
    shuffle: Annotated[bool, typer.Option(help="Mix the samples, so that shards are alike.")] = True,
    seed: Annotated[int, typer.Option(help="Of the shuffle.")] = 0,
    gzip: Annotated[bool, typer.Option("--gzip", help="Compress the shards.")] = False,
    classes: Annotated[bool, typer.Option("--classes", help="Add a cls field from each top folder.")] = False,
) -> None:
    """Pack a folder of files into shards, with their counts. The same files give the same bytes."""
    from samestep.shards import pack as packing
    from samestep.shards.sizes import byte_count

    with reporting(ValueError, TypeError, OSError):
        counts, left_out = packing.pack(
            source,
            target,
            max_samples=max_samples,
            max_bytes=byte_count("--max-size", max_size),
            seed=seed if shuffle else None,
            compress=gzip,
            classes=classes,
        )
    if left_out:
        say(f"Left out {len(left_out):,} hidden, linked or extensionless: {left_out[:5]}", error=True)
    say(f"Packed {sum(counts.values()):,} samples into {len(counts):,} shards in {target}.")


@shards.command()
def index(
    urls: _Urls,
    write_counts: Annotated[Path | None, typer.Option(help="Write each shard's count to this file.")] = None,
    accept: Annotated[
        bool, typer.Option("--accept", help="Take shards that may have lost samples as whole.")
    ] = False,
    cache: _Cache = None,
    budget: _Budget = None,
    max_unpacked: _MaxUnpacked = "16GiB",
) -> None:
    """Check and index shards. Remote and compressed ones are staged on the way."""
    from samestep.shards.catalog import Catalog
    from samestep.shards.dataset import open_cache
    from samestep.shards.listing import list_shards, names_for_counts
    from samestep.shards.pack import write_json

    with reporting(ValueError, TypeError, OSError):
        opened = open_cache(cache, budget, max_unpacked)
        catalog = Catalog(*list_shards(urls, None, opened.origin), opened, accept=accept)
        counts = [summary.samples for summary in catalog.index()]
        if write_counts is not None:
            write_json(write_counts, dict(zip(names_for_counts(catalog.urls), counts, strict=True)))
        else:
            for shard, summary in enumerate(catalog.index()):
                catalog.check_count(shard, summary)
    say(f"Indexed {sum(counts):,} samples in {len(counts):,} shards.")


@shards.command()
def stage(
    urls: _Urls,
    host: Annotated[int, typer.Option(min=0, help="This host's number, from 0, in order of rank.")] = 0,
    hosts: Annotated[int, typer.Option(min=1, help="Hosts, each with as many processes.")] = 1,
    batch_size: Annotated[int | None, typer.Option(help="The Loader's. Needed with --hosts.")] = None,
    micro_batches: Annotated[int | None, typer.Option(help="The Loader's. Needed with --hosts.")] = None,
    seed: Annotated[int, typer.Option(help="The run's.")] = 0,
    epoch: Annotated[int, typer.Option(min=0, help="Whose shards to stage. 0 serves sticky=True.")] = 0,
    cache: _Cache = None,
    budget: _Budget = None,
    max_unpacked: _MaxUnpacked = "16GiB",
) -> None:
    """Copy shards to this host's cache before a run: all of them, or one host's part of an epoch."""
    from samestep.shards.ahead import shards_of_host, stage_now
    from samestep.shards.dataset import TarShards, catalog_of

    with reporting(ValueError, TypeError, OSError):
        if host >= hosts:
            raise ValueError(f"--host counts from 0, so it must be below --hosts, which is {hosts}.")
        if hosts > 1 and not (batch_size and micro_batches and hosts <= micro_batches):
            raise ValueError(
                "--hosts needs the Loader's --batch-size, and --micro-batches of at least --hosts."
            )
        dataset = TarShards(urls, cache=cache, budget=budget, max_unpacked=max_unpacked)
        catalog = catalog_of(dataset)
        wanted = list(range(len(catalog.urls)))
        if hosts > 1:
            order = {"batch_size": batch_size, "micro_batches": micro_batches, "seed": seed}
            wanted = shards_of_host(dataset, host, hosts, epoch, **order)
        stage_now(dataset, wanted)
    say(f"{len(wanted):,} of {len(catalog.urls):,} shards are ready in {catalog.cache.folder}.")


def register(app: typer.Typer) -> None:
    app.add_typer(shards, name="shards")
