"""A pretrained Wan in diffusers' layout. Configs are read at once, and weights on demand.

diffusers and transformers are imported where they are used, which keeps --help quick.
"""

import functools
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from psdpo_kit.core import devices, hub, provenance, storage, video
from psdpo_kit.core.errors import UserError, raise_if_errors, require
from psdpo_kit.core.video import ClipSpec

DEFAULT_MODEL = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
SUPPORTED_MODELS = (
    f"The supported models are {DEFAULT_MODEL}, Wan-AI/Wan2.1-T2V-14B-Diffusers, "
    "Wan-AI/Wan2.2-TI2V-5B-Diffusers, Wan-AI/Wan2.2-T2V-A14B-Diffusers, directories like them, "
    "and miniwan."
)
EXPERTS = {"high": "transformer", "low": "transformer_2"}  # Wan2.2-A14B's, by their noise levels.
TEXT_ROWS = 512  # Wan attends to this many rows of text, including the zero padding.
DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
# Each model's own clip, by its VAE's stride.
NATIVE_CLIPS = {8: ClipSpec(81, 480, 832, 16), 16: ClipSpec(121, 704, 1280, 24)}
SINGLE_FILE_PREFIX = r"^(model\.)?diffusion_model\."

VaeAccelerator = Callable[[torch.nn.Module], None]  # Speeds up a VAE in place.

# What a model's psdpo.json may set. It can come from the hub, so it holds only hyperparameters.
NUMBER, OPTIONAL = int | float, int | float | None
ALLOWED_DEFAULTS: dict[str, dict[str, Any]] = {
    "clip": {"frames": int, "height": int, "width": int, "fps": NUMBER},
    "sampling": {
        "sampling_steps": int, "guidance": NUMBER, "negative_prompt": str, "precision": str,
    },
    "training": {
        "tau": NUMBER, "beta": NUMBER, "weighting": str, "timestep_weight": str,
        "steps": int | None, "switch_step": int | None, "lr": NUMBER, "warmup_steps": int,
        "max_grad_norm": OPTIONAL, "rank": int, "batch_size": int, "precision": str,
        "recompute": str, "shift": OPTIONAL,
    },
}  # fmt: skip


def read_model_defaults(path: Path) -> dict[str, dict[str, Any]]:
    """Read a model's psdpo.json, if it has one, and return each of its three sections."""
    sections = storage.read_json(path) if path.exists() else {}
    is_nested = isinstance(sections, dict) and all(isinstance(x, dict) for x in sections.values())
    require(is_nested, f"{path} should hold the objects {', '.join(ALLOWED_DEFAULTS)}.")
    errors = [
        f"{section}.{name} = {value!r}"
        for section, values in sections.items()
        for name, value in values.items()
        if not isinstance(value, ALLOWED_DEFAULTS.get(section, {}).get(name, ()))
    ]
    heading = f"{path} may set only hyperparameters, of their usual types. It cannot set"
    raise_if_errors(errors, heading)
    return {section: sections.get(section, {}) for section in ALLOWED_DEFAULTS}


class ClipOverrides(Protocol):
    """The options --frames, --height, --width and --fps. None is the model's own value."""

    @property
    def frames(self) -> int | None: ...
    @property
    def height(self) -> int | None: ...
    @property
    def width(self) -> int | None: ...
    @property
    def fps(self) -> float | None: ...


