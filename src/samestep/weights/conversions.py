"""What `from_pretrained` does to a file's tensors: it renames some, and merges others, such as experts."""

import copy
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

from torch import Tensor


class Conversions:
    """transformers' own rules, for a model whose tensors have these `names` in it. None has no rules.

    Attributes:
        keys: The files' key by the name that it stands for, unless it is to be merged.
    """

    def __init__(
        self, model: Any, names: Collection[str], keys: Iterable[str], read: Callable[[str], Tensor]
    ) -> None:
        self.keys = {key: key for key in keys}
        self._model: Any = model.get_base_model() if hasattr(type(model), "get_base_model") else model
        self._merges: dict[str, Any] = {}
        is_theirs = "transformers" in sys.modules and isinstance(
            self._model, sys.modules["transformers"].PreTrainedModel
        )
        # Before version 5, files had the model's own names.
        if is_theirs and find_spec("transformers.conversion_mapping"):
            self._plan(dict.fromkeys(names, True), read)

    def merged(self) -> Iterator[tuple[str, Tensor]]:
        """Whole, and so one at a time."""
        for first, merge in self._merges.items():
            for name, value in merge.convert(first, model=self._model, config=self._model.config).items():
                yield name, value[0] if isinstance(value, list) else value

    def _plan(self, known: dict[str, Any], read: Callable[[str], Tensor]) -> None:
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        rules = get_model_conversion_mapping(self._model)
        renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        merges = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        by_pattern = {pattern: merge for merge in merges for pattern in merge.source_patterns}
        renamed = {}
        for key in sorted(self.keys, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(
                key, renamings, merges, self._model.base_model_prefix, known
            )
            if name not in known:
                continue
            del self.keys[key]
            if pattern is None:
                renamed[name] = key
            else:
                if name not in self._merges:
                    self._merges[name] = copy.deepcopy(by_pattern[pattern])
                self._merges[name].add_tensor(name, key, pattern, partial(read, key))
        self.keys |= renamed
