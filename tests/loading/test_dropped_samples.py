"""A `collate_fn` or `post_process` that drops or adds samples, and those that only seem to."""

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

import samestep as ss
from samestep.loading.batch import local_batch_of
from support.processes import agreed_on


def present(samples):
    return [sample for sample in samples if sample is not None]


def without_none(samples):
    return default_collate(present(samples))


def none_if_empty(samples):
    return without_none(samples) if present(samples) else None


def empty_if_empty(samples):
    return torch.tensor(present(samples))


def not_negative(samples):
    return torch.tensor([sample for sample in samples if sample >= 0])


def ones_thrice(samples):
    return torch.tensor(samples + [sample for sample in samples if sample] * 2)


HOLED, NEGATIVE = [1.0, None, None, None, 0.0, 0.0, 0.0, 0.0], [1.0, -1.0, -1.0, -1.0, 0.0, 0.0, 0.0, 0.0]
UNEQUAL = [(2, 3), (4, 1), (2, 2)]
CASES = {
    "None": (HOLED, {"collate_fn": without_none}, 0.2),
    "raises on none but None": ([None] * 4 + HOLED, {"collate_fn": without_none}, 0.2),
    "returns None": (HOLED + [None] * 4, {"collate_fn": none_if_empty}, 0.2),
    "returns no rows": ([None] * 4 + HOLED, {"collate_fn": empty_if_empty}, 0.2),
    "filters": (NEGATIVE, {"collate_fn": not_negative}, 0.2),
    "post_process": ([-1.0] * 4 + NEGATIVE, {"post_process": lambda x, _: x[x >= 0]}, 0.2),
    "adds": ([1.0] + [0.0] * 7, {"collate_fn": ones_thrice}, 0.3),
}


