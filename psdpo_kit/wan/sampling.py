"""Sample videos from Wan, as diffusers' pipeline does. Each video depends only on its seed."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from psdpo_kit import wan
from psdpo_kit.core import console, devices, storage
from psdpo_kit.core.errors import require
from psdpo_kit.core.video import ClipSpec
from psdpo_kit.wan import lora
from psdpo_kit.wan.model import EXPERTS

WAN_DEFAULTS = {"sampling_steps": 50, "guidance": 5.0, "negative_prompt": "", "precision": "bf16"}
# From Wan2.2's wan/configs/wan_t2v_A14B.py. The scheduler of its diffusers copy stores shift 3.
TWO_EXPERT_DEFAULTS = {"sampling_steps": 40, "shift": 12.0, "guidance": 4.0, "guidance_low": 3.0}
# Wan's sampler never uses an empty negative prompt, and substitutes this one.
WAN_NEGATIVE = {
    "negative_prompt": (
        "色调艳丽，过曝，静态，细节模糊不清，字幕，风格，作品，画作，画面，静止，"
        "整体发灰，最差质量，低质量，JPEG压缩残留，丑陋的，残缺的，多余的手指，"
        "画得不好的手部，画得不好的脸部，畸形的，毁容的，形态畸形的肢体，手指融合，"
        "静止不动的画面，杂乱的背景，三条腿，背景人很多，倒着走"
    ),
}
# Small videos are batched up to this many tokens. A GPU's batch is as large as one 480x832 video.
TOKENS_PER_PASS = {"cuda": 32_768, "cpu": 4096, "mps": 4096}

type Settings = dict[str, Any]  # A resolved GenerationConfig, as generation.json records it.
type Accelerator = Callable[[Sampler], None]  # Speeds up a sampler in place.
type AcceleratorFactory = Callable[[wan.PretrainedWan], Accelerator]  # The kit cannot import fast.


@dataclasses.dataclass(frozen=True)
class GenerationConfig:
    """How to generate. None leaves a setting to the model, or else to the benchmark."""

    # A Wan model in diffusers' layout: a hub id, a directory or "miniwan".
    model: str = wan.DEFAULT_MODEL
    lora: Path | None = None  # A LoRA file to apply.
    seed: int = 0  # Each video's seed is derived from this and from its prompt.
    sampling_steps: int | None = None  # Denoising steps. Wan2.1's default is 50.
    guidance: float | None = None  # Classifier-free guidance scale. Wan2.1's default is 5.
    shift: float | None = None  # Spend more steps at high noise. Wan2.1's default is 3.
    negative_prompt: str | None = None  # What guidance steers away from. None is Wan's own.
    frames: int | None = None  # Frames in each video, as 4k + 1. Wan2.1's default is 81.
    height: int | None = None  # Height in pixels. Wan2.1's default is 480.
    width: int | None = None  # Width in pixels. Wan2.1's default is 832.
    fps: float | None = None  # The frame rate that the files play at. Wan2.1's default is 16.
    precision: Literal["bf16", "fp32"] | None = None  # The transformer's dtype. Wan's is bf16.
    fast: bool = False  # Use the compiled back end, which gives the same videos up to rounding.
    # Decode in tiles, which needs less GPU memory and changes pixels slightly. None tiles if the
    # directory was begun that way, or if whole frames do not fit.
    tiled_vae: bool | None = None
    # A single-file transformer, as ComfyUI has, to replace --model's. With Wan2.2-A14B, this and
    # --lora are for the high-noise expert.
    transformer: Path | None = None
    transformer_low: Path | None = None  # The same for Wan2.2-A14B's low-noise expert.
    lora_low: Path | None = None  # A LoRA for Wan2.2-A14B's low-noise expert.
    device: devices.DeviceName = "auto"
    dry_run: bool = False  # Print the job's time, memory and disk, and stop before any download.
    # The guidance scale of Wan2.2-A14B's low-noise expert. None is --guidance if given, else 3.
    guidance_low: float | None = None
    # Over this final fraction of the steps, skip the negative prompt's pass and reuse the last
    # guidance difference. This is an approximation: 0.5 saves a quarter of the passes.
    guidance_reuse: float = 0.0


def resolve_sampling_config(
    config: GenerationConfig, pretrained: wan.PretrainedWan, preset: Settings
) -> Settings:
    """Return every setting that shapes a video: the user's, else the model's, else the preset's."""
    overrides = {name: value for name, value in vars(config).items() if value is not None}
    del overrides["device"], overrides["dry_run"]
    settings: Settings = {"lora": None, "shift": None, "guidance_low": None, "tiled_vae": False}
    settings |= WAN_DEFAULTS | preset | (TWO_EXPERT_DEFAULTS if pretrained.boundary else {})
    if "guidance" in pretrained.sampling_defaults | overrides:
        settings["guidance_low"] = None
    settings |= pretrained.sampling_defaults | overrides | pretrained.resolve_clip(config)._asdict()

    step_count, reuse, shift = settings["sampling_steps"], config.guidance_reuse, config.shift
    require(step_count > 0, f"--sampling-steps={step_count} must be above 0.")
    for name, scale in ("guidance", settings["guidance"]), ("guidance-low", config.guidance_low):
        require(scale is None or 1 <= scale < 100, f"--{name}={scale} must be in [1, 100).")
    require(0 <= reuse < 1, f"--guidance-reuse={reuse} must be in [0, 1).")
    require(shift is None or shift > 0, f"--shift={shift} must be above 0.")
    require(settings["precision"] in wan.DTYPES, "--precision must be bf16 or fp32.")
    uses_low_expert = config.lora_low or config.guidance_low
    require(pretrained.boundary or not uses_low_expert, f"{config.model} has no low-noise expert.")
    return settings


