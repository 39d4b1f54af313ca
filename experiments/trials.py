"""What the miniwan experiments share: run the real trainer, score the result, and compare seeds."""

import contextlib
import math
import multiprocessing
import os
import statistics
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

import fast
import psdpo_min
from miniwan import scoring, world
from psdpo_kit.core import manifest, stats, storage
from psdpo_kit.wan.sampling import GenerationConfig

Result = dict[str, float]
Seeds = Sequence[dict[str, Result]]  # For each seed, each arm's result.

METRICS = "physics", "semantics", "motion", "diversity"  # In the order of scoring.Scores.
NOISY_ACCURACY = 0.76  # The paper's judge agrees with people this often.


def train_lora(data: Path, out: Path, seed: int, settings: dict[str, Any]) -> Path:
    # A diverged arm is scored like any other.
    settings = {"fast": True, "max_error_ratio": math.inf} | settings
    cfg = psdpo_min.Config(model="miniwan", data=data, out=out, seed=seed, **settings)
    return psdpo_min.train(cfg)


def evaluate_model(cfg: GenerationConfig, noise_scale: float = 1.0) -> Result:
    """Score four videos of every held-out prompt."""
    clips = scoring.sample_clips(cfg, world.TEST_PROMPTS, fast.load_sampling_backend, noise_scale)
    scores = scoring.score_clips(clips, world.TEST_PROMPTS)
    return {name: float(np.asarray(x).mean()) for name, x in zip(METRICS, scores, strict=True)}


def swap_labels(pairs: Path, accuracy: float, is_wrong: Callable[[Path, Path], bool]) -> Path:
    """Copy a manifest as a worse judge would label it. A swapped video keeps its score."""
    rows = []
    for row in manifest.read_manifest(pairs, manifest.PAIRS):
        order = slice(None, None, -1 if is_wrong(*row.videos) else 1)
        values = row.prompt, *row.videos[order], *row.scores[order]
        rows.append(dict(zip(["prompt", *manifest.PAIRS, *manifest.SCORES], values, strict=True)))
    manifest.write_manifest(path := pairs.with_name(f"pairs-{accuracy}.jsonl"), rows)
    return path


def load_or_compute(path: Path, compute: Callable[[], Any]) -> Any:
    """Cache a result in a JSON file, so that an interrupted experiment resumes."""
    if not path.exists():
        storage.write_json(path, compute())
    return storage.read_json(path)


def run_silently(function: Callable[..., Any], *arguments: Any) -> Any:
    torch.set_num_threads(1)
    with (
        open(os.devnull, "w") as null,
        contextlib.redirect_stdout(null),
        contextlib.redirect_stderr(null),
    ):
        return function(*arguments)


def map_parallel(
    function: Callable[..., Any], jobs: Iterable[Sequence[Any]], workers: int
) -> list[Any]:
    """Call `function` with each job's arguments, in `workers` single-threaded processes."""
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        futures = [pool.submit(run_silently, function, *job) for job in jobs]
        return [future.result() for future in futures]


def compute_mean(seeds: Seeds, arm: str, key: str) -> float:
    return statistics.fmean(seed[arm][key] for seed in seeds)


def estimate_change(seeds: Seeds, arm: str, baseline: str, key: str) -> stats.ConfidenceInterval:
    """Pair two arms by seed. Within a seed they share the prompts and the evaluation's noise."""
    return stats.estimate_mean_student_t([seed[arm][key] - seed[baseline][key] for seed in seeds])


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])
