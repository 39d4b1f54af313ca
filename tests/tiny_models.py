"""Build the pretrained models' real classes and file layouts, with small random weights."""

import gzip

import torch
import transformers
from safetensors.torch import save_file

from psdpo_kit.label import models

MERGES = [("b", "a"), ("l", "l</w>"), ("ba", "ll</w>")]
WORDS = 2 * 256 + len(MERGES) + 2


def clip_model():
    torch.manual_seed(0)
    tower = {
        "hidden_size": 128,
        "intermediate_size": 512,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    text = {
        "vocab_size": WORDS,
        "max_position_embeddings": 32,
        "eos_token_id": WORDS - 1,
        "bos_token_id": WORDS - 2,
    }
    config = transformers.CLIPConfig(
        text_config=tower | text, vision_config=tower | {"patch_size": 56}, projection_dim=16
    )
    model = transformers.CLIPModel(config).eval()
    for weight in model.parameters():
        weight.data += (
            torch.randn_like(weight) / 20
        )  # No bias stays prefix 0, and no norm's scale prefix 1.
    return model


def save_as_viclip(clip, time, directory):
    """Save transformers' CLIP under ViCLIP's names, with `time` as each frame's embedding."""
    vision, text = clip.vision_model, clip.text_model
    state = {
        "vision_encoder.conv1.weight": vision.embeddings.patch_embedding.weight[:, :, None],
        "vision_encoder.class_embedding": vision.embeddings.class_embedding,
        "vision_encoder.positional_embedding": vision.embeddings.position_embedding.weight,
        "vision_encoder.temporal_positional_embedding": time,
        "vision_encoder.proj": clip.visual_projection.weight.T,
        "text_encoder.token_embedding.weight": text.embeddings.token_embedding.weight,
        "text_encoder.positional_embedding": text.embeddings.position_embedding.weight,
        "text_encoder.text_projection": clip.text_projection.weight.T,
    }
    modules = {
        "vision_encoder.ln_pre": vision.pre_layrnorm,
        "vision_encoder.ln_post": vision.post_layernorm,
    }
    modules["text_encoder.ln_final"] = text.final_layer_norm
    for name, tower in ("vision_encoder", vision), ("text_encoder", text):
        for index, layer in enumerate(tower.encoder.layers):
            prefix = f"{name}.transformer.resblocks.{index}"
            attention = layer.self_attn
            modules |= {f"{prefix}.ln_1": layer.layer_norm1, f"{prefix}.ln_2": layer.layer_norm2}
            modules |= {f"{prefix}.mlp.c_fc": layer.mlp.fc1, f"{prefix}.mlp.c_proj": layer.mlp.fc2}
            modules[f"{prefix}.attn.out_proj"] = attention.out_proj
            for kind in "weight", "bias":
                qkv = (getattr(getattr(attention, f"{x}_proj"), kind) for x in "qkv")
                state[f"{prefix}.attn.in_proj_{kind}"] = torch.cat([*qkv])
    state |= {
        f"{name}.{k}": v for name, module in modules.items() for k, v in module.state_dict().items()
    }
    directory.mkdir(exist_ok=True)
    save_file(
        {name: x.detach().contiguous() for name, x in state.items()},
        directory / models.VICLIP_WEIGHTS,
    )
    lines = ["#version", *map(" ".join, MERGES)]
    (directory / models.VICLIP_MERGES).write_bytes(gzip.compress("\n".join(lines).encode()))
    return directory


def depth_anything(directory):
    torch.manual_seed(0)
    backbone = transformers.Dinov2Config(
        hidden_size=16, num_hidden_layers=4, num_attention_heads=2, image_size=56,
        out_indices=[1, 2, 3, 4], reshape_hidden_states=False,
    )  # fmt: skip
    config = transformers.DepthAnythingConfig(
        backbone_config=backbone, reassemble_hidden_size=16, neck_hidden_sizes=[8] * 4,
        fusion_hidden_size=8, head_hidden_size=8, initializer_range=0.3,
    )  # fmt: skip
    transformers.DepthAnythingForDepthEstimation(config).save_pretrained(directory)
    options = {
        "size": {"height": 56, "width": 56},
        "keep_aspect_ratio": True,
        "ensure_multiple_of": 14,
    }
    transformers.DPTImageProcessor(**options).save_pretrained(directory)
    return directory
