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
import functools
import itertools
import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import fast
import psdpo_kit.train as kit


@dataclass(frozen=True, kw_only=True)
class Config(kit.BaseConfig):
    """Train a Wan LoRA with PSDPO. A * marks the paper's values. miniwan has other defaults."""

    # A CSV, JSON or Parquet manifest with the columns prompt, chosen, rejected, sem_chosen and
    # sem_rejected. SFT takes prompt and video, or a directory. Omit it to run the demo.
    data: Path | None = None
    columns: tuple[str, ...] = ()  # The manifest's names for those, such as prompt=caption.
    video_dir: Path | None = None  # The base of relative video paths. None is --data's directory.
    out: Path = Path("runs/psdpo")  # The output directory. Run the same command again to resume.
    model: str = kit.DEFAULT_MODEL  # A Wan in diffusers' layout: hub id, directory or "miniwan".
    transformer: Path | None = None  # A single-file transformer that replaces the model's.
    expert: Literal["high", "low"] | None = None  # Which of Wan2.2-A14B's two experts to train.
    init_lora: Path | None = None  # The SFT LoRA. It is the starting point and the reference.
    objective: Literal["psdpo", "dpo", "sft"] = "psdpo"  # The loss. dpo has W = 1 and no stages.
    tau: float = 0.02  # * τ. The smaller it is, the less a conflicting pair weighs.
    beta: float = 2000.0  # * β. The larger it is, the closer the policy stays to the reference.
    weighting: Literal["exp", "linear"] = "exp"  # * The form of W: Eq. 3, or Appendix C's.
    timestep_weight: Literal["constant", "flow"] = "constant"  # The form of ω(σ): 1, or (1 - σ)².
    sft_weight: float = 0.0  # The weight of the winner's flow-matching loss. The recipe uses 0.2.
    steps: int | None = 3000  # * Optimiser steps. None, the default for SFT, is one epoch.
    switch_step: int | None = None  # * T_s, the steps in stage one. None is a third of all steps.
    lr: float = 1e-5  # * Learning rate. The default for SFT is 1e-4.
    warmup_steps: int = 0  # Raise the learning rate linearly over this many steps.
    max_grad_norm: float | None = None  # Clip gradients. Clipping at every step would cancel W.
    rank: int = 32  # LoRA rank.
    batch_size: int = 4  # Pairs or clips in each optimiser step, over all processes.
    shift: float | None = None  # Shift the noise levels towards 1. None is the model's flow_shift.
    seed: int = 0  # Seeds the order of the rows, the noise and the LoRA's initial weights.
    precision: Literal["bf16", "fp32"] = "bf16"  # The frozen weights' dtype. The LoRA is fp32.
    frames: int | None = None  # Train on at most this many frames. None is the model's default.
    height: int | None = None  # Scale and crop to this. None is as labelled, else the model's.
    width: int | None = None  # Likewise. It swaps with the height in portrait videos.
    fps: float | None = None  # The frame rate to read videos at. None is the model's default.
    device: kit.DeviceName = "auto"
    fast: bool = False  # Use the compiled back end, which gives the same gradients sooner.
    # Gradient checkpointing. Later levels use less memory and more time, and auto takes the
    # fastest that fits. Without --fast, it is off for none and fully on otherwise.
    recompute: Literal["auto", "none", "pointwise", "linear", "all"] = "auto"
    save_every: int = 250  # Validate and export a numbered LoRA every this many steps.
    max_error_ratio: float = 2.0  # Stop, as diverged, at this multiple of the reference's error.
    val_share: float = 0.0  # Hold out this fraction of the prompts as the validation split.
    val_data: Path | None = None  # Or validate on these rows, which share no video with --data.
    sample_prompts: Path | None = None  # Prompts to generate videos of at each numbered LoRA.
    cache_dir: Path | None = None  # The cache of encoded videos. None is beside --data.
    tracker: Literal["none", "tensorboard", "wandb"] = "none"  # Also log the metrics there.
    dry_run: bool = False  # Print the run's time, memory and disk, and stop before any download.
    allow_code_change: bool = False  # Resume a run even though this script's code has changed.
    allow_other_stretch: bool = False  # Train on other frames or another crop than were labelled.
    merge_lora: Path | None = None  # Do not train. Merge this LoRA into an fp16 transformer file.

    SFT_DEFAULTS: ClassVar = {"steps": None, "lr": 1e-4}


# The batch ----------------------------------------------------------------------------------------


