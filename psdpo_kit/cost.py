"""Every estimate of time, GPU memory and disk, from the models' configs alone.

Arithmetic is converted to seconds at each stage's own rate. The memory figures are fitted to
PyTorch's allocator at full size, and `make gpu-dry` checks them.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from psdpo_kit.core import devices, distributed, hub
from psdpo_kit.core.errors import UserError
from psdpo_kit.core.video import ClipSpec
from psdpo_kit.wan import sampling
from psdpo_kit.wan.model import DTYPES, TEXT_ROWS, PretrainedWan

type WanConfig = Mapping[str, Any]  # The transformer's config.json.

GIB = 2**30
REFERENCE_GPU = "H100"  # Estimated times are for this GPU, with --fast.
# Each stage's FLOP/s there. They are estimated from the public figures in docs/performance.md.
RATES = {"sample": 490e12, "train": 450e12, "decode": 115e12, "encode": 100e12, "label": 250e12}
MIN_SECONDS = 2  # A shorter duration is printed as "a moment".
GPU_SIZES = 16, 24, 32, 48, 80, 96, 141  # GB
HEADROOM = GIB // 2  # The allocator always holds a little more than its tensors need.
CUDNN_WORKSPACE = 2 * GIB  # It is in no estimate. Decoding whole frames needs this much to spare.
TOKENS_PER_PASS = 4096  # Training batches smaller clips up to this.
PROMPTS_PER_PASS = 8
TILE, TILE_STRIDE = 256, 192  # Pixels, as diffusers' tiled VAE has them.
BYTES_PER_PIXEL = 0.1  # Of a generated MP4. It varies severalfold with the content.
# Qwen3-VL-8B in bf16, and ViCLIP, Depth Anything and RAFT in fp32.
LABEL_DOWNLOAD_BYTES = {"judge": 17_500_000_000, "other": 2_100_000_000}

# Gradient checkpointing under --fast, from the quickest level to the leanest. A block saves
# everything, or its linear layers' and attention's results, or self-attention's, or only its input.
RECOMPUTE_LEVELS = "none", "pointwise", "linear", "all"
# Values for each token, in multiples of the hidden size and of the feed-forward size: what a
# compiled block saves for its backward pass, and what it needs besides while that pass runs.
SAVED_ACTIVATIONS = {"none": (15, 2), "pointwise": (9, 1), "linear": (2.03, 0), "all": (1, 0)}
WORKING_ACTIVATIONS = {"none": (4, 2), "pointwise": (4, 3), "linear": (12, 4), "all": (20, 2)}
# A LoRA weight, its gradient, AdamW's two moments, and a second gradient: when a pair's videos pass
# one at a time, the first one's waits for the second.
LORA_COPIES = 5


# Arithmetic. A multiply-add is two FLOP. ----------------------------------------------------------


def get_hidden_size(config: WanConfig) -> int:
    return int(config["num_attention_heads"] * config["attention_head_dim"])


def count_block_flop(
    config: WanConfig, tokens: int, text_rows: int = TEXT_ROWS
) -> tuple[int, int, int]:
    """Count a block's forward FLOP: in linear layers, self-attention and cross-attention."""
    d = get_hidden_size(config)
    linear = 2 * d * (tokens * (6 * d + 2 * config["ffn_dim"]) + 2 * text_rows * d)
    return linear, 4 * tokens * tokens * d, 4 * tokens * text_rows * d


def count_forward_flop(config: WanConfig, tokens: int) -> int:
    return int(config["num_layers"] * sum(count_block_flop(config, tokens)))


def count_row_flop(config: WanConfig, tokens: int, levels: Sequence[str], videos: int) -> float:
    """Count a training row's FLOP, without the LoRA's. A pair also runs the reference."""
    linear, self_attention, cross_attention = count_block_flop(config, tokens)
    attention = self_attention + cross_attention
    forward = linear + attention
    backward = linear + 2.5 * attention  # Fused attention recomputes its logits.
    recomputed = dict(zip(RECOMPUTE_LEVELS, (0, 0, linear + cross_attention, forward), strict=True))
    reference = forward if videos == 2 else 0
    return videos * sum(reference + forward + backward + recomputed[level] for level in levels)


def get_vae_channels(pretrained: PretrainedWan, decode: bool) -> float:
    """Return the VAE's base channels, divided by its patch size."""
    config = pretrained.vae_config
    channels = (decode and config.get("decoder_base_dim")) or config["base_dim"]
    return float(channels / (config.get("patch_size") or 1))