def get_clip(settings: Settings) -> ClipSpec:
    return ClipSpec._make(settings[name] for name in ClipSpec._fields)


def count_guided_steps(settings: Settings) -> int:
    """Return the number of steps before --guidance-reuse begins. The first always computes it."""
    step_count = settings["sampling_steps"]
    return max(1, step_count - round(settings["guidance_reuse"] * step_count))


def load_loras(
    config: GenerationConfig, pretrained: wan.PretrainedWan
) -> dict[str, lora.LoraStateDict]:
    """Return the LoRA of each transformer that has one."""
    loras = {}
    paths = config.lora, config.lora_low
    single_files = {"transformer": config.transformer, "transformer_2": config.transformer_low}
    for (expert, component), path in zip(EXPERTS.items(), paths, strict=True):
        if path:
            lora.check_expert(path, expert if pretrained.boundary else None)
            lora.check_base_model(path, config.model, single_files[component])
            loras[component] = lora.load_lora(path, pretrained)
    return loras


def load_transformers(
    pretrained: wan.PretrainedWan, loras: Mapping[str, lora.LoraStateDict], precision: str
) -> dict[str, Any]:
    dtype = wan.DTYPES[precision]
    transformers = {x: pretrained.load_component(x, dtype) for x in pretrained.transformers}
    for name, state_dict in loras.items():
        lora.attach_lora(transformers[name], state_dict)
    return transformers


