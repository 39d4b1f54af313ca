"""The transformer's LoRAs: adding, scaling and extracting them, and merging one into the model."""

import contextlib
import shlex
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from psdpo_kit import wan
from psdpo_kit.core import console, devices, storage
from psdpo_kit.core.errors import UserError, get_command_name, raise_if_errors, require
from psdpo_kit.train.config import BaseConfig, resolve_model
from psdpo_kit.wan import lora

LoraLayers = Mapping[str, Any]  # peft's LoraLayer objects, by module name.


def add_loras(
    transformer: Any, init: lora.LoraStateDict, lora_config: Any, seed: int
) -> tuple[dict[str, Tensor], LoraLayers]:
    """Add `init` as the frozen adapter "init", and a trainable adapter "policy".

    Return the trainable weights, by their names in a LoRA file, and the adapted layers.
    """
    from peft.tuners.lora import LoraLayer

    if init:
        lora.attach_lora(transformer, init)
    torch.manual_seed(seed)  # peft draws A on the CPU, so every process gets the same one.
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Already found a `peft_config`")  # Two are intended.
            transformer.add_adapter(lora_config, "policy")
    except ValueError as error:
        raise UserError(f"peft cannot add this LoRA: {error}") from None
    layers = {name: x for name, x in transformer.named_modules() if isinstance(x, LoraLayer)}
    for layer in layers.values():
        layer.set_adapter(["init", "policy"] if init else ["policy"])
    weights = {}
    for name, weight in transformer.named_parameters():
        if weight.requires_grad_(".policy" in name).requires_grad:
            weights[name.replace(".policy", "")] = weight
    check_exportable(weights, layers, lora_config)
    return weights, layers


def check_exportable(weights: Mapping[str, Tensor], layers: LoraLayers, config: Any) -> None:
    errors = [
        f"{name} is not the A or B matrix of a linear layer"
        for name, weight in weights.items()
        if not name.endswith((".lora_A.weight", ".lora_B.weight")) or weight.ndim != 2
    ][:3]
    targets = () if isinstance(config.target_modules, str) else sorted(config.target_modules)
    errors += [
        f"the target {target!r} matches no layer"
        for target in targets
        if not any(f".{target}.lora_" in f".{name}" for name in weights)
    ]
    if config.bias != "none" or config.init_lora_weights not in (True, False, "gaussian"):
        errors.append("its `bias` or `init_lora_weights` would change the base model's weights")
    if any(layer.lora_variant for layer in layers.values()):
        errors.append("it is one of peft's variants, which computes more than B · A · x")
    if config.lora_dropout:
        errors.append("β would turn the noise of `lora_dropout` into a margin")
    raise_if_errors(errors, "this LoRA config cannot be trained and exported")


def inspect_lora(pretrained: wan.PretrainedWan, lora_config: Any) -> dict[str, Tensor]:
    """Return the trainable weights on the meta device, which gives their names and shapes."""
    with torch.device("meta"):
        return add_loras(pretrained.build_meta_transformer(), {}, lora_config, seed=0)[0]


@contextlib.contextmanager
def scale_lora(layers: LoraLayers, adapter: str, factor: float) -> Iterator[None]:
    """Multiply one adapter's output by `factor` inside the block."""
    scalings = [layer.scaling for layer in layers.values() if adapter in layer.scaling]
    previous = [(scaling, scaling[adapter]) for scaling in scalings]
    try:
        for scaling, value in previous:
            scaling[adapter] = factor * value
        yield
    finally:
        for scaling, value in previous:
            scaling[adapter] = value


def extract_lora(layers: LoraLayers, init: lora.LoraStateDict) -> lora.LoraStateDict:
    """Return `init` and the adapter "policy" as one LoRA for the base model, at scale 1."""
    trained = {}
    for name, layer in layers.items():
        if "policy" in layer.scaling:
            a, b = (x["policy"].weight.detach().cpu() for x in (layer.lora_A, layer.lora_B))
            trained[f"{name}.lora_A.weight"] = a
            trained[f"{name}.lora_B.weight"] = b * layer.scaling["policy"]
    return lora.concatenate_loras(init, trained)


def merge_lora(
    weights: Mapping[str, Tensor], adapter: lora.LoraStateDict, dtype: torch.dtype
) -> dict[str, Tensor]:
    """Return the weights with the adapter added in fp32, and then rounded once to `dtype`."""
    merged = {}
    for name, weight in weights.items():
        layer, _, kind = name.rpartition(".")
        update = adapter.get(f"{layer}.lora_B.{kind}", torch.zeros(()))
        if update.ndim == 2:
            update = update @ adapter[f"{layer}.lora_A.weight"]
        merged[name] = (weight.float() + update).to(dtype).contiguous()
        require(merged[name].isfinite().all(), f"the merged {name} is not finite in {dtype}.")
    return merged


def write_merged_transformer(cfg: BaseConfig, lora_path: Path) -> Path:
    """Write the model's transformer with a LoRA merged in, in fp16 and with Wan's own names."""
    devices.select_device("cpu")
    pretrained = resolve_model(cfg)
    adapter = lora.load_lora(lora_path, pretrained)
    lora.check_base_model(lora_path, cfg.model, cfg.transformer)
    lora.check_expert(lora_path, cfg.expert)
    path = lora_path.absolute().with_name(f"merged-{lora_path.absolute().stem}-fp16.safetensors")
    ledger = storage.OutputLedger(path.parent / storage.LEDGER_NAME)
    ledger.check(path, fix="Move it.")
    if not cfg.dry_run:
        weights = pretrained.load_component("transformer", torch.float32).state_dict()
        weights = merge_lora(weights, adapter, torch.float16)
        renamed = {lora.convert_to_wan_name(name): x for name, x in weights.items()}
        ledger.write(path, safetensors.torch.save(renamed))
    console.log_info(
        f"{'Would write' if cfg.dry_run else 'Wrote'} {path}\nIt loads as --transformer, and in "
        "ComfyUI from models/diffusion_models, with the weight_dtype default and no LoRA node."
    )
    return path


def format_usage(cfg: BaseConfig, lora_path: Path) -> str:
    """Return the instructions for using a trained LoRA."""
    merge = ["--merge-lora", str(lora_path), "--model", cfg.model]
    merge += ["--transformer", str(cfg.transformer)] if cfg.transformer else []
    merge += ["--expert", cfg.expert] if cfg.expert else []
    return (
        f"Apply it alone, at strength 1: with {'--lora-low' if cfg.expert == 'low' else '--lora'} "
        "in `generate`, or with load_lora_weights in diffusers.\nFusing it into bf16 weights "
        "rounds much of it away. For ComfyUI, write a merged fp16 transformer:\n"
        f"    {get_command_name('psdpo_min')} {shlex.join(merge)}"
    )
