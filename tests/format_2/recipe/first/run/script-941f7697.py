"""PSDPO: teach Wan better physics without losing the prompt (arXiv 2607.16947).

    python psdpo_min.py                 # A demo on a miniature Wan, with no GPU and no download.
    python psdpo_min.py --data clips.jsonl --objective sft --out runs/sft
    python psdpo_min.py --data pairs.jsonl --init-lora runs/sft/lora.safetensors --fast

This is Diffusion-DPO on pairs whose winner has the better physics, with two changes. A pair
counts for less when its winner fits the prompt worse (Eq. 3 and 4), and training begins with the
pairs whose winner does not (Algorithm 1). To change the method, see docs/editing.md.

Shapes: a batch has B rows. A row has V videos: the chosen and then the rejected one, or one clip
for SFT. A video's latents are (C, T, H, W). σ = 0 is a clean video, and σ = 1 is pure noise.
"""

import contextlib
import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import fast
from psdpo_kit import wan
from psdpo_kit.core import console, devices, processes, source, threads
from psdpo_kit.core.errors import require
from psdpo_kit.core.hashing import seed_of
from psdpo_kit.core.manifest import Row
from psdpo_kit.train import settings
from psdpo_kit.train.adapters import Adapters
from psdpo_kit.train.dataset import Dataset, collate, to_device
from psdpo_kit.train.job import open_job
from psdpo_kit.train.plan import Plan


@dataclass(frozen=True, kw_only=True)
class Config(settings.Layered):
    """Train a Wan LoRA with PSDPO. A * marks the paper's values. miniwan has its own defaults."""

    # A CSV, JSON or Parquet file with the columns prompt, chosen, rejected, sem_chosen and
    # sem_rejected. SFT takes prompt and video, or a folder. Leave it out to run the demo.
    data: Path | None = None
    columns: tuple[str, ...] = ()  # The file's own names for those, such as prompt=caption.
    out: Path = Path("runs/psdpo")  # The run's folder. Run the same command again to resume.
    model: str = wan.DEFAULT  # A Wan model in diffusers' layout: a hub id, a folder or "miniwan".
    transformer: Path | None = None  # A single-file transformer to use in place of the model's.
    expert: Literal["high", "low"] | None = None  # Which of Wan2.2-A14B's two experts to train.
    init_lora: Path | None = None  # The SFT LoRA. It is the starting point and the reference.
    objective: Literal["psdpo", "dpo", "sft"] = "psdpo"  # The loss. dpo has W = 1 and no stages.
    tau: float = 0.02  # * τ. The smaller it is, the less a conflicting pair weighs.
    beta: float = 2000.0  # * β. The larger it is, the closer the policy stays to the reference.
    weighting: Literal["exp", "linear"] = "exp"  # * The form of W: Eq. 3, or Appendix C's.
    timestep_weight: Literal["constant", "flow"] = "constant"  # The form of ω(σ): 1, or (1 - σ)².
    sft_weight: float = 0.0  # Add this much of the winner's own flow loss. `make lora` uses 0.2.
    steps: int | None = 3000  # * Optimiser steps. None, the default for SFT, is one epoch.
    switch_step: int | None = None  # * T_s, the steps in stage one. None is a third of all steps.
    lr: float = 1e-5  # * Learning rate. The default for SFT is 1e-4.
    warmup_steps: int = 0  # Raise the learning rate linearly over this many steps.
    # Clip gradients to this norm. It is off by default, because clipping at every step cancels the
    # pair weights.
    max_grad_norm: float | None = None
    rank: int = 32  # LoRA rank.
    batch_size: int = 4  # Pairs or clips in each optimiser step, over all processes.
    shift: float | None = None  # Push the noise levels towards 1 by this. None is the model's own.
    seed: int = 0  # Seeds the order of the rows, the noise and the LoRA's initial weights.
    precision: Literal["bf16", "fp32"] = "bf16"  # The frozen weights' dtype. The LoRA is fp32.
    frames: int | None = None  # Train on at most this many frames. None is the model's own number.
    height: int | None = None  # Scale and crop videos to this height. None is the model's own.
    width: int | None = None  # Crop to this width. It swaps with the height in portrait videos.
    fps: float | None = None  # Frames per second to take from each video. None is the model's own.
    device: devices.Name = "auto"
    fast: bool = False  # Use the compiled back end, which gives the same gradients sooner.
    # Gradient checkpointing. Later levels use less memory and more time, and auto takes the
    # quickest that fits. Without --fast, it is off for none and fully on otherwise.
    recompute: Literal["auto", "none", "pointwise", "linear", "all"] = "auto"
    save_every: int = 250  # Save a numbered LoRA, and validate it, every this many steps.
    max_error_ratio: float = 2.0  # Stop, as collapsed, at this multiple of the reference's error.
    val_share: float = 0.0  # Hold out this share of the prompts, and validate on their rows.
    val_data: Path | None = None  # Or validate on these rows, which share no video with --data.
    sample_prompts: Path | None = None  # Prompts to make videos of at each numbered LoRA.
    cache_dir: Path | None = None  # Where to keep encoded videos. None is beside --data.
    tracker: Literal["none", "tensorboard", "wandb"] = "none"  # Also log the metrics there.
    dry_run: bool = False  # Print the run's time, memory and disk, and stop before any download.
    allow_code_change: bool = False  # Resume a run even though this script's code has changed.
    allow_other_stretch: bool = False  # Train on other frames or another crop than were labelled.

    SFT_DEFAULTS: ClassVar = {"steps": None, "lr": 1e-4}


