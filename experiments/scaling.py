"""Time each stage of one round of the recipe on several numbers of processes.

    python -m experiments.scaling --processes 1 2 4 8 --out runs/scaling
    python -m experiments.scaling --processes 1 2 --model Wan-AI/Wan2.1-T2V-1.3B-Diffusers \\
        --fast --count 16 --steps 8 --eval-count 2

"Work" is the time of the first process in the stage's loop, at the speed of its last batch. "Total"
is the wall time, with imports, loading and compilation. A CPU run needs a core for each process.
"""

import functools
import sys
from dataclasses import replace
from pathlib import Path

import torch
import tyro
from safetensors.torch import load_file

import recipe_min
from psdpo_kit import stages as kit

DEFAULT_CONFIG = recipe_min.Config(
    out=Path("runs/scaling"), model="miniwan", rounds=1, count=144, steps=50, fast=False
)


def run_round(cfg: recipe_min.Config) -> dict[str, tuple[float, float]]:
    """Run a round without its reports. Return each stage's work seconds and total seconds."""
    kit.require(not cfg.out.exists(), f"{cfg.out} exists, so its stages would not be timed.")
    stages = recipe_min.plan_stages(recipe_min.build_recipe(cfg, {}))
    # One process also gets a new worker, so that every total includes the same start-up.
    return {
        stage.name: kit.run_stage(stage, cfg.num_processes, True, None)[:2]
        for stage in stages
        if stage.kind != "report"
    }


def load_learned_weights(out: Path) -> torch.Tensor:
    weights = load_file(out / "lora.safetensors")
    return torch.cat([x.flatten() for name, x in sorted(weights.items()) if "lora_B" in name])


def main(
    cfg: tyro.conf.OmitArgPrefixes[recipe_min.Config] = DEFAULT_CONFIG,
    processes: tuple[int, ...] = (1, 2),
    options: tyro.conf.Suppress[kit.Options | None] = None,
) -> None:
    """Print each stage's time and speed-up, and how far each LoRA is from the first.

    Args:
        cfg: The options of recipe_min.py. --out must be a new directory.
        processes: The process counts to compare. The first is the baseline.
    """
    cfg, out = replace(cfg, options=options or {}), cfg.out
    gpus = kit.list_gpus(cfg.device)
    results = {n: run_round(replace(cfg, out=out / str(n), num_processes=n)) for n in processes}

    print(f"\nOn {gpus[0] if gpus else 'the CPU'}, with {cfg.model}\n")
    print("| Stage | Processes | Work, s | Speed-up | Total, s | Speed-up |\n" + "| --- " * 6 + "|")
    for name, baseline in results[processes[0]].items():
        for count, result in results.items():
            pairs = zip(result[name], baseline, strict=True)
            cells = [f"{x:.1f} | {first / x:.2f}x" if x else "0 | " for x, first in pairs]
            print(f"| {name} | {count} | {' | '.join(cells)} |")
    expected = load_learned_weights(out / str(processes[0]))
    for count in processes[1:]:
        difference = (load_learned_weights(out / str(count)) - expected).norm() / expected.norm()
        print(f"With {count} processes, the LoRA's relative difference is {difference:.1e}.")


if __name__ == "__main__":
    with kit.handle_cli_errors("Lower --size."):
        words, forwarded = kit.split_options(sys.argv[1:], recipe_min.GROUPS)
        tyro.cli(functools.partial(main, options=forwarded), args=words)
