"""However a loss treats the count, the processes and the accumulation, the gradient is the batch's."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers

from samestep import hf
from samestep.hf import world

SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}


@pytest.fixture(autouse=True)
def leaving():
    yield
    world.leave()


def summed(model, inputs):
    logits = model(input_ids=inputs["input_ids"]).logits[:, :-1]
    return F.cross_entropy(logits.flatten(0, 1), inputs["labels"][:, 1:].flatten(), reduction="sum")


def own_mean(model, inputs):
    return summed(model, inputs) / (inputs["labels"][:, 1:] != -100).sum()


def as_the_stock_code(self, model, inputs, items):
    loss = summed(model, inputs) / items
    if self.args.average_tokens_across_devices:
        loss *= self.accelerator.num_processes
    return loss


def in_place(self, model, inputs, items):
    loss = summed(model, inputs) / items
    loss *= self.accelerator.num_processes // self.get_tp_size()
    return loss


# Each is the mean over the batch's tokens, also where the micro-batches have unequal numbers.
BY_THE_COUNT = {
    "the model's": lambda self, model, inputs, items: model(**inputs, num_items_in_batch=items).loss,
    "a sum": lambda self, model, inputs, items: summed(model, inputs) / items,
    "a sum over a number": lambda self, model, inputs, items: summed(model, inputs) / items.item(),
    "as the stock code": as_the_stock_code,
    "times the processes": lambda self, model, inputs, items: (
        self.args.world_size * (summed(model, inputs) / items)
    ),
    "in place": in_place,
    "the processes first": lambda self, m, inputs, items: (
        summed(m, inputs) * self.accelerator.num_processes / items
    ),
    "numbers": lambda _, m, inputs, items: (
        summed(m, inputs) / items.numpy().item() * torch.distributed.get_world_size()
    ),
    "a whole number": lambda _, model, inputs, items: summed(model, inputs) / int(items.clamp_(min=1)),
    "a process's share": lambda self, m, inputs, items: (
        summed(m, inputs) / (items / self.accelerator.num_processes)
    ),
}
MEANS = {
    "a plain mean": lambda self, model, inputs, _: own_mean(model, inputs),
    "the model's mean": lambda self, model, inputs, _: model(**inputs).loss,
    "over the accumulation": lambda self, m, inputs, _: (
        own_mean(m, inputs) / self.args.gradient_accumulation_steps
    ),
    "half of each": lambda self, m, inputs, items: (own_mean(m, inputs) + summed(m, inputs) / items) / 2,
}


def rows(micro_batches, uneven):
    ids = torch.randint(32, (2 * micro_batches, 8), generator=torch.Generator().manual_seed(0))
    labels = ids.masked_fill(uneven & (torch.arange(8) < torch.arange(len(ids))[:, None]), -100)
    labels[: 2 * uneven] = -100  # The first micro-batch then shows nothing of how a loss treats the count.
    return {"input_ids": ids, "labels": labels}


def move(model, batch, folder, kind=hf.Trainer):
    """Of one step of SGD at a rate of 1, with the loss."""
    model, samples = copy.deepcopy(model), torch.utils.data.StackDataset(**batch)
    plain = {"optim": "sgd", "learning_rate": 1, "max_grad_norm": 0, "train_sampling_strategy": "sequential"}
    args = transformers.TrainingArguments(
        folder, max_steps=1, per_device_train_batch_size=2, save_strategy="no", use_cpu=True, **plain
    )
    start = [parameter.detach().clone() for parameter in model.parameters()]
    loss = kind(model, args, train_dataset=samples, micro_batches=len(samples) // 2).train().training_loss
    return loss, [then - now for then, now in zip(start, model.parameters(), strict=True)]


def assert_is_of(expected, model, found):
    assert found[0] == pytest.approx(expected.item(), abs=1e-5)
    torch.testing.assert_close(
        found[1], torch.autograd.grad(expected, list(model.parameters())), atol=1e-6, rtol=0
    )


@pytest.mark.parametrize("name", BY_THE_COUNT | MEANS)
def test_a_subclasss_loss_gives_the_whole_batchs_gradient(name, tmp_path):
    class Own(hf.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return (BY_THE_COUNT | MEANS)[name](self, model, inputs, num_items_in_batch)

    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **HEADS))
    batch = rows(3, uneven=name in BY_THE_COUNT)
    assert_is_of(own_mean(model, batch), model, move(model, batch, tmp_path, Own))


def test_an_auxiliary_loss_counts_once(tmp_path):
    torch.manual_seed(0)
    experts = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**SIZES, **HEADS, **experts))
    batch = rows(2, uneven=True)
    balance = sum(model(input_ids=ids).aux_loss for ids in batch["input_ids"].split(2)) / 2
    assert_is_of(own_mean(model, batch) + 0.5 * balance, model, move(model, batch, tmp_path))


def test_the_accelerator_has_the_ranks_of_torch_distributed(tmp_path):
    seen = set()

    class Gathering(hf.Trainer):
        def compute_loss(self, model, inputs, **options):
            accelerator = self.accelerator
            everyone = accelerator.gather(inputs["input_ids"])
            own = everyone.split(2)[accelerator.process_index]
            assert torch.equal(everyone, batch["input_ids"]) and torch.equal(own, inputs["input_ids"])
            seen.add((accelerator.process_index, torch.distributed.get_rank(), accelerator.num_processes))
            return super().compute_loss(model, inputs, **options)

    torch.manual_seed(0)
    model, batch = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **HEADS)), rows(3, True)
    assert_is_of(own_mean(model, batch), model, move(model, batch, tmp_path, Gathering))
    assert seen == {(0, 0, 3), (1, 1, 3), (2, 2, 3)}
