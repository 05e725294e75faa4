"""What the watch on passes tells users: the cause, its place, and the way out."""

from collections.abc import Sequence

_FOLLOWS = "so the weights follow the number of processes, and change across a resume"


def _names(names: Sequence[str]) -> str:
    more = f" (and {len(names) - 3} more)" if len(names) > 3 else ""
    return ", ".join(names[:3]) + more


def carried(names: Sequence[str]) -> str:
    return (
        f"{_names(names)} carries state from one micro-batch to the next, {_FOLLOWS}. Register it as a "
        "buffer of a module inside the model, or compute it from batch.step between steps."
    )


def unsaved(names: Sequence[str]) -> str:
    return (
        f"The loss of a BatchLoss keeps state in {_names(names)}, which a resume would lose. Register it as "
        "a buffer of a module inside the model."
    )


def generators(names: Sequence[str]) -> str:
    return (
        f"A pass draws from a generator of its own, {_names(names)}, {_FOLLOWS}. Draw from the global "
        "generators of torch, NumPy or random, which samestep keys by step and micro-batch."
    )


def entropy(_: Sequence[str]) -> str:
    return (
        "A pass seeds torch's generator from the system, as torch.seed() does, and then draws from it, so no "
        "two runs are alike. Remove that call, or turn off what draws after it, such as Reformer's dropout."
    )


def parameters(names: Sequence[str]) -> str:
    return (
        f"A pass changes the parameter {_names(names)}, so later micro-batches of the same process see other "
        "weights than those of other processes do. Make that change between steps, on every process."
    )


def lost_edits(names: Sequence[str]) -> str:
    return (
        f"A pass changes the parameter {_names(names)} of a sharded block. The change is lost when the block "
        "returns, and its backward sees the old values. Make that change between steps, on every process."
    )


def differing(names: Sequence[str]) -> str:
    return (
        f"Passes use {_names(names)}, which holds other values on other processes. If passes set it, make "
        "it a buffer of a module inside the model. If it is a module, build it alike on every process, "
        "and if it trains, put it in the model and give Step its optimizer."
    )


def not_restored(names: Sequence[str]) -> str:
    return (
        f"Passes use {_names(names)}, which is not as it was when the checkpoint was saved. List a module in "
        "Checkpoints, or register a value as a buffer of the model."
    )


def lost_writes(names: Sequence[str]) -> str:
    return (
        f"Every micro-batch writes to the buffer {_names(names)}, but only micro-batch 0's writes are kept, "
        "as DDP keeps rank 0's. A queue, a centre or a codebook so misses most of the batch. Update it in "
        "the loss of a samestep.BatchLoss, which sees the whole batch, or between steps."
    )


def collectives(places: Sequence[str]) -> str:
    return (
        f"A pass calls a torch.distributed collective {_names(places)}. It spans the micro-batches that "
        "happen to run at once, so the weights follow the number of processes, and the job stalls where "
        "they hold unequal numbers. Use samestep.BatchLoss for a loss over the whole batch, return values "
        "to log as metrics, or turn off the library's own syncing, such as sync_codebook."
    )


def token_means(_: Sequence[str]) -> str:
    return (
        "The loss is a mean over tokens or weighted labels, such as a Hugging Face output's .loss, and the "
        "micro-batches hold unequal numbers of them. Step weights a plain mean by samples, so this is not "
        "the whole batch's gradient. Return samestep.Loss(loss * count, count), with the micro-batch's "
        "count of tokens."
    )


def second_pass(_: Sequence[str]) -> str:
    return (
        "The encode of a BatchLoss gave other outputs when it ran again on the same micro-batch, so the "
        "gradient is not the loss's, and follows the number of processes. Do not change weights in the loss, "
        "and draw from the global generators."
    )


def stray_backward(names: Sequence[str]) -> str:
    return (
        f"loss_fn left a gradient on {_names(names)} from a backward of its own, which is summed without the "
        "micro-batch's weight or the loss scale. Add that term to the returned loss, or use "
        "torch.autograd.grad."
    )


def packed_rows(_: Sequence[str]) -> str:
    return (
        "The rows are packed, but the model makes a cache, so each document sees those before it. Pass "
        "use_cache=False, or set model.config.use_cache = False."
    )


def differing_weights(names: Sequence[str]) -> str:
    return (
        f"The processes start a step with other values for {_names(names)}. Change weights alike on every "
        "process. If an optimizer of your own trains it, that sees one process's gradients: put the "
        "parameter in the model, and give Step that optimizer too."
    )


def built_late(names: Sequence[str]) -> str:
    return (
        f"A pass builds the module {_names(names)}, which shifts the random draws of each process's first "
        f"micro-batch, {_FOLLOWS}. Run one forward pass before you build the optimizer and Step."
    )
