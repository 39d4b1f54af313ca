"""LoRA files: read any trainer's layout, and write one that diffusers and ComfyUI both load."""

__lazy_modules__ = ["safetensors", "safetensors.torch", "torch"]

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from psdpo_kit.core import console, hub, provenance, storage
from psdpo_kit.core.errors import UserError, raise_if_errors, require
from psdpo_kit.wan.model import PretrainedWan

# An adapter in memory is like {"blocks.0.attn1.to_q.lora_A.weight": ...}, at scale 1.
type LoraStateDict = dict[str, Tensor]

PEFT_WEIGHTS = "adapter_model.safetensors"
PEFT_CONFIG = "adapter_config.json"
CONFIG_HEADERS = "lora_adapter_metadata", "lora_config"  # diffusers' and finetrainers'.
# The values of init_lora_weights that do not modify the base model.
SUPPORTED_INITS = None, True, False, "gaussian", "eva", "orthogonal"

WAN_NAMES = {  # From diffusers' names to Wan's original ones, which every loader supports.
    "attn1.": "self_attn.",
    "attn2.": "cross_attn.",
    "to_out.0": "o",
    ".to_": ".",
    "ffn.net.0.proj": "ffn.0",
    "ffn.net.2": "ffn.2",
    "condition_embedder.text_embedder.linear_1": "text_embedding.0",
    "condition_embedder.text_embedder.linear_2": "text_embedding.2",
    "condition_embedder.time_embedder.linear_1": "time_embedding.0",
    "condition_embedder.time_embedder.linear_2": "time_embedding.2",
    "condition_embedder.time_proj": "time_projection.1",
    "proj_out": "head.head",
    ".norm2.": ".norm3.",
    ".scale_shift_table": ".modulation",
    "scale_shift_table": "head.modulation",
    "lora_B.bias": "diff_b",
}

# A tensor's name is a layer's name and one of these suffixes. PEFT's may contain an adapter's name.
ROLES = {
    "A": r"lora[._](A|down)((\.[^.]+)?[._]weight)?",
    "B": r"lora[._](B|up)((\.[^.]+)?[._]weight)?",
    "bias": r"lora[._](B|up)(\.[^.]+)?[._]bias",  # It is scaled as B is.
    "alpha": r"(lora_)?alpha",
    "diff": r"diff(_m)?",  # A full difference from a weight, or from a modulation table.
    "diff_b": r"diff_b",  # A full difference from a bias. It is not scaled.
}
# These two apply after dots have become underscores. torch adds the wrappers' names.
PREFIXES = r"^((base_model|diffusion_model|model|module|pipe|dit|transformer|unet|lora|lycoris)_)+"
WRAPPERS = r"(orig_mod|checkpoint_wrapped_module|fsdp_wrapped_module)_"

IMAGE_TO_VIDEO = r"[kv]_img|img_emb|add_[kv]_proj|norm_added_k|image_embedder"
OTHER_METHODS = {"dora_scale|magnitude": "DoRA", "lokr_": "LoKr", "hada_": "LoHa"}

Config = dict[str, Any]  # The fields of PEFT's LoraConfig. It is empty if the file has none.


# Reading. Every tensor is applied at its scale, or named in an error ------------------------------


def convert_to_wan_name(name: str) -> str:
    """Return Wan's original name for a layer or a tensor of diffusers' transformer or its LoRA."""
    for diffusers_name, wan_name in WAN_NAMES.items():
        name = name.replace(diffusers_name, wan_name)
    return name


def flatten_layer_name(layer: str) -> str:
    """Return a layer's name without prefixes, and with underscores for dots, as kohya writes it."""
    name = re.sub(r"[._]+", "_", layer).lstrip("_")
    return re.sub(PREFIXES, "", re.sub(WRAPPERS, "", name))


def split_key(key: str) -> tuple[str, str]:
    """Return a tensor's layer, as the file spells it, and its role. Both are empty if unknown."""
    for role, suffix in ROLES.items():
        if match := re.fullmatch(rf"(.+?)[._]{suffix}", key):
            return match[1], role
    return "", ""


def describe_unusable_key(key: str) -> str:
    """Describe a tensor that is not part of a LoRA on one of the model's layers."""
    role = split_key(key)[1]
    if re.search(IMAGE_TO_VIDEO, key):
        return "is for an image-to-video model"
    for pattern, method in OTHER_METHODS.items():
        if re.search(pattern, key):
            return f"is part of a {method}, which cannot be concatenated with a LoRA"
    if role in ("diff", "diff_b"):
        hint = "Merge the file into the model, and give the result to --transformer"
        return f"changes a weight outside the model's linear layers. {hint}"
    return "is for a layer that this model lacks" if role else "is not a tensor of a LoRA"