class Batch(NamedTuple):
    latents: Tensor  # (B, V, C, T, H, W)
    text: Tensor  # (B, S, D), the prompt's embedding
    noise: Tensor  # (B, 1, C, T, H, W), shared by a row's videos
    sigma: Tensor  # (B,)
    delta_s: Tensor  # (B,)


def row_fields(row: kit.Row) -> dict[str, float]:
    """Return the fields of Batch that come from the manifest. ΔS is 0 for a row without scores."""
    sem_chosen, sem_rejected = row.scores or (0.0, 0.0)
    return {"delta_s": sem_chosen - sem_rejected}


def make_example(
    data: kit.EncodedDataset, index: int, shift: float, seed: int, quantile: float | None = None
) -> Batch:
    """Return one row as a batch. Its noise, and σ unless a `quantile` sets it, follow the seed."""
    latents, text, fields = data.load(index)
    # This runs ahead in a thread, so every random draw here must use this generator.
    generator = torch.Generator().manual_seed(seed)  # On the CPU, so every device draws the same.
    uniform = torch.rand(1, generator=generator) if quantile is None else torch.tensor([quantile])
    # An expert covers only part of σ's range. The shift's inverse finds the draws that land there.
    low, high = (noise_level(end, 1 / shift) for end in data.pretrained.sigma_range)
    sigma = noise_level(low + (high - low) * uniform, shift)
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


def noise_level[T: (float, Tensor)](uniform: T, shift: float) -> T:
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

    A video's likelihood is intractable, so as in Diffusion-DPO, log π(y) / π_ref(y) becomes
    ω(σ) / 2 times how much better the policy denoises y than the reference does.
    """
    gain = ref_error - error  # (B, 2)
    margin = beta / 2 * omega * (gain[:, 0] - gain[:, 1])
    return -weight * F.logsigmoid(margin), margin  # (B,) each


def winner_loss(
    error: Tensor, ref_error: Tensor, weight: Tensor, omega: Tensor, beta: float
) -> Tensor:
    """Return the winner's flow-matching loss, which is not in the paper.

    Eq. 4 sees only a difference, so it lets both videos' errors rise. This term does not. With
    β / 4, its gradient on the winner equals that of Eq. 4 at the first step.
    """
    return weight * beta / 4 * omega * (error - ref_error)[:, 0]  # (B,)


def staged_sampler(
    delta_s: Sequence[float], switch_step: int, batch_size: int, seed: int
) -> Iterator[list[int]]:
    """Yield each step's rows: from D_match for T_s steps, and then from all of D (Algorithm 1)."""

    def shuffle_epochs(pool: Sequence[int], stage: int) -> Iterator[int]:
        rng = random.Random(kit.derive_seed(seed, "stage", stage))
        while True:
            yield from rng.sample(pool, len(pool))

    matches = [index for index, delta in enumerate(delta_s) if delta >= 0]
    if switch_step and not matches:
        raise kit.UserError("stage one has no pair with ΔS ≥ 0. Pass --switch-step 0.")
    stage_one = shuffle_epochs(matches, 1)
    stage_two = shuffle_epochs(range(len(delta_s)), 2)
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
        # A is random, and B = 0, so the policy starts equal to the reference.
        self.weights, self.layers = kit.add_loras(transformer, init, lora_config(cfg), cfg.seed)
        for weight in self.weights.values():
            weight.data = weight.data.float()  # In bf16, updates of 1e-5 would round away.
        if self.dtype != torch.float32:
            # The blocks multiply by the fp32 LoRA in bf16. Wan's time embedding stays in fp32.
            for block in transformer.blocks:
                block.forward = torch.autocast(transformer.device.type, self.dtype)(block.forward)
            for name, layer in self.layers.items():
                layer.cast_input_dtype_enabled = not name.startswith("blocks.")
        if cfg.recompute != "none":
            transformer.enable_gradient_checkpointing()

    def __call__(self, noisy: Tensor, sigma: Tensor, text: Tensor) -> Tensor:
        """Predict the velocity of every video. Wan expects its text padded to 512 rows."""
        videos = noisy.shape[1]
        velocity = self.transformer(
            hidden_states=noisy.flatten(0, 1).to(self.dtype),
            timestep=1000 * sigma.repeat_interleave(videos),
            encoder_hidden_states=kit.pad_text(text.to(self.dtype).repeat_interleave(videos, 0)),
        ).sample
        return velocity.view(noisy.shape)

    @contextlib.contextmanager
    def as_reference(self) -> Iterator[None]:
        """The reference is the SFT model: the same transformer, with the trained LoRA off."""
        with torch.no_grad(), kit.scale_lora(self.layers, "policy", 0):
            yield