# The batch ----------------------------------------------------------------------------------------


class Batch(NamedTuple):
    latents: Tensor  # (B, V, C, T, H, W)
    text: Tensor  # (B, S, D), the prompt's embedding
    noise: Tensor  # (B, 1, C, T, H, W), shared by a row's videos
    sigma: Tensor  # (B,)
    delta_s: Tensor  # (B,)


def row_fields(row: Row) -> dict[str, float]:
    """Return the fields of Batch that come from the manifest. ΔS is 0 for a row without scores."""
    sem_chosen, sem_rejected = row.scores or (0.0, 0.0)
    return {"delta_s": sem_chosen - sem_rejected}


def make_example(data: Dataset, index: int, shift: float, seed: int) -> Batch:
    """Return one row as a batch, with σ and noise that depend only on the seed."""
    latents, text, fields = data.load(index)
    # This runs ahead in a thread, so every random draw here must use this generator.
    generator = torch.Generator().manual_seed(seed)  # On the CPU, so every device draws the same.
    # An expert covers only part of σ's range. The shift's inverse finds the draws that land there.
    low, high = (noise_level(end, 1 / shift) for end in data.checkpoint.sigma_range)
    sigma = noise_level(low + (high - low) * torch.rand(1, generator=generator), shift)
    noise = torch.randn(latents[:, :1].shape, generator=generator)
    return Batch(latents, text, noise, sigma, **fields)


# The maths ----------------------------------------------------------------------------------------


def semantic_weight(delta_s: Tensor, tau: float, weighting: str = "exp") -> Tensor:
    """W(ΔS) of Eq. 3: 1 where physics and semantics agree, exp(ΔS/τ) where they conflict."""
    # Clamping first gives both branches at once, and exp cannot overflow.
    conflict = delta_s.clamp(max=0) / tau
    if weighting == "linear":  # Appendix C calls this softer. It is harsher, as 1 + x ≤ eˣ.
        return (1 + conflict).clamp(min=0)
    return conflict.exp()  # (B,)


def timestep_weight(sigma: Tensor, form: str) -> Tensor:
    """Return ω(σ). The flow form turns a velocity's error into Diffusion-DPO's noise error."""
    return (1 - sigma) ** 2 if form == "flow" else torch.ones_like(sigma)  # (B,)


def noise_level(uniform: Any, shift: float) -> Any:
    """Return σ, pushed towards noise by the shift, as it is when the model samples."""
    return shift * uniform / (1 + (shift - 1) * uniform)


def add_noise(latents: Tensor, noise: Tensor, sigma: Tensor) -> Tensor:
    """Return the point at σ on the straight path from each video to its noise."""
    sigma = sigma.view(-1, 1, 1, 1, 1, 1)
    return (1 - sigma) * latents + sigma * noise  # (B, V, C, T, H, W)