class PretrainedWan:
    """A model that we can train. Any other is refused from its configs, before any download.

    A model with two experts has the components "transformer" and "transformer_2". If an `expert` is
    chosen, that one alone is the "transformer". A single file can replace either component.
    """

    def __init__(
        self,
        name: str,
        transformer: Path | None = None,
        transformer_2: Path | None = None,
        expert: str | None = None,
    ) -> None:
        self.name = name
        hint = "Pass it as --transformer, with the model that it is a version of as --model."
        require(not Path(name).is_file(), f"--model {name} is a file. {hint}")
        directory = hub.download_model(name, ["*config.json", "model_index.json", "psdpo.json"])
        self.revision = directory.name
        is_diffusers = (directory / "model_index.json").exists()
        require(is_diffusers, f"{name} has no model_index.json. {SUPPORTED_MODELS}")
        index = storage.read_json(directory / "model_index.json")
        class_name = (index.get("transformer") or [None])[-1]
        is_wan = class_name == "WanTransformer3DModel"
        require(is_wan, f"{name} holds a {class_name}. {SUPPORTED_MODELS}")
        self.config = config = storage.read_json(directory / "transformer/config.json")
        image = config.get("image_dim") or config.get("added_kv_proj_dim")
        text_only = not image and config["in_channels"] == config["out_channels"]
        require(text_only, f"{name} is an image-to-video model. {SUPPORTED_MODELS}")
        self.select_experts(index, expert)
        paths = {"transformer": transformer, "transformer_2": transformer_2}
        self.single_files = {component: path for component, path in paths.items() if path}
        require(self.boundary or not transformer_2, f"{name} has no low-noise expert.")
        for path in self.single_files.values():
            read_single_file(path, self.build_meta_transformer())
        self.text_config = storage.read_json(directory / "text_encoder/config.json")
        self.vae_config = vae = storage.read_json(directory / "vae/config.json")
        require(vae["z_dim"] == config["in_channels"], f"{name}'s VAE is from another model.")
        self.stride: int = vae.get("scale_factor_spatial", 8)
        scheduler = storage.read_json(directory / "scheduler/scheduler_config.json")
        self.shift: float = scheduler.get("flow_shift", scheduler.get("shift"))
        require(self.shift, f"{name}'s scheduler has no flow_shift.")
        defaults = read_model_defaults(directory / "psdpo.json")
        self.sampling_defaults = defaults["sampling"]
        self.training_defaults = defaults["training"]
        standard_clip = NATIVE_CLIPS.get(self.stride, NATIVE_CLIPS[8])
        self.native_clip = standard_clip._replace(**defaults["clip"])

    def select_experts(self, index: dict[str, Any], expert: str | None) -> None:
        """Find the subdirectory of each transformer in use, and the noise levels they cover."""
        self.boundary: float | None = index.get("boundary_ratio")
        second = (index.get("transformer_2") or [None])[-1]  # The 5B has [null, null] here.
        problem = "needs both a transformer_2 and a boundary_ratio to have two experts"
        require(bool(second) == bool(self.boundary), f"{self.name} {problem}. {SUPPORTED_MODELS}")
        require(self.boundary or not expert, f"{self.name} has no experts. Omit --expert.")
        self.transformers = {"transformer": EXPERTS[expert or "high"]}
        self.sigma_range = 0.0, 1.0
        if self.boundary and expert:
            self.sigma_range = (self.boundary, 1.0) if expert == "high" else (0.0, self.boundary)
        elif self.boundary:
            self.transformers["transformer_2"] = EXPERTS["low"]

    def resolve_clip(self, options: ClipOverrides) -> ClipSpec:
        """Return the clip that `options` request, with the model's own values for the rest."""
        requested = options.frames, options.height, options.width, options.fps
        values = zip(requested, self.native_clip, strict=True)
        clip = ClipSpec._make(default if value is None else value for value, default in values)
        token_side = self.stride * self.config["patch_size"][1]  # In pixels.
        max_index = self.config["rope_max_seq_len"] - 1
        for name, value in zip(("frames", "height", "width"), clip, strict=False):
            step, first = (4, 1) if name == "frames" else (token_side, token_side)
            nearest = first + step * min(max(0, round((value - first) / step)), max_index)
            rule = "4k + 1" if name == "frames" else f"a multiple of {step}"
            hint = f"The nearest valid value is {nearest}."
            if name != "frames" and self.native_clip == NATIVE_CLIPS[16]:
                hint = "This model is made for 704x1280, and its videos break at small sizes."
            problem = f"--{name}={value} must be {rule}, up to {first + step * max_index}."
            require(value == nearest, f"{problem} {hint}")
        video.check_clip_limits(clip)
        return clip

    def get_latent_shape(self, clip: ClipSpec) -> tuple[int, int, int, int]:
        size = (clip.frames + 3) // 4, clip.height // self.stride, clip.width // self.stride
        return self.config["in_channels"], *size

    def count_tokens(self, clip: ClipSpec) -> int:
        return math.prod(self.get_latent_shape(clip)[1:]) // math.prod(self.config["patch_size"])

    def get_latent_moments(self) -> Tensor:
        """Return the mean and standard deviation of the VAE's channels, (2, C, 1, 1, 1)."""
        moments = [self.vae_config["latents_mean"], self.vae_config["latents_std"]]
        return torch.tensor(moments)[..., None, None, None]

    @functools.cached_property
    def directory(self) -> Path:
        """Download the weights in use, at the configs' revision, and return their directory."""
        names = [name for key, name in self.transformers.items() if key not in self.single_files]
        weights = [f"{name}/*.safetensors" for name in (*names, "vae", "text_encoder")]
        return hub.download_model(self.name, ["*.json", "*.model", *weights], self.revision)

    @functools.cached_property
    def digests(self) -> dict[str, str]:
        """Identify each component by its contents."""

        def hash_component(component: str) -> str:
            if path := self.single_files.get(component):
                return provenance.hash_values(self.config, hub.hash_weights(path))
            subdirectory = self.transformers.get(component, component)
            return hub.hash_model_directory(self.directory / subdirectory)

        components = *self.transformers, "vae", "text_encoder", "tokenizer", "scheduler"
        return {component: hash_component(component) for component in components}

    def build_meta_transformer(self) -> Any:
        """Return the transformer on the meta device, with shapes and no weights."""
        from diffusers import WanTransformer3DModel

        with torch.device("meta"):
            return WanTransformer3DModel.from_config(self.config)

    def load_component(self, component: str, dtype: torch.dtype) -> Any:
        """Load a transformer, the "vae" or "text_encoder", frozen, onto this process's device."""
        from diffusers import AutoencoderKLWan, WanTransformer3DModel
        from diffusers.utils import logging as diffusers_logging
        from transformers import UMT5EncoderModel
        from transformers.utils import logging as transformers_logging

        diffusers_logging.disable_progress_bar()
        transformers_logging.disable_progress_bar()
        subdirectory = self.transformers.get(component, component)
        if path := self.single_files.get(component):
            model = WanTransformer3DModel.from_single_file(
                read_single_file(path, self.build_meta_transformer()),
                config=str(self.directory),  # Without this, diffusers mistakes the 5B for another.
                subfolder=subdirectory,
                dtype=dtype,
                device=devices.get_device(),
            )
            return model.requires_grad_(False).to(devices.get_device())
        classes: dict[str, Any] = dict.fromkeys(self.transformers, WanTransformer3DModel)
        classes["vae"] = AutoencoderKLWan
        # Loading in `dtype` keeps the norms, modulation and RoPE in fp32, and .to(dtype) would not.
        model, report = classes.get(component, UMT5EncoderModel).from_pretrained(
            self.directory / subdirectory,
            dtype=dtype,
            device_map=devices.get_device(),  # No process holds a whole model in host memory.
            output_loading_info=True,
            **({"use_safetensors": True} if component in classes else hub.NO_REMOTE_CODE),
        )
        missing = sorted(report["missing_keys"])
        require(not missing, f"{self.name}'s {component} lacks weights, such as {missing[:3]}.")
        return model.eval().requires_grad_(False).to(devices.get_device())

    def load_text_encoder(self, dtype: torch.dtype) -> Callable[[Sequence[str]], list[Tensor]]:
        """Return a function from prompts to their embeddings, (S, D) each, without padding."""
        from diffusers import WanPipeline
        from transformers import AutoTokenizer

        encoder = self.load_component("text_encoder", dtype)
        tokenizer = AutoTokenizer.from_pretrained(self.directory / "tokenizer")
        pipeline = WanPipeline(tokenizer, encoder, vae=None, scheduler=None)

        def encode(prompts: Sequence[str]) -> list[Tensor]:
            texts, _ = pipeline.encode_prompt(
                list(prompts), do_classifier_free_guidance=False, max_sequence_length=TEXT_ROWS
            )
            return [text[: count_text_rows(text)] for text in texts.cpu()]

        return encode

    def load_video_encoder(
        self, accelerate: VaeAccelerator | None = None
    ) -> Callable[[Tensor], Tensor]:
        """Return a function from uint8 (B, T, H, W, 3) to normalised latents (B, C, t, h, w)."""
        vae = self.load_component("vae", torch.float32)
        if accelerate:
            accelerate(vae)
        mean, std = self.get_latent_moments()

        def encode(frames: Tensor) -> Tensor:
            pixels = frames.to(vae.device).movedim(-1, 1).contiguous() / 127.5 - 1
            return (vae.encode(pixels).latent_dist.mode().cpu() - mean) / std

        return encode


