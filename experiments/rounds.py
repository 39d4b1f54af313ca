"""Run a recipe of one or more rounds on miniwan with the real commands, and count its FLOP."""

import functools
import math
import random
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode

import pce_min
from experiments import trials
from miniwan import demo, world
from psdpo_kit import cost, wan
from psdpo_kit.core import manifest, provenance
from psdpo_kit.wan.generation import draw_prompts
from psdpo_kit.wan.sampling import GenerationConfig, count_guided_steps

BATCH_SIZE = 16  # Pairs.
TEXT_ROWS = 16  # --fast attends to a prompt's tokens, and to one row for all of its padding.


class Round(NamedTuple):
    """Generate, label and train. The previous round's LoRA samples, and is the reference."""

    prompts: int
    steps: int
    beta: float
    lr: float
    shift: float  # Of the noise levels in training.
    size: int = world.SIZE
    candidates: int = 2
    sampling_steps: int = 10
    sft_weight: float = 0.0
    guidance_reuse: float = 0.0


Recipe = Sequence[Round]


def add_judge_noise(pairs: Path, accuracy: float, seed: int) -> Path:
    """Lower the judge's accuracy. Its error on a video is the same in all of that video's pairs."""
    if accuracy == 1:
        return pairs
    margin = math.sqrt(2) * statistics.NormalDist().inv_cdf(accuracy)

    def draw_error(video: Path) -> float:
        return random.Random(provenance.derive_seed(seed, video.name)).gauss(0, 1)

    return trials.swap_labels(pairs, accuracy, lambda a, b: draw_error(b) - draw_error(a) > margin)


@functools.cache
def count_video_flop(size: int) -> tuple[float, float, float, float]:
    """Count one video's forward pass, training passes, decoding and encoding."""
    pretrained = wan.PretrainedWan("miniwan")
    tokens = pretrained.count_tokens(pretrained.native_clip._replace(height=size, width=size))
    linear, *attention = cost.count_block_flop(pretrained.config, tokens, TEXT_ROWS)
    blocks = pretrained.config["num_layers"]
    forward = blocks * (linear + sum(attention))
    backward = blocks * (linear + 2.5 * sum(attention))
    vae = pretrained.load_component("vae", torch.float32)
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        latents = vae.encode(torch.zeros(1, 3, world.FRAMES, size, size, device=vae.device))
        encode = counter.get_total_flops()
        vae.decode(latents.latent_dist.mean)
    return forward, 2 * forward + backward, counter.get_total_flops() - encode, encode


def count_round_flop(spec: Round, pairs: Path) -> float:
    forward, train, decode, encode = count_video_flop(spec.size)
    sampling_passes = spec.sampling_steps + count_guided_steps(spec._asdict())
    sampling = spec.prompts * spec.candidates * (sampling_passes * forward + decode)
    videos = {path for row in manifest.read_manifest(pairs, manifest.PAIRS) for path in row.videos}
    training_passes = spec.steps * BATCH_SIZE * 2
    return sampling + min(len(videos), training_passes) * encode + training_passes * train


def train_recipe(
    seed: int, directory: Path, recipe: Recipe, accuracy: float, fast: bool
) -> tuple[Path | None, float]:
    """Return the last round's LoRA, and the FLOP of all rounds. Recipes share their prefixes."""
    if not recipe:
        return None, 0.0
    *earlier, spec = recipe
    lora, flop = train_recipe(seed, directory, earlier, accuracy, fast)
    out = directory / f"run-{provenance.hash_values(recipe, accuracy)[:8]}"

    def run_round() -> float:
        round_seed = seed + 1000 * len(earlier)
        common: dict = {"height": spec.size, "width": spec.size, "fast": fast}
        options: dict = {
            "sampling_steps": spec.sampling_steps,
            "guidance_reuse": spec.guidance_reuse,
        }
        sampling = GenerationConfig("miniwan", lora, round_seed, **options, **common)
        key = provenance.hash_values(lora and lora.parent.name, spec.size, spec.candidates, options)
        prompts = draw_prompts(world.TRAIN_PROMPTS, spec.prompts, round_seed)
        candidates = directory / f"candidates-{key[:8]}"
        pairs = demo.make_pairs(pce_min, sampling, prompts, spec.candidates, candidates)
        pairs = add_judge_noise(pairs, accuracy, round_seed)
        settings = {"steps": spec.steps, "beta": spec.beta, "lr": spec.lr, "shift": spec.shift}
        settings |= {"sft_weight": spec.sft_weight, "batch_size": BATCH_SIZE}
        trials.train_lora(pairs, out, round_seed, settings | common | {"init_lora": lora})
        return count_round_flop(spec, pairs)

    return out / "lora.safetensors", flop + trials.load_or_compute(out / "flop.json", run_round)


def run_recipe(
    seed: int, directory: Path, recipe: Recipe, accuracy: float = 1.0, fast: bool = True
) -> trials.Result:
    """Train a recipe, and score it at full size. An empty recipe is the base model."""
    lora, flop = train_recipe(seed, directory, recipe, accuracy, fast)
    cfg = GenerationConfig("miniwan", lora, seed, fast=fast)
    path = (lora.parent if lora else directory) / "evaluation.json"
    return trials.load_or_compute(path, lambda: trials.evaluate_model(cfg)) | {"TFLOP": flop / 1e12}