def velocity_error(prediction: Tensor, latents: Tensor, noise: Tensor) -> Tensor:
    """Return each video's flow-matching error e. The true velocity is noise - latents."""
    # This is in fp32, because β would turn the rounding of a bf16 mean into a margin.
    squared = (prediction.to(latents.dtype) - (noise - latents)).square()
    return squared.flatten(2).mean(2)  # (B, V)


def psdpo_loss(
    error: Tensor, ref_error: Tensor, weight: Tensor, omega: Tensor, beta: float
) -> tuple[Tensor, Tensor]:
    """Return Eq. 4 for each pair, and the margin inside its sigmoid.

    A video's likelihood is out of reach, so as in Diffusion-DPO, log π(y) / π_ref(y) becomes
    ω(σ) / 2 times how much better the policy denoises y than the reference does.
    """
    gain = ref_error - error  # (B, 2)
    margin = beta / 2 * omega * (gain[:, 0] - gain[:, 1])
    return -weight * F.logsigmoid(margin), margin  # (B,) each


def winner_loss(
    error: Tensor, ref_error: Tensor, weight: Tensor, omega: Tensor, beta: float
) -> Tensor:
    """Return the winner's own flow loss, which is not in the paper.

    Eq. 4 sees only a difference, so it lets both videos' errors rise. This term does not. With
    β / 4, it pulls on the winner exactly as hard as Eq. 4 does at the first step.
    """
    return weight * beta / 4 * omega * (error - ref_error)[:, 0]  # (B,)


def staged_sampler(
    delta_s: Sequence[float], switch_step: int, batch_size: int, seed: int
) -> Iterator[list[int]]:
    """Yield each step's rows: from D_match for T_s steps, and then from all of D (Algorithm 1)."""

    def epochs(pool: Sequence[int], stage: int) -> Iterator[int]:
        rng = random.Random(seed_of(seed, "stage", stage))
        while True:
            yield from rng.sample(pool, len(pool))

    matches = [index for index, delta in enumerate(delta_s) if delta >= 0]
    require(matches or not switch_step, "stage one has no pair with ΔS ≥ 0. Try --switch-step 0.")
    stage_one = epochs(matches, 1)
    stage_two = epochs(range(len(delta_s)), 2)
    for step in itertools.count(1):
        yield list(itertools.islice(stage_one if step <= switch_step else stage_two, batch_size))


def learning_rate(cfg: Config, step: int) -> float:
    """Return the rate for a step, counted from 1. It is constant after the warm-up."""
    return cfg.lr * min(1, step / max(1, cfg.warmup_steps))


# The model ----------------------------------------------------------------------------------------

LORA_TARGETS = "to_q", "to_k", "to_v", "to_out.0", "ffn.net.0.proj", "ffn.net.2"  # Section 4.2


def lora_config(cfg: Config) -> Any:
    from peft import LoraConfig  # peft takes seconds to import, which --help should not wait for.

    return LoraConfig(r=cfg.rank, lora_alpha=cfg.rank, target_modules=list(LORA_TARGETS))


class Policy:
    """Wan's transformer with two LoRAs: "init", which is frozen, and "policy", which is trained."""

    def __init__(self, cfg: Config, transformer: Any, init: dict[str, Tensor]) -> None:
        self.transformer = transformer
        self.dtype = transformer.dtype
        self.adapters = Adapters(transformer, init, lora_config(cfg), cfg.seed)
        if cfg.recompute != "none":
            transformer.enable_gradient_checkpointing()

    def __call__(self, noisy: Tensor, sigma: Tensor, text: Tensor) -> Tensor:
        """Predict the velocity of every video. Wan expects its text padded to 512 rows."""
        videos = noisy.shape[1]
        velocity = self.transformer(
            hidden_states=noisy.flatten(0, 1).to(self.dtype),
            timestep=1000 * sigma.repeat_interleave(videos),
            encoder_hidden_states=wan.pad_text(text.to(self.dtype).repeat_interleave(videos, 0)),
        ).sample
        return velocity.view(noisy.shape)

    @contextlib.contextmanager
    def as_reference(self) -> Iterator[None]:
        """The reference is the SFT model: the same transformer, with the trained LoRA off."""
        with torch.no_grad(), self.adapters.scaled("policy", 0):
            yield