def find_lora_files(path: Path) -> tuple[Path, Path | None]:
    """Return a LoRA's weights, and the config that PEFT saved beside them, if there is one."""
    weights = path / PEFT_WEIGHTS if path.is_dir() else path
    hint = f"A run's is RUN/lora.safetensors, and a PEFT directory has {PEFT_WEIGHTS}."
    require(weights.is_file(), f"no such LoRA file: {path}. {hint}")
    config = weights.with_name(PEFT_CONFIG)
    require(config.is_file() or path.is_file(), f"{path} lacks {PEFT_CONFIG}, which has alpha.")
    return weights, config if weights.name == PEFT_WEIGHTS and config.is_file() else None


def parse_lora_config(text: str, path: Path) -> Config:
    """Parse a LoraConfig's JSON. diffusers' pipelines put "transformer." before each field."""
    try:
        config = {key.removeprefix("transformer."): x for key, x in json.loads(text).items()}
        ranks, alphas = (config.get(name) or {} for name in ("rank_pattern", "alpha_pattern"))
        for pattern in ranks | alphas:
            re.compile(pattern)
        for alpha in [config["lora_alpha"], *alphas.values()] if config else []:
            require(math.isfinite(alpha), f"the LoRA config of {path} has an alpha of {alpha}.")
    except (ValueError, AttributeError, KeyError, TypeError, re.error) as error:
        cause = "is not PEFT's JSON, with a number as lora_alpha"
        raise UserError(f"the LoRA config of {path} {cause}: {error!r}") from None
    init = config.get("init_lora_weights")
    cause = f"was trained with init_lora_weights={init!r}, which also changes the base model"
    require(init in SUPPORTED_INITS, f"{path} {cause}. Have PEFT convert it to a plain LoRA.")
    return config


def load_tensors_and_config(path: Path) -> tuple[dict[str, Tensor], Config]:
    """Return a LoRA's tensors, by their names in the file, and its config."""
    weights, config = find_lora_files(path)
    try:
        with safe_open(weights, "pt") as file:
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            header = file.metadata() or {}
    except SafetensorError as error:
        raise UserError(f"{weights} is not a safetensors LoRA: {error}") from None
    require("seen" not in header, f"{weights} is a checkpoint. Use the run's lora.safetensors.")
    header_config = next((header[name] for name in CONFIG_HEADERS if name in header), "{}")
    return tensors, parse_lora_config(storage.read_text(config) if config else header_config, path)


class LoraLayer:
    """One layer's tensors. `keys` maps each role to its tensor's name in the file."""

    def __init__(self, name: str, keys: Mapping[str, str], tensors: Mapping[str, Tensor]) -> None:
        self.name = name
        self.keys = keys
        self.tensors = tensors

    def get_tensor(self, role: str, *shape: int) -> Tensor:
        """Return a tensor in fp32. Axes of length 1 aside, it must have this shape."""
        key = self.keys[role]
        tensor = self.tensors[key]
        is_same_shape = [n for n in tensor.shape if n != 1] == [n for n in shape if n != 1]
        cause = f"has shape {list(tensor.shape)}, not {list(shape)} as it must for this model"
        require(is_same_shape and tensor.numel(), f"{key} {cause}")
        require(tensor.is_floating_point() or role == "alpha", f"{key} has dtype {tensor.dtype}")
        require(tensor.float().isfinite().all(), f"{key} contains NaN or infinity")
        return tensor.float().reshape(shape)

    def get_pattern_value(self, pattern: Mapping[str, float] | None, default: float) -> float:
        """Return this layer's value in a rank_pattern or alpha_pattern, under any of its names."""
        from peft.utils.other import get_pattern_key

        pattern = pattern or {}
        stored_name = split_key(self.keys["A"])[0].removeprefix("base_model.model.")
        names = stored_name, self.name, convert_to_wan_name(self.name)
        keys = (get_pattern_key(list(pattern), name) for name in names)
        return next((pattern[key] for key in keys if key in pattern), default)

    def compute_scale(self, rank: int, config: Config) -> float:
        """Return alpha / rank, or alpha / √rank for rsLoRA. Without any alpha, the scale is 1."""
        alpha = self.get_tensor("alpha").item() if "alpha" in self.keys else None
        if not config:
            require(alpha != 0, f"{self.keys.get('alpha')} is 0, which loaders read differently")
            return 1.0 if alpha is None else alpha / rank
        config_rank = self.get_pattern_value(config.get("rank_pattern"), config.get("r", rank))
        config_alpha = self.get_pattern_value(config.get("alpha_pattern"), config["lora_alpha"])
        cause = f"has rank {rank}, but the config says {config_rank}"
        require(rank == config_rank, f"{self.keys['A']} {cause}")
        cause = f"{self.keys.get('alpha')} is {alpha}, but the config says {config_alpha}"
        require(alpha is None or math.isclose(alpha, config_alpha, rel_tol=2**-8), cause)  # bf16
        return config_alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)

    def build_adapter(self, weight: Tensor, config: Config) -> dict[str, Tensor]:
        """Return one A, one B and any bias that are equivalent to all of the layer's tensors."""
        out_features, *in_shape = weight.shape
        kernel = [1] * (len(in_shape) - 1)  # The patch embedding is a convolution.
        factors = []
        biases = [self.get_tensor("diff_b", out_features)] if "diff_b" in self.keys else []
        if present := [key for role, key in self.keys.items() if not role.startswith("diff")]:
            missing = " and ".join(role for role in "AB" if role not in self.keys)
            require(not missing, f"{present[0]} comes without its layer's {missing}")
            rank = len(torch.atleast_2d(self.tensors[self.keys["A"]]))
            down = self.get_tensor("A", rank, *in_shape)
            up = self.get_tensor("B", out_features, rank, *kernel)
            scale = self.compute_scale(rank, config)
            factors.append((down, up * scale))
            biases += [self.get_tensor("bias", out_features) * scale] if "bias" in self.keys else []
        if "diff" in self.keys:
            factors.append((self.get_tensor("diff", *weight.shape), torch.eye(out_features)))
        if not factors:  # PEFT cannot hold a bias without matrices.
            factors.append((torch.zeros(1, *in_shape), torch.zeros(out_features, 1)))
        downs, ups = zip(*factors, strict=True)
        parts = {"lora_A.weight": torch.cat(downs), "lora_B.weight": torch.cat(ups, 1)}
        if biases:
            parts["lora_B.bias"] = torch.stack(biases).sum(0)
        return {f"{self.name}.{part}": tensor for part, tensor in parts.items()}


