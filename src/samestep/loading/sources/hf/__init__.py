"""Splits a Hugging Face stream, and makes it resume exactly. Imported only when given one.

The library's `shard` raises where there are fewer files than parts, and never cuts a file. Its `state_dict`
loses a shuffle's buffer. So this rebuilds the tree of steps behind an `IterableDataset`, from private names.
It changes neither the library nor the user's stream.
"""

import datasets

if int(datasets.__version__.partition(".")[0]) < 5:
    raise ImportError(f"SplitStream needs datasets 5 or later, not {datasets.__version__}. Upgrade it.")
