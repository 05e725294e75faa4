"""Tiny transformers models, each with one made-up sample for an index."""

import torch
import transformers

VOCABULARY, LENGTH, WIDTH, PIXELS = 64, 12, 32, 32
# Whichever of these a config has are set.
TINY = {
    **dict.fromkeys(
        ("hidden_size", "d_model", "n_embd", "dim", "embedding_size", "word_embed_proj_dim"), WIDTH
    ),
    **dict.fromkeys(("intermediate_size", "ffn_dim", "d_ff", "hidden_dim", "n_inner", "d_inner"), WIDTH),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim", "moe_intermediate_size", "projection_dim"), WIDTH),
    **dict.fromkeys(
        ("shared_expert_intermediate_size", "pooler_hidden_size", "attention_hidden_size"), WIDTH
    ),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_decoder_layers"), 2),
    **dict.fromkeys(("encoder_layers", "decoder_layers", "num_attention_heads", "n_head", "n_heads"), 2),
    **dict.fromkeys(
        ("num_heads", "num_key_value_heads", "encoder_attention_heads", "decoder_attention_heads"), 2
    ),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("head_dim", "d_kv", "d_head", "patch_size"), 16),
    **dict.fromkeys(("max_position_embeddings", "n_positions", "max_target_positions"), 64),
    **dict.fromkeys(("pad_token_id", "decoder_start_token_id"), 0),
    **dict.fromkeys(("bos_token_id", "eos_token_id"), 1),
    "num_experts_per_tok": 2,
    "output_router_logits": True,
    "vocab_size": VOCABULARY,
    "image_size": PIXELS,
    "use_cache": False,
}


def tokens(length=LENGTH):
    return torch.randint(4, VOCABULARY, (length,))


def text():
    return dict.fromkeys(("input_ids", "labels"), tokens())


def pair():
    return {"input_ids": tokens(), "labels": tokens(8)}


def image():
    return {"pixel_values": torch.randn(3, PIXELS, PIXELS), "labels": torch.randint(2, ())}


def sound():
    return {"input_values": torch.randn(800), "labels": tokens(4)}


def classes(name, *shape):
    return lambda: {name: torch.randn(*shape), "labels": torch.randint(2, ())}


def speech(*shape):
    return lambda: {"input_features": torch.randn(*shape), "labels": tokens(8)}


def captioned():
    return {"pixel_values": torch.randn(3, PIXELS, PIXELS), "input_ids": tokens()}


WAVES = {
    "conv_dim": (16, 16),
    "conv_stride": (5, 4),
    "conv_kernel": (8, 4),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
    "mask_time_length": 2,
}
STAGES = {"hidden_sizes": [16, 16], "depths": [1, 1]}
LATENT = {
    "kv_lora_rank": 8,
    "q_lora_rank": 8,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
    "head_dim": 8,
}
REFORMER = {
    "attn_layers": ["local", "local"],
    "axial_pos_embds": False,
    "attention_head_size": 16,
    "feed_forward_size": WIDTH,
    "local_attn_chunk_length": 4,
    "is_decoder": True,
}


def rope(kind, **more):
    return {"max_position_embeddings": 8, "rope_parameters": {"rope_type": kind, "rope_theta": 1e4, **more}}


def group(auto, sample, names="", **special):
    return {name: (auto, sample, special.get(name, {})) for name in (*names.split(), *special)}


# A name is a model type, with a variant after two underscores.
ARCHITECTURES = {
    **group(
        "AutoModelForCausalLM",
        text,
        "gpt2 gpt_neox opt bloom llama mistral qwen2 qwen3 gemma gemma2 phi phi3 olmo2 stablelm starcoder2 "
        "granite cohere xglm mpt rwkv mixtral qwen2_moe qwen3_moe olmoe granitemoe gpt_oss",
        gptj={"rotary_dim": 8},
        falcon={"num_kv_heads": 2},
        mamba={"state_size": 4, "intermediate_size": 64},
        deepseek_v3={**LATENT, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1},
        llama__dynamic_rope=rope("dynamic", factor=2.0),
        llama__longrope=rope(
            "longrope",
            factor=2.0,
            original_max_position_embeddings=4,
            short_factor=[1.0] * 8,
            long_factor=[2.0] * 8,
        ),
        llama__checkpointing={},
        reformer=REFORMER,
        reformer__without_dropout={
            **REFORMER,
            "hidden_dropout_prob": 0.0,
            "local_attention_probs_dropout_prob": 0.0,
        },
    ),
    **group(
        "AutoModelForMaskedLM",
        text,
        "bert roberta distilbert albert electra deberta-v2 modernbert roformer big_bird",
        longformer={"attention_window": 4},
        ibert={"quant_mode": True},
    ),
    **group(
        "AutoModelForSeq2SeqLM",
        pair,
        "mt5 bart pegasus m2m_100",
        t5={"decoder_start_token_id": 0},
        marian={"decoder_vocab_size": VOCABULARY},
        switch_transformers={
            "num_sparse_encoder_layers": 1,
            "num_sparse_decoder_layers": 1,
            "decoder_start_token_id": 0,
        },
    ),
    **group(
        "AutoModelForImageClassification",
        image,
        "vit dinov2",
        beit={"use_relative_position_bias": True},
        swin={"embed_dim": 16, "depths": [1, 1], "num_heads": [2, 2], "window_size": 2, "patch_size": 4},
        convnext={**STAGES, "num_stages": 2, "patch_size": 4, "drop_path_rate": 0.1},
        resnet=STAGES,
        regnet={**STAGES, "groups_width": 8},
    ),
    **group(
        "AutoModelForPreTraining",
        lambda: {"pixel_values": image()["pixel_values"]},
        vit_mae={
            "patch_size": 8,
            "decoder_hidden_size": WIDTH,
            "decoder_intermediate_size": WIDTH,
            "decoder_num_hidden_layers": 1,
        },
    ),
    **group("AutoModel", captioned, "clip siglip"),
    **group("AutoModelForCTC", sound, wav2vec2=WAVES, hubert=WAVES, wavlm=WAVES),
    **group(
        "AutoModelForAudioClassification",
        classes("input_values", 32, 32),
        **{"audio-spectrogram-transformer": {"max_length": 32, "num_mel_bins": 32}},
    ),
    **group(
        "AutoModelForSpeechSeq2Seq", speech(8, 20), whisper={"num_mel_bins": 8, "max_source_positions": 10}
    ),
    **group(
        "AutoModelForSpeechSeq2Seq",
        speech(20, 8),
        speech_to_text={"input_feat_per_channel": 8, "conv_channels": 16, "max_source_positions": 20},
    ),
}


def build(name):
    """The model, its data, and the arguments that make it return a loss."""
    auto, sample, special = ARCHITECTURES[name]
    kind, _, variant = name.partition("__")
    default = transformers.AutoConfig.for_model(kind).to_dict()
    settings = _tiny(default) | {
        part: _tiny(default[part]) for part in ("text_config", "vision_config") if part in default
    }
    model = getattr(transformers, auto).from_config(
        transformers.AutoConfig.for_model(kind, **settings | special)
    )
    if variant == "checkpointing":
        model.gradient_checkpointing_enable()
    return model.train(), [sample() for _ in range(32)], {"return_loss": True} if sample is captioned else {}


def _tiny(default):
    return {key: value for key, value in TINY.items() if key in default}