class Sampler:
    """The denoising loop and the decoder, around loaded transformers. Prompts arrive encoded."""

    def __init__(
        self,
        pretrained: wan.PretrainedWan,
        transformers: Mapping[str, Any],
        settings: Settings,
        accelerate: Accelerator | None = None,
    ) -> None:
        import diffusers

        self.pretrained = pretrained
        self.transformers = transformers
        self.settings = settings
        config = storage.read_json(pretrained.directory / "scheduler/scheduler_config.json")
        if settings["shift"]:  # UniPC and the Euler scheduler have different names for it.
            config["flow_shift" if "flow_shift" in config else "shift"] = settings["shift"]
        self.scheduler = getattr(diffusers, config["_class_name"]).from_config(config)
        self.vae = pretrained.load_component("vae", torch.float32)
        if settings["tiled_vae"]:
            self.vae.enable_tiling()
        if accelerate:
            accelerate(self)

    def __call__(
        self, texts: Sequence[Tensor], negative: Tensor, seeds: Sequence[int]
    ) -> np.ndarray:
        """Return a video for each text and seed, as uint8 (N, T, H, W, 3)."""
        return self.decode_latents(self.denoise(self.draw_noise(seeds), texts, negative))

    def draw_noise(self, seeds: Sequence[int]) -> Tensor:
        """Draw on the CPU, so that a seed gives the same noise on every device."""
        shape = self.pretrained.get_latent_shape(get_clip(self.settings))
        generators = (torch.Generator().manual_seed(seed) for seed in seeds)
        return torch.stack([torch.randn(shape, generator=generator) for generator in generators])

    def select_expert(self, timestep: int) -> tuple[Any, float]:
        """Return the transformer for this timestep, and its guidance scale."""
        boundary, guidance = self.pretrained.boundary, self.settings["guidance"]
        if boundary and timestep < boundary * self.scheduler.config.num_train_timesteps:
            return self.transformers["transformer_2"], self.settings["guidance_low"] or guidance
        return self.transformers["transformer"], guidance

    @torch.no_grad()
    def denoise(self, noise: Tensor, texts: Sequence[Tensor], negative: Tensor) -> Tensor:
        """Turn noise (N, C, t, h, w) into latents. The 5B's timestep is the same for all tokens."""
        device, dtype = devices.get_device(), self.transformers["transformer"].dtype
        latents = noise.to(device)
        rows = [*texts, *[negative] * len(texts)]
        both_texts = torch.stack([wan.pad_text(text.to(device, dtype)) for text in rows])
        positive_text, negative_text = both_texts.chunk(2)
        token_count = len(noise) * self.pretrained.count_tokens(get_clip(self.settings))
        batches_branches = 2 * token_count <= TOKENS_PER_PASS[device.type]

        def predict(transformer: Any, latents: Tensor, timestep: Tensor, text: Tensor) -> Tensor:
            inputs = torch.cat([latents.to(dtype)] * (len(text) // len(latents)))
            return transformer(inputs, timestep.expand(len(text)), text).sample

        self.scheduler.set_timesteps(self.settings["sampling_steps"], device=device)
        self.scheduler.set_begin_index(0)
        timesteps = self.scheduler.timesteps
        experts = [self.select_expert(timestep) for timestep in timesteps.tolist()]
        differences: dict[Any, Tensor] = {}  # Each expert's last guidance difference.
        steps = console.create_progress_bar(timesteps, "denoise", len(experts), 30, leave=False)
        for step, timestep in enumerate(steps):
            transformer, guidance = experts[step]
            inputs = transformer, latents, timestep
            if guidance == 1:
                velocity = predict(*inputs, positive_text)
            elif step >= count_guided_steps(self.settings) and transformer in differences:
                velocity = predict(*inputs, positive_text)
                velocity = velocity + (guidance - 1) * differences[transformer]
            else:
                conditional, unconditional = (
                    predict(*inputs, both_texts).chunk(2)
                    if batches_branches
                    else (predict(*inputs, positive_text), predict(*inputs, negative_text))
                )
                differences[transformer] = conditional - unconditional
                velocity = unconditional + guidance * differences[transformer]
            latents = self.scheduler.step(velocity, timestep, latents).prev_sample
        return latents

    @torch.no_grad()
    def decode_latents(self, latents: Tensor) -> np.ndarray:
        mean, std = self.pretrained.get_latent_moments().to(latents.device)
        # diffusers divides by the reciprocal, and this keeps its rounding.
        latents = latents / (1 / std) + mean
        pixels = self.vae.decode(latents.to(self.vae.post_quant_conv.weight.dtype)).sample
        require(not pixels.isnan().any(), "the model produced NaN. Try --precision fp32.")
        frames = pixels.float().mul_(0.5).add_(0.5).clamp_(0, 1).mul_(255).round_().byte()
        return frames.movedim(1, -1).contiguous().cpu().numpy()