def count_vae_flop(
    pretrained: PretrainedWan, clip: ClipSpec, decode: bool = False, tiled: bool = False
) -> float:
    is_residual = pretrained.vae_config.get("is_residual")
    per_pixel = (1125 if is_residual else 920) if decode else 545
    overlap = (TILE / TILE_STRIDE) ** 2 if tiled else 1
    pixels = clip.frames * clip.height * clip.width
    return overlap * pixels * per_pixel * get_vae_channels(pretrained, decode) ** 2


def count_label_flop(clip: ClipSpec, candidates: int) -> float:
    """Count one prompt's labelling by the default models, from their configs."""

    def count_transformer_flop(tokens: float, weights: float, layers: float, width: int) -> float:
        return 2 * weights * tokens + 4 * tokens**2 * layers * width

    sides = clip.height, clip.width
    flow = 1.59e6 * math.prod(sides) * (256 / min(sides)) ** 2  # RAFT, at a short side of 256.
    # Depth Anything scales one side to 518 pixels, whichever changes less. A patch is 14x14.
    scale = min((518 / side for side in sides), key=lambda scale: abs(1 - scale))
    depth = count_transformer_flop(math.prod(sides) * (scale / 14) ** 2, 114e6, 12, 768)
    # Qwen3-VL reads 16 frames in steps of two. A patch is 16x16, and four patches make a token.
    steps, patches = math.ceil(min(clip.frames, 16) / 2), math.prod(sides) / 16**2
    tower = steps * count_transformer_flop(patches, 453e6, 27, 1152)
    tokens = 2 * steps * (patches / 4 + 8) + 350  # Two videos with their timestamps, and the text.
    question = count_transformer_flop(tokens, 6.95e9, 36 / 2, 4096)  # Causal attention is half.
    per_video = clip.frames * (flow + depth) + tower + 1.65e12  # The last is ViCLIP.
    return candidates * (per_video + min(candidates - 1, 3) * question)


# Memory and disk ----------------------------------------------------------------------------------


def count_transformer_parameters(config: WanConfig) -> int:
    d = get_hidden_size(config)
    blocks = config["num_layers"] * (8 * d + 2 * config["ffn_dim"]) * d
    return int(blocks + (8 * d + config["text_dim"] + config["freq_dim"]) * d)


def count_text_encoder_parameters(pretrained: PretrainedWan) -> int:
    config = pretrained.text_config
    layer = 4 * config["num_heads"] * config["d_kv"] + 3 * config["d_ff"]
    return int((config["vocab_size"] + config["num_layers"] * layer) * config["d_model"])


def count_vae_parameters(pretrained: PretrainedWan) -> int:
    config = pretrained.vae_config
    decoder = config.get("decoder_base_dim") or config["base_dim"]
    return int(5800 * config["base_dim"] ** 2 + 8200 * decoder**2)


def estimate_text_encoder_memory(pretrained: PretrainedWan, itemsize: int) -> int:
    """The encoder's largest activations are its attention logits."""
    logits = PROMPTS_PER_PASS * pretrained.text_config["num_heads"] * TEXT_ROWS**2
    return int(count_text_encoder_parameters(pretrained) * itemsize + 7 * logits)


def estimate_vae_memory(
    pretrained: PretrainedWan, clip: ClipSpec, fast: bool, decode: bool = False, tiled: bool = False
) -> int:
    """Return the VAE's peak activation bytes. It takes four frames at a time."""
    is_residual = pretrained.vae_config.get("is_residual")
    per_pixel = (157.5 if is_residual else 195) if decode else (90 if is_residual else 140)
    if fast:  # It keeps fewer intermediate values, and Wan2.1's decoder keeps them in bf16.
        per_pixel *= 0.4 if decode and not is_residual else 0.75
    area = clip.height * clip.width
    chunk = per_pixel * get_vae_channels(pretrained, decode) * (TILE**2 if tiled else area)
    return int(chunk + 12 * clip.frames * area * (4 if tiled else 2))


def estimate_fast_activations(
    levels: Sequence[str], config: WanConfig, tokens: int, itemsize: int
) -> int:
    """Return a pass's peak bytes: the work of one block, on top of what those before it save."""
    width, ffn_width = get_hidden_size(config), config["ffn_dim"]

    def count_values(multiples: tuple[float, float]) -> float:
        return float(tokens * (multiples[0] * width + multiples[1] * ffn_width))

    text = 4 * TEXT_ROWS * width
    saved = itertools.accumulate(count_values(SAVED_ACTIVATIONS[level]) + text for level in levels)
    working = (count_values(WORKING_ACTIVATIONS[level]) for level in levels)
    return int(max(map(sum, zip(saved, working, strict=True))) * itemsize)


