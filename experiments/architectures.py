"""The real Wan architectures, as models with random weights or as checkpoints of zeros.

The sizes are from diffusers' scripts/convert_wan_to_diffusers.py and from the Wan-Video
repositories' wan/configs.
"""

import itertools
import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from psdpo_kit import wan
from psdpo_kit.core import hub, storage
from psdpo_kit.core.video import ClipSpec
from psdpo_min import LORA_TARGETS, Batch


class Architecture(NamedTuple):
    config: dict[str, Any]  # The transformer's.
    stride: int  # The VAE's.


def build_wan_config(heads: int, ffn_dim: int, channels: int, layers: int = 30) -> dict[str, Any]:
    sizes = {"attention_head_dim": 128, "text_dim": 4096, "num_layers": layers, "ffn_dim": ffn_dim}
    return sizes | {"num_attention_heads": heads, "in_channels": channels, "out_channels": channels}


ARCHITECTURES = {
    "1.3B": Architecture(build_wan_config(12, 8960, 16), 8),
    "5B": Architecture(build_wan_config(24, 14336, 48), 16),
    "14B": Architecture(build_wan_config(40, 13824, 16, layers=40), 8),
    "A14B": Architecture(build_wan_config(40, 13824, 16, layers=40), 8),  # It has two of these.
    "miniwan": Architecture(wan.PretrainedWan("miniwan").config, 8),
}
VAES: dict[int, dict[str, Any]] = {  # By their stride. diffusers' defaults are Wan2.1's.
    8: {},
    16: {
        "base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True,
        "in_channels": 12, "out_channels": 12, "patch_size": 2, "scale_factor_spatial": 16,
        "latents_mean": [0.0] * 48, "latents_std": [1.0] * 48,
    },
}  # fmt: skip
UMT5_XXL = {
    "vocab_size": 256_384, "d_model": 4096, "d_kv": 64, "d_ff": 10_240, "num_layers": 24,
    "num_heads": 64,
}  # fmt: skip


def build_random_transformer(
    config: dict[str, Any], dtype: torch.dtype, device: torch.device
) -> Any:
    """Build a transformer with the same mix of precisions that from_pretrained gives."""
    from diffusers import WanTransformer3DModel

    torch.manual_seed(0)
    with device:
        model = WanTransformer3DModel.from_config(config).requires_grad_(False)
    for name, weight in model.named_parameters():
        if not set(name.split(".")) & set(model._keep_in_fp32_modules):
            weight.data = weight.data.to(dtype)
    return model


def build_random_pair(
    architecture: Architecture, clip: ClipSpec, text_rows: int, seed: int
) -> Batch:
    config, stride = architecture
    size = (clip.frames + 3) // 4, clip.height // stride, clip.width // stride
    shape = config["in_channels"], *size
    generator = torch.Generator().manual_seed(seed)
    shapes = (1, 2, *shape), (1, text_rows, config["text_dim"]), (1, 1, *shape)
    latents, text, noise = (torch.randn(size, generator=generator) for size in shapes)
    sigma = torch.rand(1, generator=generator)
    return Batch(latents, text, noise, sigma, torch.zeros(1))


def write_zeros(path: Path, model: Any, dtype: torch.dtype) -> None:
    """Write a model's weights as zeros, in shards and an index. Sparse files take no disk."""
    dtype_name = {torch.float32: "F32", torch.bfloat16: "BF16"}[dtype]
    weights = list(model.named_parameters())
    index = {}
    for shard_index, shard in enumerate(itertools.batched(weights, 100)):
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        shard_path = path.with_stem(f"{path.stem}-{shard_index:05}")
        end = 0
        for name, weight in shard:
            offsets = [end, end := end + weight.numel() * dtype.itemsize]
            header[name] = {
                "dtype": dtype_name,
                "shape": list(weight.shape),
                "data_offsets": offsets,
            }
            index[name] = shard_path.name
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with shard_path.open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(file.tell() + end)
    storage.write_json(Path(f"{path}.index.json"), {"metadata": {}, "weight_map": index})


def write_empty_checkpoint(name: str, directory: Path, layers: int | None = None) -> Path:
    """Write a full-size checkpoint in the hub's layout. Every weight is zero."""
    from diffusers import AutoencoderKLWan, WanTransformer3DModel
    from transformers import UMT5Config, UMT5EncoderModel

    config, stride = ARCHITECTURES[name]
    depth = {"num_layers": layers} if layers else {}
    ignored = shutil.ignore_patterns("*.safetensors", "psdpo.json")
    shutil.copytree(hub.BUILT_IN["miniwan"], directory, ignore=ignored, dirs_exist_ok=True)
    with torch.device("meta"):
        transformer = WanTransformer3DModel.from_config(config | depth)
        vae = AutoencoderKLWan(**VAES[stride])
        text_encoder = UMT5EncoderModel(UMT5Config(**UMT5_XXL | depth))
    transformer.save_config(directory / "transformer")
    vae.save_config(directory / "vae")
    text_encoder.config.save_pretrained(directory / "text_encoder")
    # The hub has fp32. Only the 1.3B's transformer is kept so, since converting zeros takes time.
    stored = torch.float32 if name == "1.3B" else torch.bfloat16
    write_zeros(directory / "transformer/diffusion_pytorch_model.safetensors", transformer, stored)
    if name == "A14B":
        (directory / "transformer_2").symlink_to("transformer")
        index = storage.read_json(directory / "model_index.json")
        index |= {"transformer_2": index["transformer"], "boundary_ratio": 0.875}
        storage.write_json(directory / "model_index.json", index)
    write_zeros(directory / "vae/diffusion_pytorch_model.safetensors", vae, torch.float32)
    write_zeros(directory / "text_encoder/model.safetensors", text_encoder, torch.bfloat16)
    scheduler = directory / "scheduler/scheduler_config.json"
    storage.write_json(
        scheduler, storage.read_json(scheduler) | {"flow_shift": 3 if stride == 8 else 5}
    )
    return directory


def randomize_components(directory: Path, components: Iterable[str], device: torch.device) -> None:
    """Replace a checkpoint's zeros by random weights, as zeros run faster than real weights do."""
    from diffusers import AutoencoderKLWan
    from transformers import UMT5Config, UMT5EncoderModel

    for component in components:
        config = storage.read_json(directory / component / "config.json")
        torch.manual_seed(0)
        with device:
            if component == "transformer":
                model = build_random_transformer(config, torch.bfloat16, device)
            elif component == "vae":
                model = AutoencoderKLWan.from_config(config)
            else:
                model = UMT5EncoderModel._from_config(UMT5Config(**config), dtype=torch.bfloat16)
        shutil.rmtree(directory / component)
        model.save_pretrained(directory / component)


def build_random_lora(
    transformer: Any, rank: int = 32, scale: float = 1 / 300
) -> dict[str, Tensor]:
    """Return a LoRA on the trainer's layers. By default, it changes a weight by about 0.4%."""
    generator = torch.Generator().manual_seed(0)
    shapes = {
        f"{name}.lora_{matrix}.weight": shape
        for name, layer in transformer.blocks.named_modules(prefix="blocks")
        if name.endswith(LORA_TARGETS)
        for matrix, shape in [("A", (rank, layer.in_features)), ("B", (layer.out_features, rank))]
    }
    return {key: scale * torch.randn(size, generator=generator) for key, size in shapes.items()}
