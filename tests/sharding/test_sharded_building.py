"""Models that no process holds whole, other people's models, and what `shard` refuses."""

import copy
import os

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn, optim
from torch.distributed.fsdp import FSDPModule

import samestep as ss
from samestep.step.sharding.blocks import choose_blocks
from samestep.weights.pretrained import Pretrained
from support.processes import agreed_on
from support.sharded import Block, Decoder, adamw, build, trained
from support.workloads import VOCABULARY, Augmented, Vision, classification_loss, course, token_loss


def on_meta(make):
    with torch.device("meta"):
        return make()


def from_meta():
    with ss.init(seed=5, device="cpu", strict=True) as run:
        model = ss.shard(on_meta(Decoder))
        assert model.output.weight is model.embedding.weight and isinstance(model.blocks[0], FSDPModule)
        assert len(model.embedding.weight.to_local()) == VOCABULARY // run.world_size
        torch.rand(run.rank + 1)  # No draw of the script's matters.
        first = ss.digest(model)
        assert ss.digest(ss.shard(on_meta(Decoder), blocks=[nn.Linear])) == first
        step = ss.Step(model, adamw(model), token_loss)
        weights = step.state_dict()["model"]
        assert not torch.equal(weights["blocks.0.up.weight"], weights["blocks.1.up.weight"])
        assert weights["embedding.weight"].std().item() == pytest.approx(1, abs=0.05)
        assert (weights["blocks.0.norm.weight"] == 1).all()
        vision = ss.shard(Vision().to(memory_format=torch.channels_last), blocks=[nn.Sequential])
        step = ss.Step(vision, adamw(vision), classification_loss)
        return first, course(step, ss.Loader(Augmented(), batch_size=35, micro_batches=4), 3)


def test_initial_weights_and_buffers_do_not_follow_the_number_of_processes():
    assert agreed_on(1, from_meta) == agreed_on(3, from_meta)


def test_default_blocks():
    def names(model, kinds=None):
        return list(choose_blocks(model, kinds))

    assert names(Decoder()) == names(Decoder(), Block) == ["blocks.0", "blocks.1", "blocks.2"]
    assert "output" not in names(Decoder(), ["Linear"]), "it shares its weight"
    trunk = nn.Sequential(Block(), nn.ReLU(), Block())
    assert names(nn.Sequential(nn.Linear(2, 2), trunk)) == ["0", "1.0", "1.2"]
    assert names(nn.Sequential(*[Block()] * 3)) == ["0"]


class Skipping(Decoder):
    def forward(self, tokens):
        hidden = self.embedding(tokens)
        for block in self.blocks:
            hidden = hidden if torch.rand(()) < 0.3 else block(hidden)
        return self.output(hidden)