def estimate_plain_activations(
    recompute: bool, config: WanConfig, tokens: int, itemsize: int
) -> int:
    """Return the same for diffusers' blocks, which save many values in fp32."""
    width, ffn_width, blocks = get_hidden_size(config), config["ffn_dim"], config["num_layers"]
    block = (16 * width + 2 * ffn_width) * itemsize + 16 * width
    saved = blocks * width * itemsize + block if recompute else blocks * block
    return (saved + 2 * ffn_width * itemsize) * tokens


def plan_recompute(
    requested: str, config: WanConfig, tokens: int, itemsize: int, free_bytes: int
) -> list[str]:
    """Choose a level for each block. "auto" recomputes the cheapest things until the pass fits."""
    levels = [RECOMPUTE_LEVELS[0] if requested == "auto" else requested] * config["num_layers"]
    budget = 0.9 * free_bytes - GIB  # The rest is for fragmentation and for workspaces.
    for level in RECOMPUTE_LEVELS[1:] if requested == "auto" else ():
        for index in range(len(levels)):
            if estimate_fast_activations(levels, config, tokens, itemsize) > budget:
                levels[index] = level
    return levels


def estimate_text_bytes(pretrained: PretrainedWan, prompts: Iterable[str], itemsize: int) -> int:
    """Estimate the size of the prompts' embeddings, at four characters to a token."""
    rows = sum(min(TEXT_ROWS, len(prompt) // 4 + 1) for prompt in prompts)
    return int(rows * pretrained.config["text_dim"] * itemsize)


def count_latent_bytes(pretrained: PretrainedWan, clip: ClipSpec) -> int:
    return 4 * math.prod(pretrained.get_latent_shape(clip))


def estimate_download_bytes(pretrained: PretrainedWan) -> int:
    """Estimate the download. The hub stores Wan in fp32, and the 5B's text encoder in bf16."""
    if hub.find_local_directory(pretrained.name):
        return 0
    text = count_text_encoder_parameters(pretrained) * (2 if pretrained.stride == 16 else 4)
    copies = len(pretrained.transformers) - len(pretrained.single_files)
    transformers = copies * count_transformer_parameters(pretrained.config)
    return text + 4 * (transformers + count_vae_parameters(pretrained))


# Whether a job fits, and what it costs ------------------------------------------------------------


class Gpu(NamedTuple):
    name: str
    capacity: int  # The bytes that a process can allocate.


def get_nominal_gpu(size: int) -> Gpu:
    """A GPU reports about 2% less than its nominal size, and CUDA itself takes half a GiB."""
    return Gpu(f"{'an' if size == 80 else 'a'} {size} GB GPU", int((0.98 * size - 0.5) * GIB))


def fits_in_memory(peak: int, capacity: int | None) -> bool:
    return capacity is None or peak + HEADROOM <= capacity


def find_smallest_gpu(get_peak: Callable[[int], int]) -> Gpu | None:
    """`get_peak` gives a job's peak bytes on a GPU of a given capacity."""
    gpus = map(get_nominal_gpu, GPU_SIZES)
    return next((gpu for gpu in gpus if fits_in_memory(get_peak(gpu.capacity), gpu.capacity)), None)


def select_gpu(get_peak: Callable[[int], int]) -> Gpu:
    """Return this machine's GPU or, if it has none, the smallest common one that would do."""
    if (capacity := devices.get_gpu_memory()) is not None:
        return Gpu("this GPU", capacity)
    largest = get_nominal_gpu(GPU_SIZES[-1])._replace(name="a GPU that large")
    return find_smallest_gpu(get_peak) or largest


def check_memory(
    clip: ClipSpec,
    get_peak: Callable[[int], int],
    get_min_peak: Callable[[ClipSpec, int], int] | None,
    options: list[str],
) -> None:
    """Refuse a job that cannot fit this GPU, and name the options or the GPU with which it would.

    `get_min_peak` gives a clip's peak on a GPU of a given capacity, if the `options` are used.
    """
    capacity = devices.get_gpu_memory()
    if capacity is None or fits_in_memory(get_peak(capacity), capacity):
        return
    fixes = []
    for frames in range(clip.frames, 4, -4):
        shorter = clip._replace(frames=frames)
        if get_min_peak and fits_in_memory(get_min_peak(shorter, capacity), capacity):
            fixes.append(" ".join(["with", *options, *[f"--frames {frames}"] * (shorter != clip)]))
            break
    fixes += [f"on {gpu.name}"] if (gpu := find_smallest_gpu(get_peak)) else []
    raise UserError(
        f"this needs about {(get_peak(capacity) + HEADROOM) / GIB:.1f} GiB of GPU memory, and "
        f"{capacity / GIB:.1f} GiB is free. It would fit "
        f"{' or '.join(fixes) or 'only with a smaller --model, --height or --width'}."
    )


def format_duration(seconds: float) -> str:
    for unit, length in ("days", 86400), ("hours", 3600), ("minutes", 60):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.0f} seconds" if seconds >= MIN_SECONDS else "a moment"


class CostEstimate(NamedTuple):
    flop: dict[str, float]  # By the stages of RATES.
    memory: int  # Peak bytes of tensors on each GPU.
    gpu: Gpu
    disk: int
    download: int

    @property
    def seconds(self) -> float:
        return sum(flop / RATES[stage] for stage, flop in self.flop.items())

    def add(self, other: "CostEstimate") -> "CostEstimate":
        """Return the cost of both jobs, one after the other, with the same model."""
        flop = {stage: self.flop.get(stage, 0) + other.flop.get(stage, 0) for stage in RATES}
        memory = max(self.memory, other.memory)
        return self._replace(flop=flop, memory=memory, disk=self.disk + other.disk)

    def __str__(self) -> str:
        tflop = sum(self.flop.values()) / 1e12
        count = distributed.WORLD_SIZE
        gpus = f"{count} {REFERENCE_GPU}s" if count > 1 else f"one {REFERENCE_GPU}"
        download = f", besides {self.download / 1e9:.0f} GB for the model" if self.download else ""
        seconds = self.seconds / count
        duration = "an estimated " * (seconds >= MIN_SECONDS) + format_duration(seconds)
        return (
            f"Cost: {tflop:,.{0 if tflop >= 10 else 2}f} TFLOP, {duration} on {gpus} with --fast. "
            f"Peak memory: {self.memory / GIB:.1f} GiB on {self.gpu.name}. "
            f"Disk: {self.disk / 1e9:,.1f} GB{download}."
        )


class GenerationPlanner:
    """`resident_bytes` are on the GPU besides Wan's weights, such as a LoRA's."""

    def __init__(
        self, pretrained: PretrainedWan, settings: sampling.Settings, resident_bytes: int
    ) -> None:
        self.pretrained = pretrained
        self.settings = settings
        self.clip = sampling.get_clip(settings)
        self.itemsize = DTYPES[settings["precision"]].itemsize
        self.resident_bytes = resident_bytes
        max_tokens = sampling.TOKENS_PER_PASS[devices.get_device().type]
        self.batch_size = min(64, max(1, max_tokens // pretrained.count_tokens(self.clip)))
        while self.batch_size > 1 and not self.can_decode_whole_frames():
            self.batch_size //= 2

    def estimate_peak(self, clip: ClipSpec, tiled: bool) -> int:
        """Return the peak bytes. The transformers stay on the GPU while the VAE decodes."""
        pretrained, config = self.pretrained, self.pretrained.config
        width, ffn_width = get_hidden_size(config), config["ffn_dim"]
        parameters = len(pretrained.transformers) * count_transformer_parameters(config)
        weights = parameters * self.itemsize + 4 * count_vae_parameters(pretrained)
        weights += self.resident_bytes
        per_token = 4 * width + ffn_width if self.settings["fast"] else 8 * width + 3 * ffn_width
        denoising = pretrained.count_tokens(clip) * per_token * self.itemsize
        decoding = estimate_vae_memory(pretrained, clip, self.settings["fast"], True, tiled)
        text = estimate_text_encoder_memory(pretrained, self.itemsize)
        return int(max(weights + self.batch_size * max(denoising, decoding), text))

    def can_decode_whole_frames(self) -> bool:
        peak = self.estimate_peak(self.clip, tiled=False) + CUDNN_WORKSPACE
        return fits_in_memory(peak, devices.get_gpu_memory())

    def select_tiling(self, requested: bool | None, was_tiled: bool) -> bool:
        if requested is not None:
            return requested
        tiled_peak = self.estimate_peak(self.clip, tiled=True)
        saves_memory = tiled_peak < self.estimate_peak(self.clip, tiled=False)
        return was_tiled or (saves_memory and not self.can_decode_whole_frames())

    def estimate_cost(self, prompts: Sequence[str], tiled: bool) -> CostEstimate:
        """Estimate the cost of one video for each of the prompts."""
        pretrained, settings, clip = self.pretrained, self.settings, self.clip
        gpu = select_gpu(lambda _: self.estimate_peak(clip, tiled=True))
        is_too_small = gpu.capacity < self.estimate_peak(clip, tiled) + CUDNN_WORKSPACE
        tiled |= is_too_small and devices.get_gpu_memory() is None  # That GPU would choose tiles.
        guided_steps = sampling.count_guided_steps(settings) if settings["guidance"] > 1 else 0
        passes = len(prompts) * (settings["sampling_steps"] + guided_steps)
        flop = {
            "sample": passes * count_forward_flop(pretrained.config, pretrained.count_tokens(clip)),
            "decode": len(prompts) * count_vae_flop(pretrained, clip, decode=True, tiled=tiled),
        }
        disk = int(len(prompts) * BYTES_PER_PIXEL * clip.frames * clip.height * clip.width)
        disk += estimate_text_bytes(pretrained, set(prompts), self.itemsize)
        download = estimate_download_bytes(pretrained)
        return CostEstimate(flop, self.estimate_peak(clip, tiled), gpu, disk, download)

    def check_fit(self, tiled: bool, suggest_options: bool = True) -> None:
        """Refuse a job that cannot fit this GPU."""

        def get_min_peak(clip: ClipSpec, _: int) -> int:
            return self.estimate_peak(clip, tiled=True)

        peak = self.estimate_peak(self.clip, tiled)
        options = [] if tiled else ["--tiled-vae True"]
        check_memory(self.clip, lambda _: peak, get_min_peak if suggest_options else None, options)


class TrainingSettings(Protocol):
    """The fields of the trainer's Config that its cost depends on."""

    @property
    def objective(self) -> str: ...
    @property
    def precision(self) -> str: ...
    @property
    def batch_size(self) -> int: ...
    @property
    def fast(self) -> bool: ...
    @property
    def recompute(self) -> str: ...


class RemainingWork(NamedTuple):
    steps: int
    saves: int
    validation_rows: int  # At each save.
    video_count: int  # To encode.
    prompts: set[str]


class TrainingPlanner:
    """With `splits_pairs`, a pair's videos pass through the model one at a time."""

    def __init__(
        self,
        cfg: TrainingSettings,
        pretrained: PretrainedWan,
        weights: Mapping[str, Tensor],
        init: Mapping[str, Tensor],
        splits_pairs: bool,
    ) -> None:
        self.cfg = cfg
        self.pretrained = pretrained
        self.splits_pairs = splits_pairs
        self.videos_per_row = 1 if cfg.objective == "sft" else 2
        self.itemsize = DTYPES[cfg.precision].itemsize
        self.trained_size = sum(weight.numel() for weight in weights.values())
        self.frozen_size = sum(weight.numel() for weight in init.values())
        # What the LoRAs and the optimiser keep on the GPU between steps.
        self.adapter_bytes = self.frozen_size * self.itemsize + 4 * 3 * self.trained_size

    def plan_step(
        self, clip: ClipSpec, capacity: int, fast: bool, recompute: str
    ) -> tuple[list[str], int]:
        """Return each block's recompute level, and the run's peak bytes on a GPU of this size."""
        pretrained, config = self.pretrained, self.pretrained.config
        tokens = pretrained.count_tokens(clip) * self.videos_per_row
        if tokens <= TOKENS_PER_PASS:
            rows = math.ceil(self.cfg.batch_size / distributed.WORLD_SIZE)
            tokens *= min(rows, TOKENS_PER_PASS // tokens)
        elif fast and (self.splits_pairs or not self.cfg.fast):
            tokens //= self.videos_per_row
        weights = (count_transformer_parameters(config) + self.frozen_size) * self.itemsize
        weights += 4 * LORA_COPIES * self.trained_size
        if fast:
            levels = plan_recompute(recompute, config, tokens, self.itemsize, capacity - weights)
            activations = estimate_fast_activations(levels, config, tokens, self.itemsize)
        else:
            levels = ["none" if recompute == "none" else "all"] * config["num_layers"]
            activations = estimate_plain_activations("all" in levels, config, tokens, self.itemsize)
        text = estimate_text_encoder_memory(pretrained, self.itemsize)
        vae = 4 * count_vae_parameters(pretrained) + estimate_vae_memory(pretrained, clip, fast)
        return levels, max(weights + activations, text, vae)

    def estimate_peak(self, clip: ClipSpec, capacity: int) -> int:
        return self.plan_step(clip, capacity, self.cfg.fast, self.cfg.recompute)[1]

    def estimate_cost(self, clip: ClipSpec, work: RemainingWork) -> CostEstimate:
        """Estimate the cost of the work, with full-length videos and an empty cache."""
        cfg, pretrained, videos = self.cfg, self.pretrained, self.videos_per_row
        gpu = select_gpu(lambda capacity: self.estimate_peak(clip, capacity))
        levels, peak = self.plan_step(clip, gpu.capacity, cfg.fast, cfg.recompute)
        shape = pretrained.config, pretrained.count_tokens(clip)
        training = work.steps * cfg.batch_size * count_row_flop(*shape, levels, videos)
        validation = work.saves * work.validation_rows * videos**2 * count_forward_flop(*shape)
        encoding = work.video_count * count_vae_flop(pretrained, clip)
        disk = work.video_count * count_latent_bytes(pretrained, clip)
        disk += estimate_text_bytes(pretrained, work.prompts, self.itemsize)
        disk += 4 * (work.saves + 1) * (self.trained_size + self.frozen_size)
        disk += 4 * 3 * self.trained_size
        flop = {"train": training + validation, "encode": encoding}
        return CostEstimate(flop, peak, gpu, disk, estimate_download_bytes(pretrained))

    def check_fit(self, clip: ClipSpec) -> None:
        def get_min_peak(clip: ClipSpec, capacity: int) -> int:
            return self.plan_step(clip, capacity, True, "auto")[1]

        options = [] if self.cfg.fast else ["--fast"]
        options += [] if self.cfg.recompute == "auto" else ["--recompute auto"]
        check_memory(clip, functools.partial(self.estimate_peak, clip), get_min_peak, options)


# A round of generating, labelling and training ----------------------------------------------------


class RoundSpec(NamedTuple):
    clip: ClipSpec
    prompts: int
    candidates: int
    pairs: int  # Drawn over all steps.
    sampling_steps: int | None = None
    guidance_reuse: float = 0.0


def estimate_training_seconds(
    pretrained: PretrainedWan, clip: ClipSpec, rows: int, videos_per_row: int, video_count: int
) -> float:
    """Estimate encoding and training, with nothing recomputed."""
    config, tokens = pretrained.config, pretrained.count_tokens(clip)
    flop = rows * count_row_flop(config, tokens, ["none"] * config["num_layers"], videos_per_row)
    return flop / RATES["train"] + video_count * count_vae_flop(pretrained, clip) / RATES["encode"]


def estimate_sft_seconds(pretrained: PretrainedWan, clip: ClipSpec, clip_count: int) -> float:
    return estimate_training_seconds(pretrained, clip, clip_count, 1, clip_count)


def estimate_round_sampling(pretrained: PretrainedWan, spec: RoundSpec) -> CostEstimate:
    config = sampling.GenerationConfig(
        sampling_steps=spec.sampling_steps,
        guidance_reuse=spec.guidance_reuse,
        **spec.clip._asdict(),
    )
    settings = sampling.resolve_sampling_config(config, pretrained, {})
    planner = GenerationPlanner(pretrained, settings, resident_bytes=0)
    return planner.estimate_cost([""] * spec.prompts * spec.candidates, tiled=False)


def count_encoded_videos(spec: RoundSpec) -> int:
    """Only the videos of pairs that are drawn are encoded."""
    return min(spec.prompts * spec.candidates, 2 * spec.pairs)


def estimate_round_seconds(pretrained: PretrainedWan, spec: RoundSpec) -> dict[str, float]:
    """Return each stage's seconds on one REFERENCE_GPU, with the default labelling models."""
    video_count = count_encoded_videos(spec)
    return {
        "generate": estimate_round_sampling(pretrained, spec).seconds,
        "label": spec.prompts * count_label_flop(spec.clip, spec.candidates) / RATES["label"],
        "train": estimate_training_seconds(pretrained, spec.clip, spec.pairs, 2, video_count),
    }


def estimate_round_disk(pretrained: PretrainedWan, spec: RoundSpec) -> int:
    latents = count_encoded_videos(spec) * count_latent_bytes(pretrained, spec.clip)
    return estimate_round_sampling(pretrained, spec).disk + latents