def count_text_rows(text: Tensor) -> int:
    """Count the rows of (..., S, D) embeddings that come before the zero padding."""
    has_values = text.any(-1).view(-1, text.shape[-2]).any(0).tolist()
    return max((row + 1 for row, is_used in enumerate(has_values) if is_used), default=1)


def pad_text(text: Tensor, rows: int = TEXT_ROWS) -> Tensor:
    return torch.nn.functional.pad(text, (0, 0, 0, rows - text.shape[-2]))


def read_single_file(path: Path, meta_model: Any) -> dict[str, Tensor]:
    """Map the file into memory under diffusers' names. It must have just the meta_model's weights.

    diffusers would ignore any other tensor, such as the scales that fp8 weights need.
    """
    from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers

    require(path.is_file(), f"no such transformer file: {path}.")
    with path.open("rb") as file:
        is_gguf = file.read(4) == b"GGUF"
    require(not is_gguf, f"{path} is a GGUF file. Use the bf16 or fp16 safetensors file.")
    try:
        weights = safetensors.torch.load_file(path)
    except SafetensorError as error:
        raise UserError(f"{path} is not a complete safetensors file ({error}).") from None
    expected = meta_model.state_dict()
    # An all-in-one checkpoint also holds a VAE and a text encoder, under other prefixes.
    prefixed = [name for name in weights if re.match(SINGLE_FILE_PREFIX, name)]
    weights = {re.sub(SINGLE_FILE_PREFIX, "", name): weights[name] for name in prefixed} or weights
    if "scale_shift_table" not in weights:  # Wan's own name for this is head.modulation.
        weights = convert_wan_transformer_to_diffusers(weights)
    is_lora = any("lora_" in name for name in weights)
    require(not is_lora, f"{path} is a LoRA. Pass it as --lora or --init-lora.")
    scaled = any(name.endswith(("scale_weight", "weight_scale")) for name in weights)
    require(not scaled, f"{path} has scaled fp8 weights. Use the bf16 or fp16 file.")

    errors = [
        f"its {name} is {list(weights[name].shape)}, and not {list(weight.shape)}"
        for name, weight in expected.items()
        if name in weights and weights[name].shape != weight.shape
    ]
    errors += [f"it has {name}" for name in sorted(weights.keys() - expected.keys())]
    errors += [f"it lacks {name}" for name in expected if name not in weights]
    hint = "--model must name the text-to-video model that the file is a version of."
    require(not errors, f"{path} does not fit --model: {'; '.join(errors[:3])}. {hint}")
    return weights