def flow_errors(policy: Policy, batch: Batch) -> Tensor:
    """Add the same noise to a row's videos, and measure how well the model removes it."""
    noisy = add_noise(batch.latents, batch.noise, batch.sigma)
    prediction = policy(noisy, batch.sigma, batch.text)
    return velocity_error(prediction, batch.latents, batch.noise)  # (B, V)


def make_optimizer(cfg: Config, weights: list[Tensor]) -> torch.optim.Optimizer:
    """Return the optimiser. `train_step` sets its learning rate at every step."""
    return torch.optim.AdamW(weights, cfg.lr, fused=True)


# One step -----------------------------------------------------------------------------------------


class Learner(NamedTuple):
    """What a step works with. --fast swaps in quicker functions for those that are unedited."""

    policy: Policy
    optimizer: torch.optim.Optimizer
    flow_errors: Callable
    psdpo_loss: Callable


def make_learner(cfg: Config, transformer: Any, init: dict[str, Tensor], store: Any) -> Learner:
    policy = Policy(cfg, transformer, init)
    optimizer = make_optimizer(cfg, list(policy.adapters.weights.values()))
    if cfg.fast:
        return Learner(policy, optimizer, *fast.trainer(SCRIPT, policy, cfg.recompute, store))
    return Learner(policy, optimizer, flow_errors, psdpo_loss)


def pair_weight(cfg: Config, delta_s: Tensor) -> Tensor:
    if cfg.objective == "psdpo":
        return semantic_weight(delta_s, cfg.tau, cfg.weighting)
    return torch.ones_like(delta_s)


def objective(cfg: Config, learner: Learner, batch: Batch) -> dict[str, Tensor]:
    """Return each row's "loss", with the other metrics that are logged. Each is (B,)."""
    policy = learner.policy
    if cfg.objective == "sft":
        return {"loss": learner.flow_errors(policy, batch)[:, 0]}
    with policy.as_reference():
        ref_error = learner.flow_errors(policy, batch)
    error = learner.flow_errors(policy, batch)
    weight = pair_weight(cfg, batch.delta_s)
    omega = timestep_weight(batch.sigma, cfg.timestep_weight)
    loss, margin = learner.psdpo_loss(error, ref_error, weight, omega, cfg.beta)
    return {
        "loss": loss + cfg.sft_weight * winner_loss(error, ref_error, weight, omega, cfg.beta),
        "accuracy": (margin.sign() + 1) / 2,  # A tie, as at the first step, counts half.
        "margin": margin,
        "weight": weight,
        "error_chosen": error[:, 0],
        "error_rejected": error[:, 1],
        "ref_error_chosen": ref_error[:, 0],
        "ref_error_rejected": ref_error[:, 1],
    }


def train_step(cfg: Config, learner: Learner, batches: list[Batch], step: int) -> dict[str, float]:
    """Descend the mean loss of Eq. 9. `batches` hold this process's part of the step."""
    learner.optimizer.zero_grad()
    parts = []
    for batch in map(to_device, batches):
        per_row = objective(cfg, learner, batch)
        (per_row["loss"].sum() / cfg.batch_size).backward()  # A plain mean, not divided by ΣW.
        parts.append(torch.stack(list(per_row.values())).detach().sum(1) / cfg.batch_size)
    means = torch.stack(parts).sum(0)
    weights = list(learner.policy.adapters.weights.values())
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    processes.add_up([means, *gradients])
    norm = torch.nn.utils.get_total_norm(gradients)
    metrics = dict(zip(per_row, means.tolist(), strict=True))
    metrics |= {"grad_norm": norm.item(), "lr": learning_rate(cfg, step)}
    if all(map(math.isfinite, metrics.values())):  # If not, `job.log` will stop the run.
        if cfg.max_grad_norm:
            torch.nn.utils.clip_grads_with_norm_(weights, cfg.max_grad_norm, norm)
        for group in learner.optimizer.param_groups:
            group["lr"] = metrics["lr"]
        learner.optimizer.step()
    return metrics