def read_lora(path: Path, model: nn.Module) -> LoraStateDict:
    """Return a LoRA at scale 1, with diffusers' names. `model` needs shapes but no weights."""
    tensors, config = load_tensors_and_config(path)
    modules = {n: m for n, m in model.named_modules() if isinstance(m, nn.Linear | nn.Conv3d)}
    names = {flatten_layer_name(x): n for n in modules for x in (n, convert_to_wan_name(n))}
    layers: dict[str, dict[str, str]] = defaultdict(dict)
    errors = []
    for key, tensor in tensors.items():
        layer, role = split_key(key)
        name = names.get(flatten_layer_name(layer), "")
        is_difference = role in ("diff", "diff_b")
        if is_difference and not tensor.float().any():
            continue  # It changes nothing.
        if not name or (is_difference and not isinstance(modules[name], nn.Linear)):
            errors.append(f"{key} {describe_unusable_key(key)}")
        elif (first := layers[name].setdefault(role, key)) != key:
            errors.append(f"{key} and {first} are two values for the same tensor")
    # An image-to-video LoRA explains the other errors, so that cause is listed first.
    errors.sort(key=lambda message: not re.search(IMAGE_TO_VIDEO, message))

    adapter: dict[str, Tensor] = {}
    for name, keys in layers.items():
        try:
            adapter |= LoraLayer(name, keys, tensors).build_adapter(modules[name].weight, config)
        except UserError as error:
            errors.append(str(error))
    # A LoRA for another model has hundreds of mismatched tensors.
    raise_if_errors(errors, f"{path} is not a LoRA for this model", max_listed=4)
    require(adapter, f"{path} contains no Wan LoRA.")
    return adapter


def load_lora(path: Path, pretrained: PretrainedWan) -> LoraStateDict:
    """Read a file or a PEFT directory in fp32, and validate it against the model's transformer."""
    return read_lora(path, pretrained.build_meta_transformer())


def hash_lora(path: Path) -> str:
    """Return the hash of a LoRA's weights, and of its config if that changes their meaning."""
    weights, config_file = find_lora_files(path)
    header = storage.read_tensor_metadata(weights).get("lora_config", "{}")
    text = storage.read_text(config_file) if config_file else header
    config = parse_lora_config(text, path)
    has_options = any(map(config.get, ("rank_pattern", "alpha_pattern", "use_rslora")))
    rescales = has_options or config.get("r") != config.get("lora_alpha")
    with safe_open(weights, "pt") as file:
        has_adapter_name = any(re.search(r"lora_A\.[^.]+\.weight", key) for key in file.keys())  # noqa: SIM118
    content = provenance.hash_file(weights)
    return provenance.hash_values(content, config) if rescales or has_adapter_name else content


