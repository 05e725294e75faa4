"""`SplitStream`: a stream of which each micro-batch number reads its own part."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

from samestep.loading.sources.members import is_from_datasets


class SplitStream:
    """A dataset for `Loader`, of which each process reads only its share.

    Micro-batch `n` of every step comes from part `n`. A part that ends leaves its micro-batch empty until all
    have ended, and with them the epoch. Each batch, and `loader.state_dict()`, is a joint call.

    Args:
        source: A Hugging Face `IterableDataset`, or a function that is called as `source(part, parts)` in
            each epoch, with `parts = micro_batches`, and returns an iterable of that part's samples. If that
            has `set_epoch`, it is called. If it has `state_dict` and `load_state_dict`, a resume uses them,
            and otherwise reads the part again.
    """

    def __init__(self, source: Any | Callable[[int, int], Iterable[Any]]) -> None:
        self.source = source
        self._description = "a function"
        if is_from_datasets(source, "IterableDataset"):
            from samestep.loading.sources.hf.pipeline import describe, unsplit_steps

            self._description = describe(source)
            for step in unsplit_steps(source):
                warnings.warn(
                    f"SplitStream cannot split {step} without changing its samples, so each part reads all "
                    "that goes into it, and reads it again on a resume. Choose the files in load_dataset, or "
                    "use filter on a column.",
                    stacklevel=2,
                )
        elif not callable(source):
            hint = (
                f"Choose a split, as in source[{next(iter(source))!r}]."
                if is_from_datasets(source, "IterableDatasetDict") and source
                else "Give any other dataset to Loader itself."
            )
            raise TypeError(
                "SplitStream takes a Hugging Face IterableDataset or a function of (part, parts), not a "
                f"{type(source).__name__}. {hint}"
            )


def describe_split(stream: SplitStream) -> str:
    return f"SplitStream of {stream._description}"


def open_part(stream: SplitStream, part: int, parts: int, epoch: int, seed: int) -> Any:
    source, share = stream.source, (part, parts)
    if not is_from_datasets(source, "IterableDataset"):
        source, share = source(part, parts), (0, 1)
    if is_from_datasets(source, "IterableDataset"):
        from samestep.loading.sources.hf.pipeline import resumable_share

        return resumable_share(source, *share, seed, (epoch, part))
    if not isinstance(source, Iterable):
        raise TypeError(f"SplitStream's function must return an iterable of samples, not {source!r:.60}.")
    if callable(getattr(source, "set_epoch", None)):
        source.set_epoch(epoch)  # type: ignore[attr-defined]
    return source
