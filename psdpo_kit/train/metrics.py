"""Monitoring a run: reductions over processes, logs, trackers, samples and the divergence check."""

import contextlib
import itertools
import logging
import math
import statistics
import sys
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from psdpo_kit import cost
from psdpo_kit.core import console, devices, distributed, manifest, provenance, storage, video
from psdpo_kit.core.errors import UserError, format_option
from psdpo_kit.train import checkpointing
from psdpo_kit.train.checkpointing import TRAIN_LOG, VALIDATION_LOG, Run
from psdpo_kit.train.config import BaseConfig
from psdpo_kit.train.data import Batch, Dataset, EncodedDataset, collate, resolve_sample_settings
from psdpo_kit.wan import generation, lora, sampling

DISPLAYED_METRICS = "loss", "accuracy"
SMOOTHING_STEPS = 20  # The progress bar shows a moving average over about this many steps.
PROBE_COUNT = 16  # The divergence check uses this many rows, each at another noise level.
SFT_CHECK_INTERVAL = 50  # Steps. SFT computes no reference error that could prompt a check.
# By default wandb uploads the command line, the working directory, the git state and the console.
WANDB_SETTINGS = {
    "x_disable_meta": True,
    "x_save_requirements": False,
    "disable_git": True,
    "disable_code": True,
    "console": "off",
}


class ExampleFactory[B](Protocol):
    """The script's `make_example`, with its dataset bound."""

    def __call__(self, index: int, shift: float, seed: int, quantile: float | None = None) -> B: ...


def all_reduce_gradients(weights: Sequence[Tensor]) -> list[Tensor]:
    """Sum the gradients over the processes, and return them. A process with no rows adds zeros."""
    local_indices = [index for index, weight in enumerate(weights) if weight.grad is not None]
    gradients = []
    for index in sorted(set(distributed.all_gather_items(local_indices))):
        gradient = weights[index].grad
        if gradient is None:
            gradient = weights[index].grad = torch.zeros_like(weights[index])
        gradients.append(gradient)
    distributed.all_reduce_sum(gradients)
    return gradients


def average_metrics(outputs: Sequence[Mapping[str, Tensor]], row_count: int) -> dict[str, float]:
    """Return the means of per-row metrics over all processes, with one copy to the host."""
    sums = [torch.stack(list(output.values())).detach().sum(1) / row_count for output in outputs]
    local = zip(outputs[0], torch.stack(sums).sum(0).tolist(), strict=True) if outputs else ()
    means: dict[str, float] = defaultdict(float)
    for name, value in distributed.all_gather_items(list(local)):
        means[name] += value
    return dict(means)


def load_validation_batches[B: Batch](
    cfg: BaseConfig, data: Dataset, make_example: ExampleFactory[B]
) -> Iterator[B]:
    """Yield this process's validation rows, with the same noise at every step and in every run."""
    shard = distributed.shard_items(range(data.train_count, len(data.rows)))
    for indices in itertools.batched(shard, cfg.batch_size):
        seeds = {x: provenance.derive_seed("val", x - data.train_count) for x in indices}
        yield from collate(make_example(x, data.pretrained.shift, seeds[x]) for x in indices)