def means(workers):
    """For each case: the loss, the gradient and the evaluated mean."""
    found = {}
    with ss.init(device="cpu", strict=True):
        for name, (samples, options, _) in CASES.items():
            sizes = {"batch_size": len(samples), "micro_batches": len(samples) // 4}
            loader = ss.Loader(samples, shuffle=False, num_workers=workers, **sizes, **options)
            model = torch.nn.Linear(1, 1, bias=False)
            torch.nn.init.ones_(model.weight)
            step = ss.Step(
                model, torch.optim.SGD(model.parameters(), lr=1), lambda m, x: (m.weight * x).mean()
            )
            evaluated = ss.evaluate(model, loader, lambda _, x: {"mean": x.mean()})["mean"]
            found[name] = step(next(iter(loader))).loss, 1 - model.weight.item(), evaluated
        found["reward"] = reward_step(UNEQUAL)[:2]
    return found


def test_the_mean_and_the_gradient_are_over_the_samples_that_are_left():
    alone = agreed_on(1, means, 0)
    assert agreed_on(2, means, 1) == alone
    del alone["reward"]
    assert alone == {name: pytest.approx((right,) * 3, abs=1e-6) for name, (*_, right) in CASES.items()}


def made(samples, **options):
    loader = ss.Loader(samples, batch_size=len(samples), micro_batches=1, shuffle=False, **options)
    (part,) = local_batch_of(next(iter(loader))).parts
    return part.count


def padded(sequences, **options):
    return pad_sequence(list(sequences), batch_first=True, **options)


def blocks(sequences, length, separator=()):
    tokens = torch.cat([part for s in sequences for part in (s, torch.tensor(separator, dtype=s.dtype))])
    return tokens[: len(tokens) // length * length].view(-1, length)


def graphs(nodes):
    owners = torch.cat([torch.full((len(x),), number) for number, x in enumerate(nodes)])
    return {"x": torch.cat(nodes), "edges": torch.zeros(2, 9), "batch": owners}


SEQUENCES = [torch.arange(n) + 10 * n for n in (3, 7, 2, 6, 5)]
IMAGES = [(torch.full((3, 2, 2), float(n)), n % 2) for n in range(5)]
NODES = [torch.ones(n, 4) * n for n in (3, 7, 2, 6, 5)]


@pytest.mark.parametrize(
    ("samples", "collate_fn"),
    [
        (SEQUENCES, padded),
        (SEQUENCES, pad_sequence),
        (SEQUENCES, lambda s: (pad_sequence(s)[:-1], pad_sequence(s)[1:])),
        (SEQUENCES, torch.cat),
        (SEQUENCES, lambda s: {"input_ids": torch.cat(s)[None], "max_length": 7}),
        (SEQUENCES, lambda s: blocks(s, 6)),
        (SEQUENCES, lambda s: blocks(s, 8, separator=[0])),
        (SEQUENCES, lambda s: padded([torch.cat(s[:2]), torch.cat(s[2:])])),
        (SEQUENCES, list),
        (SEQUENCES, lambda s: [x + 1 for x in s]),
        ([s.tolist() for s in SEQUENCES], lambda s: blocks(map(torch.tensor, s), 6)),
        (NODES, graphs),
        (NODES, lambda s: torch.cat(s) / 2),
        (IMAGES, lambda s: tuple(zip(*s, strict=True))),
        (IMAGES, lambda s: [(x + 1, y) for x, y in s]),
        (IMAGES, lambda s: (torch.cat([default_collate(s)[0]] * 2), default_collate(s)[1])),
        (IMAGES, lambda s: torch.stack([default_collate(s)[0]] * 2)),
        (list("abcde"), lambda s: torch.zeros(10, 3)),
        (list("abcde"), lambda s: torch.zeros(3, 5)),
        (list("abcde"), lambda s: torch.zeros(3, 7)),
        ([None, *IMAGES[1:]], lambda s: default_collate([x or IMAGES[0] for x in s])),
    ],
)
def test_a_collator_that_lays_samples_out_anew_keeps_their_weight(samples, collate_fn):
    assert made(samples, collate_fn=collate_fn) == 5


@pytest.mark.parametrize(
    ("samples", "collate_fn", "count"),
    [
        (SEQUENCES, lambda s: padded(x for x in s if len(x) < 6), 3),
        (SEQUENCES, lambda s: padded((x for x in s if len(x) > 2), padding_side="left"), 4),
        (SEQUENCES, lambda s: [x for x in s if len(x) < 6], 3),
        (SEQUENCES, lambda s: padded(s[:1]), 1),
        ([None, *SEQUENCES[1:]], lambda s: pad_sequence(present(s)), 4),
        (IMAGES, lambda s: default_collate([(x + 1, y) for x, y in s if y]), 2),
        (IMAGES[:2], lambda s: default_collate(s[1:]), 1),
        (IMAGES, lambda s: tuple(zip(*s[1:], strict=True)), 4),
        ([{"x": None, "y": 0}, {"x": torch.ones(3), "y": 1}], lambda s: default_collate(s[1:]), 1),
        (IMAGES, lambda s: default_collate(s + s), 10),
    ],
)
def test_a_collator_that_drops_or_adds_samples_changes_it(samples, collate_fn, count):
    assert made(samples, collate_fn=collate_fn) == count


@pytest.mark.parametrize(
    ("post_process", "count"),
    [
        (lambda x, _: x.T, 4),
        (lambda x, _: x.reshape(-1, 2), 4),
        (lambda x, _: x.flatten(), 4),
        (lambda x, _: x[1:], 3),
        (lambda x, _: x[1:, :2], 3),
    ],
)
def test_post_process_is_told_apart_in_the_same_way(post_process, count):
    assert made(torch.arange(24).view(4, 6), post_process=post_process) == count


def chosen_then_rejected(pairs):
    return padded([*(chosen for chosen, _ in pairs), *(rejected for _, rejected in pairs)])


def reward_loss(model, rows):
    chosen, rejected = (model.weight[0] * rows.sum(1)).chunk(2)
    return (rejected - chosen).mean()


def reward_step(lengths):
    """The update, a plain loop's, and the micro-batches' weights."""
    pairs = [(torch.full((a,), 1.0 + at), torch.ones(b)) for at, (a, b) in enumerate(lengths)]
    loader = ss.Loader(pairs, batch_size=3, micro_batches=2, shuffle=False, collate_fn=chosen_then_rejected)
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    (plain,) = torch.autograd.grad(reward_loss(model, chosen_then_rejected(pairs)), model.weight)
    batch = next(iter(loader))
    ss.Step(model, torch.optim.SGD(model.parameters(), lr=1), reward_loss)(batch)
    return -model.weight.item(), plain.item(), [part.count for part in local_batch_of(batch).parts]


@pytest.mark.parametrize("lengths", [UNEQUAL, [(1, 2), (3, 1), (1, 5)]])
def test_a_reward_collators_pairs_weigh_the_same(run, lengths):
    update, plain, weights = reward_step(lengths)
    assert (update, weights) == (pytest.approx(plain), [2, 1])
