"""Estimate a full-size step and the paper's recipe on each model: python -m experiments.count

These are the estimates that --dry-run prints. The LoRA would add about 1% to every step.
"""

import tempfile
from pathlib import Path

import psdpo_min
from experiments.architectures import build_random_lora, write_empty_checkpoint
from fast import recompute
from psdpo_kit import cost, wan

GPU_SIZES = {"1.3B": [80, 24, 16], "5B": [80, 24], "14B": [80]}


def print_steps(name: str, pretrained: wan.PretrainedWan) -> None:
    """Compare a pair's TFLOP under --fast with the stock step's, which recomputes every block."""
    config, clip = pretrained.config, pretrained.native_clip
    weights = build_random_lora(pretrained.build_meta_transformer())
    planner = cost.TrainingPlanner(psdpo_min.Config(fast=True), pretrained, weights, weights, True)
    tokens = pretrained.count_tokens(clip)
    stock = cost.count_row_flop(config, tokens, ["all"] * config["num_layers"], 2) / 1e12
    for size in GPU_SIZES[name]:
        levels, _ = planner.plan_step(clip, cost.get_nominal_gpu(size).capacity, True, "auto")
        fast = cost.count_row_flop(config, tokens, levels, 2) / 1e12
        figures = f"{stock:,.0f} | {fast:,.0f} | {stock / fast:.2f}x"
        print(f"| {name} | {size} GB | {figures} | {recompute.describe_levels(levels)} |")


def print_recipe(pretrained: wan.PretrainedWan) -> None:
    paper = cost.RoundSpec(pretrained.native_clip, prompts=10_000, candidates=2, pairs=3000 * 4)
    stages = {"SFT": cost.estimate_sft_seconds(pretrained, paper.clip, 10_000)}
    stages |= cost.estimate_round_seconds(pretrained, paper)
    stages["total"] = sum(stages.values())
    vbench = paper._replace(prompts=6220, candidates=1)
    stages["VBench's videos"] = cost.estimate_round_sampling(pretrained, vbench).seconds
    for name, seconds in stages.items():
        print(f"| {name} | {seconds / 3600:,.0f} hours on one {cost.REFERENCE_GPU} |")


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        paths = {name: write_empty_checkpoint(name, Path(directory, name)) for name in GPU_SIZES}
        for name, path in paths.items():
            print_steps(name, wan.PretrainedWan(str(path)))
        print_recipe(wan.PretrainedWan(str(paths["1.3B"])))


if __name__ == "__main__":
    main()
