"""Turn the results of experiments.recipe into the tables of docs/results.md."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from experiments.trials import Result, Seeds, compute_mean, estimate_change, format_table

FULL_BUDGET = 8  # The paper's, in units of 144 prompts.
TARGET_FRACTIONS = 0.7, 0.8, 0.9  # Of the paper's gain at that budget.


def compute_gain(seeds: Seeds, arm: str) -> float:
    return compute_mean(seeds, arm, "physics") - compute_mean(seeds, "base", "physics")


def interpolate_at_gain(seeds: Seeds, family: str, target: float) -> Result:
    """Return the least TFLOP that gain the target, and the other metrics at that budget.

    All are NaN if the smallest budget already reaches the target, or no budget does.
    """
    arms = [arm for arm in seeds[0] if arm.startswith(family)]
    frontier: list[str] = []  # A dominated arm would overstate its family's cost.
    for arm in sorted(arms, key=lambda arm: compute_mean(seeds, arm, "TFLOP")):
        if not frontier or compute_gain(seeds, arm) > compute_gain(seeds, frontier[-1]):
            frontier.append(arm)
    gains = [compute_gain(seeds, arm) for arm in frontier]

    def interpolate(values: Sequence[float]) -> float:
        return float(np.interp(target, gains, values, left=math.nan, right=math.nan))

    log_tflop = interpolate([math.log(compute_mean(seeds, arm, "TFLOP")) for arm in frontier])
    return {"TFLOP": math.exp(log_tflop)} | {
        key: interpolate([compute_mean(seeds, arm, key) for arm in frontier])
        for key in ("semantics", "diversity")
    }


def format_arms(seeds: Seeds) -> list[str]:
    """Compare each budget with the base model, and each ablation with the small recipe."""

    def format_row(arm: str, baseline: str) -> list[str]:
        changes = (estimate_change(seeds, arm, baseline, key) for key in ("physics", "semantics"))
        tflop, diversity = (f"{compute_mean(seeds, arm, k):.2f}" for k in ("TFLOP", "diversity"))
        return [arm, tflop, *(f"{change:+.3f}" for change in changes), diversity]

    header = ["Arm", "TFLOP", "Physics", "Semantics", "Diversity"]
    budgets = [arm for arm in seeds[0] if "%" in arm]
    ablations = [arm for arm in seeds[0] if arm not in ("base", *budgets)]
    base = (f"{key} {compute_mean(seeds, 'base', key.lower()):.3f}" for key in header[2:])
    return [
        f"The base model has {', '.join(base).lower()}.",
        format_table(header, (format_row(arm, "base") for arm in budgets)),
        format_table(header, (format_row(arm, "small 100% 1") for arm in ablations)),
    ]


def format_savings(seeds: Seeds, family: str, judge: str) -> str:
    """Compare the compute that the paper's recipe and `family` need for each target."""

    def interpolate_both(subset: Seeds, fraction: float) -> list[Result]:
        target = fraction * compute_gain(subset, f"paper {judge} {FULL_BUDGET}")
        return [interpolate_at_gain(subset, f"{x} {judge}", target) for x in ("paper", family)]

    def format_ratio(paper: Result, recipe: Result) -> str:
        return f"{paper['TFLOP'] / recipe['TFLOP']:.1f}"

    def format_row(fraction: float) -> list[str]:
        paper, recipe = interpolate_both(seeds, fraction)
        subsets = itertools.combinations(seeds, len(seeds) - 1)
        ratios = ", ".join(format_ratio(*interpolate_both(x, fraction)) for x in subsets)
        metrics = (f"{paper[key]:.3f}, {recipe[key]:.3f}" for key in paper)
        return [f"{fraction:.0%}", *metrics, format_ratio(paper, recipe), ratios]

    header = [f"Fraction of the gain, {judge} judge", f"TFLOP: paper, {family}"]
    header += ["Semantics", "Diversity", "Ratio", "Without each seed in turn"]
    return format_table(header, map(format_row, TARGET_FRACTIONS))


def format_report(seeds: Seeds) -> str:
    note = "nan means that the target lies outside the budgets that were run."
    cases = itertools.product(("halved", "small"), ("100%", "76%"))
    return "\n".join([*format_arms(seeds), *(format_savings(seeds, *x) for x in cases), note])
