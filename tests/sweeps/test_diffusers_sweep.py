"""diffusers' models and noise schedules: each is right and quiet."""

import pytest
import torch
from torch.nn import functional as F

from sweeps.harness import Case, check, sweep

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
BLOCKS = {"block_out_channels": (8, 8), "layers_per_block": 1, "norm_num_groups": 4}
UNET = {
    **BLOCKS,
    "sample_size": 8,
    "in_channels": 4,
    "out_channels": 4,
    "attention_head_dim": 4,
    "dropout": 0.1,
}
CODER = {
    **BLOCKS,
    "in_channels": 4,
    "out_channels": 4,
    "down_block_types": ("DownEncoderBlock2D",) * 2,
    "up_block_types": ("UpDecoderBlock2D",) * 2,
}
PATCHES = {
    "sample_size": 8,
    "in_channels": 4,
    "num_layers": 2,
    "num_attention_heads": 2,
    "attention_head_dim": 8,
}
CROSS = {
    **UNET,
    "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
    "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    "cross_attention_dim": 8,
}
MODELS = {
    "UNet2DModel": {
        **UNET,
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    },
    "UNet2DConditionModel": CROSS,
    "UNet2DConditionModel checkpointing": CROSS,
    "DiTTransformer2DModel": {**PATCHES, "num_embeds_ada_norm": 4},
    "SD3Transformer2DModel": {
        **PATCHES,
        "out_channels": 4,
        "joint_attention_dim": 8,
        "caption_projection_dim": 16,
        "pooled_projection_dim": 8,
    },
    "AutoencoderKL": CODER,
    "VQModel": {**CODER, "num_vq_embeddings": 16},
}


def case(name):
    import diffusers

    kind, _, variant = name.partition(" ")
    model, schedule = getattr(diffusers, kind)(**MODELS[name]), diffusers.DDPMScheduler(100)
    if variant:
        model.enable_gradient_checkpointing()
    data = [(torch.randn(4, 8, 8), torch.randn(3, 8), torch.randint(4, ())) for _ in range(32)]

    def loss_fn(model, rows):
        images, text, labels = rows
        if kind == "AutoencoderKL":
            posterior = model.encode(images).latent_dist
            return F.mse_loss(model.decode(posterior.sample()).sample, images) + 1e-3 * posterior.kl().mean()
        if kind == "VQModel":
            output = model(images)
            return F.mse_loss(output.sample, images) + output.commit_loss
        noise, times = torch.randn_like(images), torch.randint(100, (len(images),))
        given = {
            "UNet2DConditionModel": {"encoder_hidden_states": text},
            "DiTTransformer2DModel": {"class_labels": labels},
            "SD3Transformer2DModel": {"encoder_hidden_states": text, "pooled_projections": text[:, 0]},
        }
        noisy = schedule.add_noise(images, noise, times)
        return F.mse_loss(model(noisy, timestep=times, **given.get(kind, {})).sample, noise)

    return Case(model.train(), data, loss_fn)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return sweep(case, list(MODELS), tmp_path_factory)


@pytest.mark.parametrize("name", MODELS)
def test_right_and_quiet(runs, name):
    check(runs[name])
