"""Test the paper's claims on miniwan, with the real commands: python -m experiments.claims

Each seed generates and labels separate candidates, and trains every arm from the base model, which
still has its faults. The methods and the untrained control are first tuned on another seed.
"""

import itertools
import math
import random
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import tyro

import pce_min
import psdpo_kit.train as kit
import psdpo_min
from experiments import claims_report, trials
from experiments.trials import Result
from miniwan import demo, world
from psdpo_kit import wan
from psdpo_kit.core import manifest, provenance, storage, video
from psdpo_kit.wan.sampling import GenerationConfig

PROMPTS, CANDIDATES = 288, 4
STEPS = 180
TUNING_SEED = 100


class Arm(NamedTuple):
    settings: dict[str, Any]
    accuracy: float = 1.0  # How often the judge names the plausible video as the winner.

    def with_settings(self, **settings: Any) -> "Arm":
        return self._replace(settings=self.settings | settings)


GRID = [{"beta": beta, "lr": lr} for beta in (30, 55, 100, 300) for lr in (5e-4, 1.5e-3)]
METHODS = {  # Each has the settings that it is tuned over.
    "DPO": (Arm({"objective": "dpo"}), GRID),
    "PSDPO": (Arm({}), GRID),
    "PSDPO, 76% judge": (Arm({}, accuracy=trials.NOISY_ACCURACY), GRID),
    "SFT on plausible clips": (
        Arm({"objective": "sft"}),
        [{"lr": lr} for lr in (5e-4, 1.5e-3, 5e-3)],
    ),
}
VARIANTS: dict[str, dict[str, Any]] = {  # These vary PSDPO, and take its tuning.
    "Unstaged": {"switch_step": 0},
    "Unstaged, τ = 0.02": {"switch_step": 0, "tau": 0.02},
    "Unstaged, τ = 0.5": {"switch_step": 0, "tau": 0.5},
    "Unstaged, hard filter": {"switch_step": 0, "tau": 1e-9},
    "Switch at 1/6": {"switch_step": STEPS // 6},
    "Switch at 2/3": {"switch_step": 2 * STEPS // 3},
    "Linear W": {"weighting": "linear"},
}
# The untrained model's starting noise and guidance.
BASE = 1.0, 4.0
CONTROLS = list(itertools.product([1.0, 0.85, 0.7, 0.5], [1.5, 2.5, 4.0, 6.0]))
TAUS = 0.003, 0.01, 0.03, 0.1, 0.3, 1.0


def make_pairs(seed: int, directory: Path) -> Path:
    pairs = directory / "candidates/pairs.jsonl"
    if not pairs.exists():
        sampling = GenerationConfig("miniwan", seed=seed, fast=True)
        demo.make_pairs(pce_min, sampling, world.TRAIN_PROMPTS[:PROMPTS], CANDIDATES, pairs.parent)
    return pairs


def render_plausible_clips(seed: int, directory: Path) -> Path:
    """Render as many physically plausible clips as there are candidates."""
    clips = directory / "clips/clips.jsonl"
    if not clips.exists():
        rng = random.Random(seed)
        scenes = [world.SCENES[prompt] for prompt in world.TRAIN_PROMPTS[:PROMPTS] * CANDIDATES]
        tracks = world.simulate(scenes, [world.LAWFUL] * len(scenes), rng)
        rows = []
        for index, frames in enumerate(world.render(scenes, tracks)):
            video.write_video(path := clips.with_name(f"{index}.mp4"), frames.numpy(), world.FPS)
            rows.append({"prompt": scenes[index].prompt, "video": path})
        manifest.write_manifest(clips, rows)
    return clips


def add_label_noise(pairs: Path, accuracy: float, seed: int) -> Path:
    """Swap each pair's videos with a probability of 1 - accuracy."""
    rng = random.Random(seed)
    return trials.swap_labels(pairs, accuracy, lambda a, b: rng.random() >= accuracy)


def run_arm(seed: int, directory: Path, arm: Arm) -> Result:
    out = directory / f"arm-{provenance.hash_values(arm)[:8]}"

    def compute_result() -> Result:
        if arm.settings.get("objective") == "sft":
            data = render_plausible_clips(seed, directory)
        else:
            data = add_label_noise(make_pairs(seed, directory), arm.accuracy, seed)
        lora = trials.train_lora(data, out, seed, {"steps": STEPS} | arm.settings)
        late = storage.read_log(out / "metrics.jsonl")[-STEPS // 3 :]
        margin = float(np.mean([row.get("margin", 0) for row in late]))
        return trials.evaluate_model(GenerationConfig("miniwan", lora, seed, fast=True)) | {
            "late margin": margin
        }

    return trials.load_or_compute(out / "evaluation.json", compute_result)


def run_control(seed: int, directory: Path, noise: float, guidance: float) -> Result:
    path = directory / f"control-{noise}-{guidance}.json"
    cfg = GenerationConfig("miniwan", seed=seed, guidance=guidance, fast=True)
    return trials.load_or_compute(path, lambda: trials.evaluate_model(cfg, noise))


def measure_residuals(seed: int, pairs: Path, count: int = 192) -> dict[str, Result]:
    """Measure Proposition 3.1 on the gradients of `count` pairs, at the start of training."""
    pretrained = wan.PretrainedWan("miniwan")
    clip = pretrained.native_clip
    cfg = psdpo_min.Config(model="miniwan", data=pairs, objective="dpo", **clip._asdict())
    data = kit.read_dataset(cfg, psdpo_min.row_fields, 0.5)
    encoded = kit.encode_dataset(cfg, data, kit.data.probe_rows(data, range(count), clip))
    learner = psdpo_min.make_learner(
        cfg, pretrained.load_component("transformer", torch.float32), {}, None
    )
    rows = []
    for index in range(count):
        example_seed = provenance.derive_seed(seed, index)
        example = psdpo_min.make_example(encoded, index, pretrained.shift, example_seed)
        batch = learner.to_device(example)
        loss = psdpo_min.objective(cfg, learner, batch)["loss"].sum()
        parts = torch.autograd.grad(loss, list(learner.policy.weights.values()))
        rows.append(torch.cat([part.flatten() for part in parts]).cpu())
    gradients = torch.stack(rows)
    max_norm = gradients.norm(dim=1).max()
    delta_s = torch.tensor(data.get_column("delta_s")[:count])
    conflict = delta_s < 0
    residuals = {}
    for tau in TAUS:
        weight = psdpo_min.semantic_weight(delta_s, tau)[conflict]
        residuals[str(tau)] = {
            "‖ε‖": (weight @ gradients[conflict] / count).norm().item(),
            "p_conf · G · E_conf[W]": (max_norm * weight.sum() / count).item(),
            "Eq. 7": (max_norm * weight.mean()).item(),
        }
    return residuals


def describe_pairs(pairs: Path) -> Result:
    rows = manifest.read_manifest(pairs, manifest.PAIRS)
    delta_s = np.array([psdpo_min.row_fields(row)["delta_s"] for row in rows])
    return {
        "pairs": len(rows),
        "in conflict": float((delta_s < 0).mean()),
        "winner worse by half an attribute": float((delta_s < -1 / 12).mean()),
        "winner better by half an attribute": float((delta_s > 1 / 12).mean()),
        "mean ΔS": float(delta_s.mean()),
    }


def run_seed(
    seed: int, directory: Path, arms: dict[str, Arm], controls: list[tuple[float, float]]
) -> dict[str, Any]:
    pairs = make_pairs(seed, directory)
    untrained = {
        f"noise {n:g}, guidance {g:g}": run_control(seed, directory, n, g) for n, g in controls
    }
    return {
        "untrained": untrained,
        "trained": {name: run_arm(seed, directory, arm) for name, arm in arms.items()},
        "pairs": describe_pairs(pairs),
        "residuals": trials.load_or_compute(
            directory / "residuals.json", lambda: measure_residuals(seed, pairs)
        ),
    }


def tune_method(name: str, directory: Path) -> Arm:
    """Return the method with the best physics of those settings that keep the base's semantics."""
    method, points = METHODS[name]
    arms = [method.with_settings(**point) for point in points]
    results = [run_arm(TUNING_SEED, directory, arm) for arm in arms]
    base = run_control(TUNING_SEED, directory, *BASE)
    ranks = [(r["semantics"] >= base["semantics"], r["physics"]) for r in results]
    return arms[ranks.index(max(ranks))]


def tune_controls(directory: Path) -> list[tuple[float, float]]:
    """Return the base model's settings, and then the Pareto front of physics and diversity."""
    results = {point: run_control(TUNING_SEED, directory, *point) for point in CONTROLS}
    best = [
        point
        for point, result in results.items()
        if math.isfinite(result["diversity"])  # With almost no plausible videos, there is none.
        and not any(
            all(r[k] > result[k] for k in ("physics", "diversity")) for r in results.values()
        )
    ]
    return list(dict.fromkeys([BASE, *best]))


def run_tuning(name: str, directory: Path) -> Any:
    return tune_method(name, directory) if name in METHODS else tune_controls(directory)


def main(out: Path = Path("runs/claims"), seeds: int = 5, workers: int = 2) -> None:
    """Tune, run every arm on every seed, and write the tables and the figure.

    Args:
        out: The directory for the runs and the results. Run the same command again to resume.
        seeds: The number of seeds.
        workers: The number of cores to use.
    """
    directory = out / "tuning"
    trials.map_parallel(make_pairs, [(TUNING_SEED, directory)], 1)
    *tuned, controls = trials.map_parallel(
        run_tuning, [(n, directory) for n in [*METHODS, "none"]], workers
    )
    arms = dict(zip(METHODS, tuned, strict=True))
    arms["DPO, random winners"] = arms["DPO"]._replace(accuracy=0.5)
    # The two methods may choose different settings, so each also runs with the other's.
    arms["DPO, tuned as PSDPO"] = arms["PSDPO"].with_settings(objective="dpo")
    arms["PSDPO, tuned as DPO"] = arms["DPO"].with_settings(objective="psdpo")
    arms |= {name: arms["PSDPO"].with_settings(**settings) for name, settings in VARIANTS.items()}
    print(*arms.items(), controls, sep="\n", flush=True)
    jobs = [(seed, out / f"seed-{seed}", arms, controls) for seed in range(seeds)]
    claims_report.write_report(trials.map_parallel(run_seed, jobs, workers), out)


if __name__ == "__main__":
    tyro.cli(main)