def load_probe_batches[B: Batch](
    data: EncodedDataset, make_example: ExampleFactory[B], shift: float
) -> list[B]:
    """Return this process's shard of PROBE_COUNT training winners, at even quantiles of σ."""
    indices = [index for index in data.videos if index < data.train_count]
    examples = []
    for probe in distributed.shard_items(range(PROBE_COUNT)):
        index = indices[probe * len(indices) // PROBE_COUNT]
        seed = provenance.derive_seed("probe", probe)
        example = make_example(index, shift, seed, (probe + 0.5) / PROBE_COUNT)
        examples.append(example._replace(latents=example.latents[:, :1]))
    return collate(examples)


def suspects_divergence(cfg: BaseConfig, step: int, metrics: Mapping[str, float]) -> bool:
    """Return whether a step's own errors, which are free and noisy, call for `check_divergence`."""
    if {"error_chosen", "ref_error_chosen"} <= metrics.keys():
        return metrics["error_chosen"] > cfg.max_error_ratio * metrics["ref_error_chosen"]
    return step % SFT_CHECK_INTERVAL == 0


def check_divergence(cfg: BaseConfig, step: int, errors: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Compare the probe batches' (error, ref_error) with --max-error-ratio, over all processes."""
    outputs = [{"policy": error[:, 0], "reference": ref_error[:, 0]} for error, ref_error in errors]
    means = average_metrics(outputs, PROBE_COUNT)
    ratio = means["policy"] / max(means["reference"], sys.float_info.min)
    if not ratio <= cfg.max_error_ratio:  # This also catches NaN.
        path = cfg.out / checkpointing.LATEST_LORA
        kept = f"{path} is the last LoRA that passed" if path.exists() else "No LoRA was exported"
        raise UserError(
            f"training diverged: at step {step}, the model's error is {ratio:.2f} times the "
            f"reference's, and --max-error-ratio={cfg.max_error_ratio:g}. {kept}. Start a new run "
            "with a lower --lr or a higher --beta, or raise --max-error-ratio to continue."
        )


def log_summary(cfg: BaseConfig, data: Dataset, pair_weights: Tensor) -> None:
    """Log the model's defaults that are in use, and the training rows' statistics."""
    defaults = data.pretrained.training_defaults.items()
    if used := [f"{format_option(name)} {x}" for name, x in defaults if vars(cfg)[name] == x]:
        console.log_info(f"Defaults of {cfg.model}: {' '.join(used)}")
    noun = "clips" if cfg.objective == "sft" else "pairs"
    epochs = (cfg.steps or 0) * cfg.batch_size / data.train_count
    summary = f"{data.train_count:,} {noun}, {epochs:.2f} epochs"
    conflicts = torch.tensor(data.get_column("delta_s")) < 0
    if any(row.scores for row in data.rows):
        summary += f", {conflicts.float().mean():.1%} in conflict"
    if conflicts.any():  # This is E_conf[W], the factor in Proposition 3.1.
        summary += f" with mean W {pair_weights[conflicts].mean():.3f}"
    if cfg.switch_step:
        summary += f". Stage one is {cfg.switch_step:,} of {cfg.steps:,} steps"
    if (idle_count := distributed.WORLD_SIZE - cfg.batch_size) > 0:
        summary += f". With --batch-size={cfg.batch_size}, {idle_count} processes train on no rows"
    console.log_info(f"{summary}.")


def start_tracker(run: Run[Any]) -> Any:
    """Start accelerate's tracker for --tracker."""
    from accelerate import tracking

    out = run.cfg.out
    if run.cfg.tracker == "tensorboard":
        tracker = tracking.TensorBoardTracker("tensorboard", out, purge_step=run.state.step + 1)
    else:
        id_file = out / ".wandb-id"  # A resumed run continues the same remote run.
        if not id_file.exists() or not run.state.step:
            storage.write_file(id_file, uuid.uuid4().hex)
        tracker = tracking.WandBTracker(
            "psdpo",
            name=out.absolute().name,
            dir=out,
            config=lora.remove_local_paths(run.settings),
            id=id_file.read_text(),
            resume="allow",
            allow_val_change=True,
            settings=WANDB_SETTINGS,
        )
    # These two would otherwise need accelerate's PartialState, which sets up processes and devices.
    tracker.main_process_only = False
    tracking.logger = logging.getLogger(tracking.__name__)
    tracker.start()
    return tracker


class MetricLogger(contextlib.ExitStack):
    """Writes the logs and feeds --tracker. Entering it truncates the logs to the checkpoint."""

    def __init__(self, run: Run[Any]) -> None:
        super().__init__()
        self.run = run
        self.tracker: Any = None
        self.averages: dict[str, float] = {}
        self.step_start = time.monotonic()

    def __enter__(self) -> Self:
        cfg, state = self.run.cfg, self.run.state
        validated_step = state.step - checkpointing.has_pending_export(cfg, state)
        distributed.barrier()
        if distributed.is_main_process():
            for name, last_step in (TRAIN_LOG, state.step), (VALIDATION_LOG, validated_step):
                if (path := cfg.out / name).exists():
                    kept_steps = range(last_step + 1)
                    rows = (row for row in storage.read_log(path) if row.get("step") in kept_steps)
                    storage.write_file(path, storage.format_json_lines(rows))
            if cfg.tracker != "none":
                self.tracker = start_tracker(self.run)
                self.callback(self.finish_tracker)
        bar = console.create_progress_bar(None, "train", cfg.steps, initial=state.step)
        self.bar = self.enter_context(bar)
        return self

    def finish_tracker(self) -> None:
        if self.tracker.name == "wandb":  # accelerate would report a failed run as finished.
            self.tracker.run.finish(exit_code=int(sys.exception() is not None))
        else:
            self.tracker.finish()

    def track_steps[T](self, load_batches: Callable[[int], T]) -> Iterator[tuple[int, T]]:
        """Yield each remaining step with its batches, which load ahead in a thread."""
        steps = range(self.run.state.step + 1, self.run.schedule.steps + 1)
        self.step_start = time.monotonic()
        for item in zip(steps, distributed.prefetch_map(load_batches, steps), strict=True):
            yield item
            self.step_start = time.monotonic()

    def write_metrics(self, log: str, labels: dict[str, Any], metrics: Mapping[str, float]) -> None:
        if distributed.is_main_process():
            storage.append_log(self.run.cfg.out / log, {**labels, **metrics})
        if self.tracker:
            prefix = f"{labels['subset']}/" if "subset" in labels else ""
            self.tracker.log({prefix + name: x for name, x in metrics.items()}, labels["step"])

    def log_step(self, step: int, metrics: dict[str, float]) -> None:
        """Log a step's metrics. If one is not finite, raise an error that names the step's rows."""
        if not all(map(math.isfinite, metrics.values())):
            rows = (self.run.data.rows[index] for index in self.run.schedule[step])
            locations = "; ".join(row.location for row in rows)
            raise UserError(
                f"step {step} ({locations}) gave a non-finite loss or gradient, and was not "
                "applied. Lower --lr or --beta."
            )
        labels = {"step": step, "stage": 1 if step <= self.run.cfg.switch_step else 2}
        seconds = time.monotonic() - self.step_start
        self.write_metrics(TRAIN_LOG, labels, metrics | {"seconds": seconds})
        window = min(SMOOTHING_STEPS, step - self.run.state.step)
        for name in filter(metrics.__contains__, DISPLAYED_METRICS):
            previous = self.averages.get(name, 0)
            self.averages[name] = previous + (metrics[name] - previous) / window
        self.bar.set_postfix({name: f"{x:.3f}" for name, x in self.averages.items()}, refresh=False)
        self.bar.update()

    def log_validation(
        self, step: int, outputs: Sequence[tuple[Tensor, dict[str, Tensor]]]
    ) -> None:
        """Log the means of (ΔS, per-row metrics), for matching and conflicting pairs apart."""
        rows = [
            ("conflict" if delta < 0 else "match", dict(zip(output, values, strict=True)))
            for delta_s, output in outputs
            for delta, *values in torch.stack([delta_s, *output.values()], 1).tolist()
        ]
        rows = distributed.all_gather_items(rows)
        for subset, count in sorted(Counter(subset for subset, _ in rows).items(), reverse=True):
            group = [row for row_subset, row in rows if row_subset == subset]
            means = {name: statistics.fmean(row[name] for row in group) for name in group[0]}
            labels = {"step": step, "subset": subset, "rows": count}
            self.write_metrics(VALIDATION_LOG, labels, means)
            text = ", ".join(f"{x} {means[x]:.3f}" for x in DISPLAYED_METRICS if x in means)
            console.log_info(f"Step {step}, {count:,} {subset} validation rows: {text}")

    def log_samples(self, step: int, transformer: Any, data: EncodedDataset) -> None:
        """At step 0 and at numbered steps, generate the videos of --sample-prompts."""
        if not data.sample_prompts or not checkpointing.is_numbered_step(self.run.cfg, step):
            return
        paths = write_samples(self.run, step, transformer, data)
        if self.tracker and self.tracker.name == "wandb":
            import wandb

            self.tracker.log({"samples": [wandb.Video(str(x), format="mp4") for x in paths]}, step)
        elif self.tracker:  # TensorBoard needs another library for video, so it gets frames.
            image = np.concatenate([read_frame_strip(path) for path in paths])
            self.tracker.log_images({"samples": image}, step, dataformats="HWC")


def read_frame_strip(path: Path) -> np.ndarray:
    clip = video.probe_video(path, 999, 8)
    thumbnail = clip._replace(height=128, width=128 * clip.width // clip.height)
    frames = video.read_video(path, thumbnail)
    return np.concatenate(frames[video.sample_frame_indices(len(frames), 9)], 1)


def write_samples(run: Run[Any], step: int, transformer: Any, data: EncodedDataset) -> list[Path]:
    """Generate a step's missing samples with `generate`'s sampler, and return all paths."""
    directory = checkpointing.get_samples_directory(run.cfg, step)
    requests = generation.build_requests(data.sample_prompts, 1, 0, directory / "videos")
    settings = resolve_sample_settings(run.cfg, data.pretrained)
    planner = cost.GenerationPlanner(data.pretrained, settings, run.planner.adapter_bytes)
    settings["tiled_vae"] = planner.select_tiling(None, was_tiled=False)
    lora_digest = run.settings["init_lora_digest"]
    if step:
        lora_digest = provenance.hash_file(checkpointing.get_numbered_path(run.cfg, step))
    record = settings | {"model_digest": data.pretrained.digests, "lora_digest": lora_digest}
    stored = generation.read_generation_record(directory)
    is_stale = not stored or provenance.describe_differences(record | stored, record, ["fast"])
    pending = [request for request in requests if is_stale or not request.path.exists()]
    table = directory / "videos.jsonl"
    ledger = storage.OutputLedger(directory / storage.LEDGER_NAME)
    ledger.check(table, *(x.path for x in pending), fix="Move it, or omit --sample-prompts.")

    transformer.zero_grad()  # The VAE needs the memory.
    sampler = sampling.Sampler(data.pretrained, {"transformer": transformer}, settings)
    negative = data.cache[data.text_keys[settings["negative_prompt"]]]
    encoded = []
    for request in distributed.shard_items(pending):
        frames = sampler([data.cache[data.text_keys[request.prompt]]], negative, [request.seed])
        encoded.append((request.path, video.encode_video(frames[0], settings["fps"])))
    del sampler
    devices.release_memory()
    for path, content in distributed.all_gather_items(encoded):
        ledger.write(path, content)
    rows = [{"prompt": request.prompt, "video": request.path} for request in requests]
    ledger.write(table, manifest.serialize_manifest(rows, table))
    storage.write_record(directory / generation.RECORD_NAME, record | {"step": step})
    console.log_info(f"{directory} has {len(requests):,} samples.")
    return [request.path for request in requests]