def flow_errors(policy: Policy, batch: Batch) -> Tensor:
    """Add the same noise to a row's videos, and measure how well the model removes it."""
    noisy = add_noise(batch.latents, batch.noise, batch.sigma)
    prediction = policy(noisy, batch.sigma, batch.text)
    return velocity_error(prediction, batch.latents, batch.noise)  # (B, V)


def make_optimizer(cfg: Config, weights: list[Tensor]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(weights, cfg.lr, fused=True)


# One step -----------------------------------------------------------------------------------------


class Learner(NamedTuple):
    """What a step works with. --fast replaces the functions that are unedited by faster ones."""

    policy: Policy
    optimizer: torch.optim.Optimizer
    flow_errors: Callable[[Policy, Batch], Tensor]
    psdpo_loss: Callable[..., tuple[Tensor, Tensor]]
    to_device: Callable[[Batch], Batch]


def make_learner(
    cfg: Config, transformer: Any, init: dict[str, Tensor], store: kit.ReferenceStore | None = None
) -> Learner:
    policy = Policy(cfg, transformer, init)
    optimizer = make_optimizer(cfg, list(policy.weights.values()))
    ops = fast.ScriptFunctions(add_noise, velocity_error, flow_errors, psdpo_loss, kit.to_device)
    if cfg.fast:
        ops = fast.accelerate_training(SCRIPT, ops, policy, optimizer, cfg.recompute, store)
    return Learner(policy, optimizer, ops.flow_errors, ops.psdpo_loss, ops.to_device)


def pair_weight(cfg: Config, delta_s: Tensor) -> Tensor:
    if cfg.objective == "psdpo":
        return semantic_weight(delta_s, cfg.tau, cfg.weighting)
    return torch.ones_like(delta_s)


def compute_errors(learner: Learner, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return the policy's errors and the reference's, (B, V) each."""
    with learner.policy.as_reference():
        ref_error = learner.flow_errors(learner.policy, batch)
    return learner.flow_errors(learner.policy, batch), ref_error


def objective(cfg: Config, learner: Learner, batch: Batch) -> dict[str, Tensor]:
    """Return each row's "loss", with the other metrics that are logged. Each is (B,)."""
    if cfg.objective == "sft":
        return {"loss": learner.flow_errors(learner.policy, batch)[:, 0]}
    error, ref_error = compute_errors(learner, batch)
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
    """Descend the mean loss of Eq. 9. `batches` hold this process's rows of the step, if any."""
    learner.optimizer.zero_grad()
    outputs = []
    for batch in map(learner.to_device, batches):
        outputs.append(per_row := objective(cfg, learner, batch))
        (per_row["loss"].sum() / cfg.batch_size).backward()  # A plain mean, not divided by ΣW.
    weights = list(learner.policy.weights.values())
    norm = torch.nn.utils.get_total_norm(kit.all_reduce_gradients(weights))
    metrics = kit.average_metrics(outputs, cfg.batch_size)  # The host first waits for the GPU here.
    metrics |= {"grad_norm": norm.item(), "lr": learning_rate(cfg, step)}
    if all(map(math.isfinite, metrics.values())):  # Otherwise, `log_step` stops the run.
        if cfg.max_grad_norm:
            torch.nn.utils.clip_grads_with_norm_(weights, cfg.max_grad_norm, norm)
        for group in learner.optimizer.param_groups:
            group["lr"] = metrics["lr"]
        learner.optimizer.step()
    return metrics


# The loop -----------------------------------------------------------------------------------------

MIN_CONFIDENCE = 0.5  # Appendix A leaves out the pairs that the judge is less sure of.
SAVE_INTERVAL = 600  # The most seconds between checkpoints. 250 full-size steps can take hours.


def run_steps(run: kit.Run[Config], learner: Learner, data: kit.EncodedDataset) -> None:
    """Train from the step after the checkpoint's. Every random draw follows from seed and step."""
    cfg, policy, optimizer = run.cfg, learner.policy, learner.optimizer
    example = functools.partial(make_example, data)
    shift = cfg.shift or data.pretrained.shift

    def load_batches(step: int) -> list[Batch]:
        return kit.collate(
            example(index, shift, kit.derive_seed(cfg.seed, step, position))
            for position, index in kit.shard_items(list(enumerate(run.schedule[step])))
        )

    @torch.no_grad()
    def save(step: int) -> None:
        # A diverged run raises here, so its files stay those of the last step that passed.
        probes = map(learner.to_device, kit.load_probe_batches(data, example, shift))
        kit.check_divergence(cfg, step, [compute_errors(learner, batch) for batch in probes])
        save_checkpoint(step)
        if kit.is_numbered_step(cfg, step):  # Every --save-every steps, and the last.
            batches = map(learner.to_device, kit.load_validation_batches(cfg, data, example))
            logger.log_validation(step, [(x.delta_s, objective(cfg, learner, x)) for x in batches])
        # "init" and "policy" as one LoRA, in lora.safetensors and in any numbered step's file.
        kit.export_lora(run, policy.layers, step)

    kit.load_checkpoint(run, policy.weights, optimizer)  # A new run has none, and starts at step 0.
    save_checkpoint = functools.partial(kit.save_checkpoint, run, policy.weights, optimizer)
    # The logger first drops any rows after the checkpoint's step. Ctrl-C or SIGTERM saves only a
    # checkpoint of the last finished step, with no divergence check and no export.
    with kit.MetricLogger(run) as logger, kit.SignalHandler(optimizer, save_checkpoint) as signals:
        if kit.has_pending_export(cfg, run.state):  # That step's numbered LoRA is missing.
            save(run.state.step)
        logger.log_samples(run.state.step, policy.transformer, data)
        saved_at = time.monotonic()
        for step, batches in logger.track_steps(load_batches):
            torch.manual_seed(kit.derive_seed(cfg.seed, step, "process", kit.RANK))  # For edits.
            metrics = train_step(cfg, learner, batches, step)
            logger.log_step(step, metrics)
            signals.finish_step(step)
            is_due = kit.is_numbered_step(cfg, step) or kit.has_elapsed(saved_at, SAVE_INTERVAL)
            if is_due or kit.suspects_divergence(cfg, step, metrics):
                save(step)
                logger.log_samples(step, policy.transformer, data)
                saved_at = time.monotonic()


def plan_steps(cfg: Config, state: kit.State, delta_s: list[float]) -> tuple[Config, kit.Schedule]:
    """Resolve the step count and T_s. A resumed run never gets shorter, and keeps its T_s."""
    steps = max(cfg.steps or math.ceil(len(delta_s) / cfg.batch_size), state.step)
    switch_step = cfg.switch_step if cfg.objective == "psdpo" else 0
    if switch_step is None:
        switch_step = state.settings["switch_step"] if state.step else steps // 3
    draws = staged_sampler(delta_s, switch_step, cfg.batch_size, cfg.seed)
    return replace(cfg, steps=steps, switch_step=switch_step), kit.Schedule(draws, steps)


def train(cfg: Config) -> Path:
    """Train a LoRA and return its path. Resuming needs the same code, model and data.

    Only settings that leave the earlier steps valid may change, such as --steps and --fast.
    """
    with kit.lock_run(cfg):
        state = kit.read_state(cfg, SCRIPT)  # The step and settings of the checkpoint in cfg.out.
        data = kit.read_dataset(cfg, row_fields, MIN_CONFIDENCE)
        delta_s = data.get_column("delta_s")
        cfg, schedule = plan_steps(kit.resolve_clip(cfg, data, state.settings), state, delta_s)
        kit.log_summary(cfg, data, pair_weight(cfg, torch.tensor(delta_s)))
        # This checks the settings, reads --init-lora and prints the cost, with no download.
        plan = kit.plan_run(cfg, state, data, schedule, lora_config(cfg), fast.splits_pairs(SCRIPT))
        if cfg.dry_run:
            return kit.get_lora_path(cfg, state.step)
        if cfg.fast:
            fast.check(data.pretrained)
        run = kit.open_run(plan, SCRIPT)  # This checks videos and model, and writes config.json.
        if not kit.is_finished(cfg, state):
            encoded = kit.encode_dataset(cfg, data, run.videos, fast.accelerate_vae)
            transformer = data.pretrained.load_component("transformer", kit.DTYPES[cfg.precision])
            run_steps(run, make_learner(cfg, transformer, run.init, run.reference_store), encoded)
        return kit.report_result(cfg, schedule.steps)


def main(args: Sequence[str] | None = None) -> None:
    with kit.handle_cli_errors(
        "Pass --fast --recompute all, or lower --frames, --height, --width."
    ):
        cfg = kit.parse_config(Config, args, demo_is_fast=fast.has_compiler)
        if cfg.merge_lora:
            kit.write_merged_transformer(cfg, cfg.merge_lora)
        elif cfg.data:
            train(cfg)
        else:
            import pce_min
            from miniwan.demo import run_demo

            run_demo(cfg, train, SCRIPT, pce_min, fast.load_sampling_backend)


SCRIPT = kit.Script(globals())  # Resuming and --fast detect edits to the code above through this.

if __name__ == "__main__":
    main()