# Applying and writing -----------------------------------------------------------------------------


def fill_missing_biases(adapter: LoraStateDict) -> LoraStateDict:
    """If any layer has a bias, give the others one of zeros. diffusers loads all or none."""
    if not any(key.endswith(".bias") for key in adapter):
        return dict(adapter)
    ups = {key: x for key, x in adapter.items() if key.endswith(".lora_B.weight")}
    zeros = {key.removesuffix("weight") + "bias": x.new_zeros(len(x)) for key, x in ups.items()}
    return adapter | {key: x for key, x in zeros.items() if key not in adapter}


def attach_lora(transformer: Any, adapter: LoraStateDict) -> None:
    """Add a frozen adapter named "init". It is not fused, because bf16 would round it away."""
    transformer.load_lora_adapter(fill_missing_biases(adapter), prefix=None, adapter_name="init")
    transformer.requires_grad_(False)


def concatenate_loras(first: LoraStateDict, second: LoraStateDict) -> LoraStateDict:
    """Return one adapter that is equivalent to both, since [B₁ B₂] [A₁; A₂] = B₁A₁ + B₂A₂."""

    def concatenate_tensors(key: str) -> Tensor:
        if key.endswith(".bias"):
            return first[key] + second[key]
        return torch.cat([first[key], second[key]], int(".lora_B." in key))

    return first | second | {key: concatenate_tensors(key) for key in first.keys() & second.keys()}


def serialize_lora(adapter: LoraStateDict, metadata: Mapping[str, str] | None = None) -> bytes:
    """Return the contents of a safetensors file, with Wan's original layer names."""
    renamed = {
        f"diffusion_model.{convert_to_wan_name(key)}": value.contiguous()
        for key, value in fill_missing_biases(adapter).items()
    }
    fields = {"psdpo_format": str(storage.FORMAT_VERSION), **(metadata or {})}
    content = safetensors.torch.save(renamed, fields)
    # safetensors writes metadata in a random order. Sort it, so that equal runs give equal files.
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    header["__metadata__"] = dict(sorted(fields.items()))
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    return b"".join([content[:8], text.ljust(end - 8), memoryview(content)[end:]])


def remove_local_paths(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Reduce each local path to its file name, for settings that will be published."""

    def redact_path(value: Any) -> Any:
        is_path_text = isinstance(value, str) and "/" in value and Path(value).exists()
        return Path(value).name if is_path_text or isinstance(value, Path) else value

    return {name: redact_path(value) for name, value in settings.items()}


def build_metadata(settings: Mapping[str, Any], step: int) -> dict[str, str]:
    public = remove_local_paths(settings)
    header = {"base_model": public["model"], "step": str(step), "settings": json.dumps(public)}
    return header | ({"expert": public["expert"]} if public["expert"] else {})


def read_base_model(path: Path) -> str | None:
    """Return the hub id or built-in model that a psdpo LoRA was trained on, if it names one."""
    header = storage.read_tensor_metadata(path)
    name = header.get("base_model", "") if "psdpo_format" in header else ""
    return name if "/" in name or name in hub.BUILT_IN else None


def check_base_model(path: Path, model: str, transformer: Path | None = None) -> None:
    """Reject a psdpo LoRA whose header names another base model than --model.

    The name of a local directory or file does not identify its weights, so that only warns.
    """
    header = storage.read_tensor_metadata(path)
    if "psdpo_format" not in header or not (base_model := header.get("base_model")):
        return
    cause = f"{path} was trained on {base_model}, but --model is {model}."
    if read_base_model(path) and (model in hub.BUILT_IN or not Path(model).exists()):
        fix = f"Pass --model {base_model}, or a local copy of {model} to use that deliberately."
        require(base_model.lower() == model.lower(), f"{cause} {fix}")
    elif Path(base_model).name != Path(model).name:
        console.log_info(f"Warning: {cause} Check that these are the same weights.")
    expected = json.loads(header.get("settings", "{}")).get("transformer")
    if expected != (actual := transformer.name if transformer else None):
        console.log_info(f"Warning: {path} was trained with --transformer {expected}, not {actual}")


def check_expert(path: Path, expert: str | None) -> None:
    """Reject a LoRA for another expert. The A14B's two and Wan2.1-14B have the same shapes."""
    trained = storage.read_tensor_metadata(path).get("expert", expert)
    target = f"the {expert}-noise expert" if expert else "a model with one transformer"
    require(trained == expert, f"{path} is for the {trained}-noise expert, and not for {target}.")
