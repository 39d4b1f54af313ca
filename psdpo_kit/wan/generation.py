"""Fill a directory with generated videos, record how they were made, and resume after a kill."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from psdpo_kit import cost, migrations, wan
from psdpo_kit.core import console, devices, distributed, manifest, provenance, storage, video
from psdpo_kit.core.errors import require
from psdpo_kit.wan import cache, lora, sampling
from psdpo_kit.wan.sampling import AcceleratorFactory, GenerationConfig, Settings

RECORD_NAME = "generation.json"
MAX_VIDEOS = 1_000_000  # In one directory.
# These may change when a directory resumes, or else are compared by their contents.
RESUMABLE_SETTINGS = (
    "fast", "tiled_vae", "model", "transformer", "transformer_low", "lora", "lora_low",
)  # fmt: skip


class GenerationRequest(NamedTuple):
    prompt: str
    seed: int
    path: Path


def read_generation_record(directory: Path) -> Settings:
    """Return the settings that a directory's videos were generated with, if it records them."""
    path = directory / RECORD_NAME
    return migrations.migrate_generation_record(storage.read_record(path)) if path.exists() else {}


def read_resume_settings(directory: Path, requests: Sequence[GenerationRequest]) -> Settings:
    """Return the settings of the videos that the directory already has, or {} if it has none."""
    ignores_case = (directory / storage.LOCK_NAME.upper()).exists()  # The lock is held.
    names = {request.path.name.casefold() for request in requests}
    problem = f"some names differ only in case, which the file system of {directory} ignores."
    require(not ignores_case or len(names) == len(requests), problem)
    record = read_generation_record(directory)  # This refuses another program's generation.json.
    if not any(directory.glob("videos/*.mp4")):
        return {}
    require(record, f"{directory} holds other videos. Choose a new --out.")
    return record


def check_resume(directory: Path, stored: Settings, current: Settings) -> None:
    if stored:
        provenance.check_same_settings(directory, stored, current, RESUMABLE_SETTINGS)


def generate_videos(
    config: GenerationConfig,
    requests: Sequence[GenerationRequest],
    directory: Path,
    load_accelerator: AcceleratorFactory,
    preset: Settings | None = None,
    notes: Settings | None = None,
    manifests: Mapping[str, list[manifest.Record]] | None = None,
) -> None:
    """Record the settings, `notes` and `manifests`, and then write the videos that are missing."""
    devices.select_device(config.device)
    pretrained = wan.PretrainedWan(config.model, config.transformer, config.transformer_low)
    settings = sampling.resolve_sampling_config(config, pretrained, preset or {}) | (notes or {})
    devices.check_precision(settings["precision"])
    loras = sampling.load_loras(config, pretrained)
    lora_size = sum(x.numel() for state_dict in loras.values() for x in state_dict.values())
    finished_message = f"{directory} has its {len(requests):,} videos."

    with contextlib.nullcontext() if config.dry_run else storage.lock_directory(directory):
        stored = read_resume_settings(directory, requests)
        settings |= migrations.find_superseded_defaults(stored, vars(config), pretrained)
        check_resume(directory, stored, settings)
        lora_bytes = lora_size * wan.DTYPES[settings["precision"]].itemsize
        planner = cost.GenerationPlanner(pretrained, settings, lora_bytes)
        # GPUs can differ in free memory, and all processes must shard the same batches.
        planner.batch_size = min(distributed.all_gather_items([planner.batch_size]))
        # Batches are fixed beforehand, so that rounding does not depend on where a run was killed.
        batches = itertools.batched(requests, planner.batch_size)
        pending = [batch for batch in batches if not all(x.path.exists() for x in batch)]
        was_tiled = stored.get("tiled_vae", False)
        is_tiled = bool(pending) and planner.select_tiling(config.tiled_vae, was_tiled)
        settings["tiled_vae"] = any(distributed.all_gather_items([is_tiled]))
        if pending:
            if stored and settings["tiled_vae"] != was_tiled:
                mode = "whole" if was_tiled else "in tiles"
                console.log_info(f"The remaining videos are decoded {mode}.")
            prompts = [request.prompt for batch in pending for request in batch]
            if reused := len(requests) - len(prompts):
                console.log_info(f"Reusing {reused:,} of {len(requests):,} videos in {directory}")
            console.log_info(str(planner.estimate_cost(prompts, settings["tiled_vae"])))
            planner.check_fit(settings["tiled_vae"])
        if config.dry_run:
            if not pending:
                console.log_info(finished_message)
            return

        contents = {
            directory / name: manifest.serialize_manifest(rows, directory / name)
            for name, rows in (manifests or {}).items()
        }
        ledger = storage.OutputLedger(directory / storage.LEDGER_NAME)
        if (directory / RECORD_NAME).exists():
            migrations.adopt_format_1_manifests(ledger, contents)
        distributed.barrier()
        ledger.check(*contents)
        accelerate = load_accelerator(pretrained) if config.fast and pending else None
        digests = {
            "model_digest": pretrained.digests,
            "lora_digest": config.lora and lora.hash_lora(config.lora),
            "lora_low_digest": config.lora_low and lora.hash_lora(config.lora_low),
        }
        check_resume(directory, migrations.migrate_model_digests(stored, pretrained), digests)
        any_tiled = was_tiled or settings["tiled_vae"]
        storage.write_record(directory / RECORD_NAME, settings | digests | {"tiled_vae": any_tiled})
        for path, content in contents.items():
            ledger.write(path, content)
        if pending:
            write_videos(pretrained, loras, settings, pending, directory, accelerate)
        console.log_info(finished_message)