class Bare(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(torch.zeros(3))


class Foreign(optim.SGD):
    def step(self):
        nn.utils.clip_grad_norm_([p for group in self.param_groups for p in group["params"]], 1.0)
        super().step()


def hooked(model):
    (optimizer := adamw(model)).register_step_pre_hook(lambda *_: None)
    return optimizer


def plain_backward(in_loop):
    step, loader = build(True, loss_fn=None)
    batch = next(iter(loader))
    for micro_batch in step.micro_batches(batch) if in_loop else list(batch)[:1]:
        (loss := token_loss(step.model, micro_batch)).total.backward()
        step.backward(loss)


def clip_by_hand():
    step, loader = build(True, loss_fn=None)
    for micro_batch in step.micro_batches(next(iter(loader))):
        step.backward(token_loss(step.model, micro_batch))
    nn.utils.clip_grad_norm_(step.model.parameters(), 1.0)


def optimizer_first():
    optimizer = adamw(model := Decoder())
    ss.Step(ss.shard(model), optimizer)


def only_a_part():
    model = nn.Sequential(ss.shard(Decoder()))
    ss.Step(model, adamw(model))


REFUSALS = {
    "run different blocks": lambda: trained(True, model=Skipping),
    'reduction="ddp" does not': lambda: build(True, reduction="ddp"),
    "shard_optimizer=False does not": lambda: build(True, shard_optimizer=False),
    "Foreign would need .* depends on the others": lambda: build(
        True, optimizer=lambda model: Foreign(model.parameters())
    ),
    "A step hook": lambda: trained(True, optimizer=hooked),
    "Build it after shard": optimizer_first,
    "part 0 is sharded": only_a_part,
    "sharded already": lambda: ss.shard(ss.shard(Decoder())),
    "cannot be copied": lambda: copy.deepcopy(ss.shard(Decoder())),
    "bare ModuleDict": lambda: ss.shard(nn.ModuleDict({"only": Block()})),
    "no such module": lambda: ss.shard(Decoder(), blocks=[nn.Conv2d]),
    "offset is on the meta device": lambda: ss.shard(on_meta(Bare)),
    "cannot read weights": lambda: ss.shard(Decoder(), weights="nowhere"),
    "would train nothing": lambda: plain_backward(False),
    "Write step.backward": lambda: plain_backward(True),
    "hold no gradient here": clip_by_hand,
}


def edits_a_weight(model, micro_batch):
    model.embedding.weight.data.mul_(0.9)
    return token_loss(model, micro_batch)


def edits_a_shard(model, micro_batch):
    model.blocks[1].up.weight.data.mul_(0.9)
    return token_loss(model, micro_batch)


def with_a_limit_on_a_blocks_weight():
    def limit(block, _):
        block.up.weight.data.clamp_(-0.1, 0.1)

    (model := Decoder()).blocks[2].register_forward_pre_hook(limit)
    return model


BREACHES = {
    r"model\.embedding\.weight, so micro": {"loss_fn": edits_a_weight},
    r"model\.blocks\.1\.up\.weight, so micro": {"loss_fn": edits_a_shard},
    r"model\.blocks\.2\.up\.weight of a sharded block": {"model": with_a_limit_on_a_blocks_weight},
}


def refusals():
    with ss.init(seed=5, device="cpu", strict=True):
        for message, options in BREACHES.items():
            with pytest.raises(ss.PromiseWarning, match=message):
                trained(True, **options)
        for message, slip in REFUSALS.items():
            with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
                slip()
        step, loader = build(True, loss_fn=lambda model, batch: token_loss(model, batch) if works else 1 / 0)
        works, batch = False, next(iter(loader))
        with pytest.raises(ZeroDivisionError):
            step(batch)
        works = True
        step(batch)
        assert ss.digest(step.model) == trained(False, steps=1)[0]
    with pytest.raises(RuntimeError, match="the run has ended"):
        ss.digest(step.model)


def test_what_does_not_fit_is_refused_by_name_on_every_process():
    agreed_on(2, refusals)


class Parallel(Decoder):
    def forward(self, tokens):
        hidden = self.embedding(tokens)
        return self.output(sum(block(hidden) for block in self.blocks))


def test_a_tensor_that_feeds_several_blocks_is_told_once(run, caplog):
    trained(True, 2)
    assert not caplog.messages
    trained(True, 2, model=Parallel)
    (message,) = caplog.messages
    assert "feeds both blocks.0 and blocks.1" in message


@pytest.mark.filterwarnings("error:FSDP2")
def test_logits_may_be_a_view_and_be_changed_in_place(run):
    class Viewing(Decoder):
        def forward(self, tokens):
            return super().forward(tokens).view(*tokens.shape, -1)

    def loss_fn(model, micro_batch):
        return token_loss(lambda tokens: model(tokens).div_(2), micro_batch)

    sharded, whole = (trained(each, 2, model=Viewing, loss_fn=loss_fn) for each in (True, False))
    assert sharded == whole


def transformer(kind):
    import transformers as t

    sizes = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
    if kind == "gpt2":
        return t.GPT2LMHeadModel(t.GPT2Config(n_embd=16, n_layer=2, n_head=2, n_positions=8, **sizes))
    if kind == "t5":
        config = t.T5Config(d_model=16, d_kv=8, d_ff=32, num_layers=2, num_heads=2, **sizes)
        config.decoder_start_token_id = 0
        return t.T5ForConditionalGeneration(config)
    sizes |= {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = t.LlamaForCausalLM(t.LlamaConfig(**sizes))
    return with_lora(model) if kind == "lora" else model


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    model.gradient_checkpointing_enable()
    return get_peft_model(model, LoraConfig(r=2, lora_dropout=0.1, target_modules=["q_proj", "v_proj"]))


def logits_loss(model, micro_batch):
    def run(tokens):
        return model(
            tokens, **{"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
        ).logits

    return token_loss(run, micro_batch)


def transformers_courses(folder, sharded):
    found = {}
    with ss.init(seed=5, device="cpu", strict=True):
        for kind in ("gpt2", "llama", "lora", "t5"):
            options = {"model": lambda kind=kind: transformer(kind), "loss_fn": logits_loss}
            found[kind] = trained(sharded, 3, micro_batches=4, precision="bf16", **options)
        for kind in ("gpt2", "llama"):
            if sharded:
                model = ss.shard(on_meta(lambda kind=kind: transformer(kind)), weights=folder / kind)
            else:
                (model := transformer(kind)).save_pretrained(folder / kind, max_shard_size="10KB")
            found[f"{kind} from files"] = ss.digest(model)
        if sharded:
            model = ss.shard(on_meta(lambda: transformer("lora")), weights=folder / "llama")
            weights = ss.Step(model, adamw(model)).state_dict()["model"]
            saved = {
                k: v for file in (folder / "llama").glob("*.safetensors") for k, v in load_file(file).items()
            }
            name = "model.layers.1.self_attn.q_proj"
            assert torch.equal(weights[f"base_model.model.{name}.base_layer.weight"], saved[f"{name}.weight"])
            assert not weights[f"base_model.model.{name}.lora_B.default.weight"].any()
            assert weights[f"base_model.model.{name}.lora_A.default.weight"].all()
            found["gpt2 from nothing"] = ss.digest(model := ss.shard(on_meta(lambda: transformer("gpt2"))))
            weights = ss.Step(model, adamw(model)).state_dict()["model"]
            spreads = [
                weights[f"transformer.h.0.mlp.{name}.weight"].std().item() for name in ("c_fc", "c_proj")
            ]
            assert spreads == pytest.approx([0.02, 0.01], rel=0.1)
    return found


def test_a_peft_models_copy_of_the_head_comes_from_the_files(run, tmp_path):
    from peft import LoraConfig, get_peft_model

    (model := transformer("llama")).save_pretrained(tmp_path)
    config = LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"])
    tuned = ss.shard(on_meta(lambda: get_peft_model(transformer("llama"), config)), weights=tmp_path)
    tokens = torch.arange(6)[None]
    assert torch.equal(tuned.eval()(tokens).logits, model.eval()(tokens).logits)


def small_body():
    (model := nn.Module()).tokens = nn.Embedding(3, 2)
    model.layers = nn.ModuleList(nn.Sequential(nn.Linear(2, 2), nn.RMSNorm(2)) for _ in range(2))
    model.head = nn.Linear(2, 2)
    return model


@pytest.mark.parametrize("lost", ["tokens.weight", "layers.1.1.weight", "head.bias"])
def test_a_parameter_that_the_files_have_lost_is_refused(run, tmp_path, lost):
    save_file(
        {k: v for k, v in small_body().state_dict().items() if k != lost}, tmp_path / "model.safetensors"
    )
    with pytest.raises(ss.PromiseError, match=rf"\[missing-weights\] .* lacks {lost}, in"):
        ss.shard(small_body(), weights=tmp_path)


@pytest.mark.filterwarnings("error")
def test_a_new_head_and_new_adapters_are_no_fault(run, tmp_path, caplog):
    saved = {name: value for name, value in small_body().state_dict().items() if "head" not in name}
    save_file(saved, tmp_path / "model.safetensors")
    for layer in (model := small_body()).layers:
        layer.append(nn.Linear(2, 2))
    ss.shard(model, weights=tmp_path)
    assert "layers.0.2.weight" in caplog.text


def test_a_language_models_head_is_new_only_if_the_files_are_of_another_class(run, tmp_path):
    from transformers import AutoConfig, ElectraForMaskedLM, ElectraModel

    config = AutoConfig.for_model("electra", vocab_size=8, hidden_size=4, num_hidden_layers=2)
    ElectraModel(config).save_pretrained(tmp_path)
    ss.shard(ElectraForMaskedLM(config), weights=tmp_path)
    config.architectures = ["ElectraForMaskedLM"]
    with pytest.raises(ss.PromiseError, match=r"lacks generator_lm_head\.bias, in"):
        ss.shard(ElectraForMaskedLM(config), weights=tmp_path)


def test_prompt_tuning_gets_the_saved_head(run, tmp_path):
    from peft import PromptTuningConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=8, hidden_size=4, intermediate_size=4, num_hidden_layers=2, num_attention_heads=1
    )
    (saved := LlamaForCausalLM(config)).save_pretrained(tmp_path)
    model = get_peft_model(
        LlamaForCausalLM(config), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=1)
    )
    ss.shard(model, weights=tmp_path)
    assert torch.equal(model.base_model.lm_head.weight.full_tensor(), saved.lm_head.weight)


def test_a_stale_index_does_not_hide_a_newer_file(run, tmp_path):
    def loaded():
        return Pretrained(tmp_path, nn.Linear(1, 1)).read("weight", torch.empty(1, 1), None).item()

    save_file({"weight": torch.ones(1, 1)}, part := tmp_path / "part.safetensors")
    (index := tmp_path / "model.safetensors.index.json").write_text(
        '{"weight_map": {"weight": "part.safetensors"}}'
    )
    assert loaded() == 1
    save_file({"weight": torch.full((1, 1), 2.0)}, tmp_path / "model.safetensors")
    assert loaded() == 2
    os.utime(index, (2**31, 2**31))
    with pytest.raises(ValueError, match="hold different weights"):
        loaded()
    save_file({"weight": torch.full((1, 1), 2.0)}, part)
    assert loaded() == 2


@pytest.mark.slow
def test_transformers(tmp_path):
    plain, one, three = (agreed_on(n, transformers_courses, tmp_path, s) for n, s in [(1, 0), (1, 1), (3, 1)])
    assert one == three
    del plain["t5"]  # Every decoder block reads the encoder's output.
    assert plain == {name: three[name] for name in plain}
