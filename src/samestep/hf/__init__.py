"""transformers' trainers, with the same weights on any number of processes and across a resume."""

from importlib.util import find_spec

if find_spec("transformers") is None or find_spec("accelerate") is None:
    raise ModuleNotFoundError("samestep.hf needs transformers and accelerate: pip install 'samestep[hf]'")

from samestep.hf.trainer import Seq2SeqTrainer, Trainer, exact

__all__ = ["Seq2SeqTrainer", "Trainer", "exact"]