def write_videos(
    pretrained: wan.PretrainedWan,
    loras: Mapping[str, lora.LoraStateDict],
    settings: Settings,
    batches: Sequence[Sequence[GenerationRequest]],
    directory: Path,
    accelerate: sampling.Accelerator | None,
) -> None:
    """Generate this process's shard of the batches. Files are written while sampling goes on."""
    text_cache = cache.TensorCache(directory / cache.CACHE_NAME)
    negative = settings["negative_prompt"]
    prompts = [negative, *(request.prompt for batch in batches for request in batch)]
    keys = text_cache.encode_prompts(pretrained, prompts, wan.DTYPES[settings["precision"]])
    shard = distributed.shard_items(batches)

    def sample_videos() -> Iterator[tuple[Path, np.ndarray]]:
        transformers = sampling.load_transformers(pretrained, loras, settings["precision"])
        sampler = sampling.Sampler(pretrained, transformers, settings, accelerate)
        for batch in shard:
            prompts, seeds, paths = zip(*batch, strict=True)
            texts = [text_cache[keys[prompt]] for prompt in prompts]
            yield from zip(paths, sampler(texts, text_cache[keys[negative]], seeds), strict=True)

    def save_video(item: tuple[Path, np.ndarray]) -> None:
        path, frames = item
        if not path.exists():
            video.write_video(path, frames, settings["fps"])

    if shard:
        total = sum(map(len, shard))
        videos = console.create_progress_bar(sample_videos(), "generate", total, unit="video")
        list(distributed.prefetch_map(save_video, videos, distributed.get_worker_count()))
    distributed.barrier()


def build_requests(
    prompts: Sequence[str], videos_per_prompt: int, seed: int, directory: Path
) -> list[GenerationRequest]:
    """Name each video by its prompt and seed, so that editing the list leaves none stale."""
    total = len(prompts) * videos_per_prompt
    require(total <= MAX_VIDEOS, f"{total:,} videos is over the limit of {MAX_VIDEOS:,}.")
    requests = []
    counts = Counter[str]()
    for prompt in prompts:
        for index in range(counts[prompt], counts[prompt] + videos_per_prompt):
            path = directory / f"{provenance.hash_values(prompt, seed)[:16]}-{index}.mp4"
            video_seed = provenance.derive_seed(seed, prompt, index)
            requests.append(GenerationRequest(prompt, video_seed, path))
        counts[prompt] += videos_per_prompt
    return requests


def draw_prompts(prompts: Sequence[str], count: int | None, seed: int) -> list[str]:
    """Return `count` prompts in a seeded order. A larger count begins with the same ones."""
    if count is None:
        return list(prompts)
    require(0 < count <= MAX_VIDEOS, f"--count={count} must be from 1 to {MAX_VIDEOS:,}.")
    shuffled = sorted(prompts, key=lambda prompt: provenance.derive_seed("draw", seed, prompt))
    return list(itertools.islice(itertools.cycle(shuffled), count))


def generate_candidates(
    config: GenerationConfig,
    prompts: Sequence[str],
    candidate_count: int,
    directory: Path,
    load_accelerator: AcceleratorFactory,
) -> Path:
    """Generate `candidate_count` videos for every prompt, and return their manifest's path."""
    require(candidate_count > 1, f"--candidates={candidate_count} must be at least 2.")
    requests = build_requests(prompts, candidate_count, config.seed, directory / "videos")
    rows = [
        {"prompt": group[0].prompt, "videos": [request.path for request in group]}
        for group in itertools.batched(requests, candidate_count)
    ]
    name, preset = "candidates.jsonl", sampling.WAN_NEGATIVE
    generate_videos(config, requests, directory, load_accelerator, preset, manifests={name: rows})
    return directory / name
