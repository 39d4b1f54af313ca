"""Score a miniwan model on the held-out prompts, or score video files, with the oracles."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from miniwan import oracles, world
from psdpo_kit import wan
from psdpo_kit.core import console, distributed, provenance, video
from psdpo_kit.core.errors import require
from psdpo_kit.core.video import ClipSpec
from psdpo_kit.wan import sampling

JUDGE = "miniwan's oracles"  # scores.json records this, so other judges' scores are not mixed in.
VIDEOS_PER_PROMPT = 4


def score_files(paths: Sequence[Path], prompts: Sequence[str], clip: ClipSpec) -> np.ndarray:
    """Return each video's physics and semantics, (N, 2)."""

    def read_clips(batch_paths: Sequence[Path]) -> Tensor:
        clips = [video.read_video(path, clip) for path in batch_paths]
        for path, frames in zip(batch_paths, clips, strict=True):
            require(len(frames) == world.FRAMES, f"{path} does not have {world.FRAMES} frames.")
        return torch.from_numpy(np.stack(clips))

    scores = []
    batches = distributed.prefetch_map(read_clips, itertools.batched(paths, 128))
    with console.create_progress_bar(None, "score", len(paths), unit="video") as bar:
        for clips, batch_prompts in zip(batches, itertools.batched(prompts, 128), strict=True):
            physics = oracles.score_physics(clips)
            scores.append(torch.stack([physics, oracles.score_semantics(clips, batch_prompts)], 1))
            bar.update(len(clips))
    return torch.cat(scores).numpy()


class Scores(NamedTuple):
    """The first three hold a mean for each prompt."""

    physics: np.ndarray  # The fraction of physically plausible videos.
    semantics: np.ndarray
    motion: np.ndarray  # The object's speed while it is visible, in units per frame.
    diversity: float  # The standard deviation of a prompt's plausible tracks, in units.


def score_clips(clips: Tensor, prompts: Sequence[str]) -> Scores:
    """Score VIDEOS_PER_PROMPT consecutive clips for every prompt."""
    detection = oracles.detect_object(clips)
    plausible = oracles.score_physics(clips).view(-1, VIDEOS_PER_PROMPT)
    clip_prompts = [prompt for prompt in prompts for _ in range(VIDEOS_PER_PROMPT)]
    semantics = oracles.score_semantics(clips, clip_prompts)
    visible = (detection.area[:, 1:] > 10) & (detection.area[:, :-1] > 10)
    speed = torch.hypot(detection.x.diff(), detection.y.diff())
    motion = (speed * visible).sum(1) / visible.sum(1).clamp(min=1)

    # The variance within each prompt, pooled over those that have two plausible videos or more.
    tracks = torch.stack([detection.x, detection.y], 2).view(*plausible.shape, world.FRAMES, 2)
    mask = plausible[..., None, None]
    counts = plausible.sum(1)
    centres = (mask * tracks).sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp(min=1)
    squares = (mask * (tracks - centres).square()).sum() / world.FRAMES
    diversity = (squares / (counts - 1).clamp(min=0).sum()).sqrt().item()
    by_prompt = torch.stack([plausible.flatten(), semantics, motion]).view(3, *plausible.shape)
    means = by_prompt.mean(2).numpy()
    return Scores(means[0], means[1], means[2], diversity)


def sample_clips(
    config: sampling.GenerationConfig,
    prompts: Sequence[str],
    load_accelerator: sampling.AcceleratorFactory,
    noise_scale: float = 1.0,
) -> Tensor:
    """Generate each prompt's clips in memory. Their seeds do not depend on the model.

    A `noise_scale` under 1 shrinks the starting noise. That raises physics with no training, at
    a cost in diversity, so it is the control that a trained model has to beat.
    """
    pretrained = wan.PretrainedWan(config.model)
    settings = sampling.resolve_sampling_config(config, pretrained, {})
    encode = pretrained.load_text_encoder(wan.DTYPES[settings["precision"]])
    negative, *texts = encode([settings["negative_prompt"], *prompts])
    loras = sampling.load_loras(config, pretrained)
    accelerate = load_accelerator(pretrained) if config.fast else None
    transformers = sampling.load_transformers(pretrained, loras, settings["precision"])
    sampler = sampling.Sampler(pretrained, transformers, settings, accelerate)
    requests = [
        (text, provenance.derive_seed(config.seed, prompt, index))
        for prompt, text in zip(prompts, texts, strict=True)
        for index in range(VIDEOS_PER_PROMPT)
    ]
    clips = []
    for batch in itertools.batched(requests, 48):
        batch_texts, seeds = zip(*batch, strict=True)
        latents = sampler.denoise(noise_scale * sampler.draw_noise(seeds), batch_texts, negative)
        clips.append(torch.from_numpy(sampler.decode_latents(latents)))
    return torch.cat(clips)