@torch.no_grad()
def validate(cfg: Config, learner: Learner, data: Dataset) -> Iterator[dict[str, Tensor]]:
    """Yield the metrics of this process's held-out rows, at the same noise every time."""
    for indices in threads.chunks(processes.share(range(len(data))), cfg.batch_size):
        examples = (
            make_example(data, i, data.checkpoint.shift, seed_of("val", i)) for i in indices
        )
        for batch in collate(examples):
            yield objective(cfg, learner, to_device(batch)) | {"delta_s": batch.delta_s}


@torch.no_grad()
def error_ratio(learner: Learner, batch: Batch) -> float:
    """Return the winners' error as a multiple of the reference's. It soars in a collapse."""
    with learner.policy.as_reference():
        ref_error = learner.flow_errors(learner.policy, batch)
    error = learner.flow_errors(learner.policy, batch)
    return (error[:, 0].sum() / ref_error[:, 0].sum()).item()


# The loop -----------------------------------------------------------------------------------------

MIN_CONFIDENCE = 0.5  # Appendix A leaves out the pairs that the judge is less sure of.


def plan_steps(cfg: Config, data: Dataset) -> tuple[Config, Plan]:
    """Settle the number of steps and T_s, and draw the rows of every step."""
    steps = cfg.steps or math.ceil(len(data) / cfg.batch_size)
    switch_step = steps // 3 if cfg.switch_step is None else cfg.switch_step
    if cfg.objective != "psdpo":
        switch_step = 0
    draws = staged_sampler(data.column("delta_s"), switch_step, cfg.batch_size, cfg.seed)
    return replace(cfg, steps=steps, switch_step=switch_step), Plan(draws, steps)


def train(cfg: Config) -> Path:
    """Train a LoRA, or resume training it, and return its path."""
    with open_job(cfg, SCRIPT) as job:
        data, held_out = job.read(row_fields, MIN_CONFIDENCE)
        cfg, plan = plan_steps(job.cfg, data)
        job.describe(cfg, pair_weight(cfg, torch.tensor(data.column("delta_s"))))
        # This checks every input, prints the cost, and encodes the prompts and the videos.
        if not job.prepare(cfg, plan, lora_config(cfg), fast.check):
            return job.run.result
        learner = make_learner(cfg, job.load_transformer(), job.init, job.reference_store)
        shift = cfg.shift or job.checkpoint.shift

        def load(step: int) -> list[Batch]:
            # A row's noise depends only on the seed, the step and its place in the batch.
            return collate(
                make_example(data, index, shift, seed_of(cfg.seed, step, at))
                for at, index in processes.share(list(enumerate(plan[step])))
            )

        def save(step: int, batches: list[Batch]) -> None:
            job.run.require_healthy(step, error_ratio(learner, to_device(batches[0])))
            if job.run.is_numbered(step):
                job.run.log_validation(step, validate(cfg, learner, held_out))
            job.run.save(step)

        with job.run.training(learner.policy.adapters, learner.optimizer) as steps:
            if job.run.owes_lora:
                save(job.run.step, load(job.run.step))
            job.sample(learner.policy.transformer)
            for step, batches in zip(steps, threads.prefetch(load, steps), strict=True):
                torch.manual_seed(seed_of(cfg.seed, step, "process", processes.RANK))  # For edits.
                job.log(step, train_step(cfg, learner, batches, step))
                if job.run.is_save_due(step):
                    save(step, batches)
                    job.sample(learner.policy.transformer)
        return job.run.result


def main(args: Sequence[str] | None = None) -> None:
    with console.cli_errors("Try --fast --recompute all, or lower --frames, --height and --width."):
        cfg = settings.parse(Config, args, demo_is_fast=fast.has_compiler)
        if cfg.data:
            train(cfg)
        else:
            import pce_min
            from miniwan.demo import demo

            demo(cfg, SCRIPT, pce_min)


SCRIPT = source.Script(globals())  # The run folder and --fast read the code above through this.

if __name__ == "__main__":
    main()
