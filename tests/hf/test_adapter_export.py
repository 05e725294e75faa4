import pytest
import torch
from typer.testing import CliRunner

import samestep as ss
from samestep.cli.main import app

IDS = torch.arange(48).view(8, 6) % 40
CONFIGS = {
    "lora": ("LoraConfig", {"r": 2, "bias": "all", "modules_to_save": ["ln_f"], "fan_in_fan_out": True}),
    "dora": ("LoraConfig", {"r": 2, "use_dora": True, "fan_in_fan_out": True}),
    "embedding": ("LoraConfig", {"r": 2, "target_modules": ["wpe"]}),
    "ia3": ("IA3Config", {"fan_in_fan_out": True}),
    "prompt": ("PromptTuningConfig", {"num_virtual_tokens": 2}),
}


def trained(folder, kind, options, save_frozen=False):
    import peft

    from support.hf_cases import gpt2

    torch.manual_seed(0)
    model = peft.get_peft_model(gpt2(0), getattr(peft, kind)(task_type="CAUSAL_LM", **options))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    step = ss.Step(model, optimizer, lambda model, ids: model(input_ids=ids, labels=ids).loss)
    loader = ss.Loader(IDS, batch_size=4, micro_batches=1)
    with ss.Checkpoints(folder, step, loader, save_frozen=save_frozen):
        for batch in loader:
            step(batch)
    return model.eval()


def export(*arguments):
    return CliRunner().invoke(app, ["export", *map(str, arguments)])


@pytest.mark.parametrize("name", CONFIGS)
def test_peft_loads_an_exported_adapter(run, tmp_path, name):
    import peft

    from support.hf_cases import gpt2

    model = trained(tmp_path / "run", *CONFIGS[name], save_frozen=name == "lora")
    result = export(tmp_path / "run", tmp_path / "adapter", "--adapter")
    assert result.exit_code == 0, result.output
    torch.manual_seed(0)
    loaded = peft.PeftModel.from_pretrained(gpt2(0), tmp_path / "adapter")
    assert torch.equal(loaded(input_ids=IDS).logits, model(input_ids=IDS).logits)


def test_what_would_not_load_is_told(run, tmp_path):
    trained(tmp_path / "run", "PromptEncoderConfig", {"num_virtual_tokens": 2, "encoder_hidden_size": 4})
    assert "export it with --adapter" in " ".join(export(tmp_path / "run", tmp_path).output.split())
    result = export(tmp_path / "run", tmp_path / "adapter", "--adapter")
    assert result.exit_code == 1
    assert "P_TUNING" in result.output
