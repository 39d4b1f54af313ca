"""The tables and the figure of docs/results.md, from the results of experiments/claims.py."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from experiments.trials import METRICS, Seeds, compute_mean, estimate_change, format_table
from psdpo_kit.core import pages, stats, storage
from psdpo_kit.evaluate.report import get_error_bars

CONTRASTS = [
    ("Unstaged", "DPO, tuned as PSDPO"),
    ("PSDPO", "DPO, tuned as PSDPO"),
    ("PSDPO, tuned as DPO", "DPO"),
    ("PSDPO", "Unstaged"),
    ("Unstaged, hard filter", "Unstaged"),
    ("Unstaged, τ = 0.02", "Unstaged"),
    ("Unstaged, τ = 0.5", "Unstaged"),
    ("Switch at 1/6", "PSDPO"),
    ("Switch at 2/3", "PSDPO"),
    ("Linear W", "PSDPO"),
    ("PSDPO, 76% judge", "PSDPO"),
    ("SFT on plausible clips", "PSDPO"),
]
PLOTTED_ARMS = (
    "PSDPO",
    "PSDPO, tuned as DPO",
    "DPO",
    "PSDPO, 76% judge",
    "SFT on plausible clips",
    "DPO, random winners",
)


def select_control(seeds: Seeds, arm: str, untrained: list[str]) -> str:
    """Return the untrained setting with the best physics, of those with no less diversity.

    It is chosen on the very seeds that are reported, which favours the control.
    """
    diversity = {name: compute_mean(seeds, name, "diversity") for name in untrained}
    minimum = min(compute_mean(seeds, arm, "diversity"), max(diversity.values()))
    eligible = [name for name in untrained if diversity[name] >= minimum]
    return max(eligible, key=lambda name: compute_mean(seeds, name, "physics"))


def write_report(results: Sequence[dict[str, Any]], out: Path) -> None:
    seeds = [result["untrained"] | result["trained"] for result in results]
    untrained, trained = list(results[0]["untrained"]), list(results[0]["trained"])
    base = untrained[0]

    levels = [
        [arm, *(f"{compute_mean(seeds, arm, key):.3f}" for key in METRICS)] for arm in seeds[0]
    ]
    gains = []
    for arm in trained:
        control = select_control(seeds, arm, untrained)
        over_base = [f"{estimate_change(seeds, arm, base, key):+.3f}" for key in METRICS]
        gains.append(
            [arm, *over_base, f"{estimate_change(seeds, arm, control, 'physics'):+.3f}", control]
        )
    keys = [*METRICS, "late margin"]
    contrasts = [
        [f"{a} less {b}", *(f"{estimate_change(seeds, a, b, key):+.3f}" for key in keys)]
        for a, b in CONTRASTS
    ]
    pairs = [
        [key, f"{stats.estimate_mean_student_t([result['pairs'][key] for result in results]):.3f}"]
        for key in results[0]["pairs"]
    ]
    residuals = [result["residuals"] for result in results]
    bounds = [
        [key, *(f"{compute_mean(residuals, tau, key):.3g}" for tau in residuals[0])]
        for key in next(iter(residuals[0].values()))
    ]
    tables = [
        format_table(["Arm", *METRICS], levels),
        format_table(["Over the base", *METRICS, "physics over the control", "the control"], gains),
        format_table(["Difference", *keys], contrasts),
        format_table(["Pairs", "mean"], pairs),
        format_table(["τ", *residuals[0]], bounds),
    ]
    print(*tables, sep="\n")
    storage.write_file(out / "tables.md", "\n".join(tables))
    storage.write_file(out / "claims.png", plot_claims(seeds, untrained, trained))


def plot_claims(seeds: Seeds, untrained: list[str], trained: list[str]) -> bytes:
    """Plot physics against diversity, and each arm's change in semantics."""
    figure, (left, right) = pages.create_figure(2, 5.6, 4.4)

    def estimate_point(arm: str) -> list[stats.ConfidenceInterval]:
        return [
            stats.estimate_mean_student_t([s[arm][key] for s in seeds])
            for key in ("diversity", "physics")
        ]

    curve = sorted((x.value, y.value) for x, y in map(estimate_point, untrained[1:]))
    left.plot(*zip(*curve, strict=True), "o-", color="grey", label="Untrained, tuned")
    for arm in untrained[0], *PLOTTED_ARMS:
        x, y = estimate_point(arm)
        label = "Base" if arm in untrained else arm
        left.errorbar(x.value, y.value, get_error_bars(y), get_error_bars(x), "o", label=label)
    left.set(
        xlabel="diversity among plausible videos",
        ylabel="fraction of physically plausible videos",
        ylim=(0, 1),
    )
    left.legend(frameon=False, fontsize=8)

    for row, arm in enumerate(reversed(trained)):
        gain = estimate_change(seeds, arm, untrained[0], "semantics")
        right.errorbar(gain.value, row, xerr=get_error_bars(gain), fmt="o", color="black")
    right.axvline(0, color="grey", linewidth=0.8)
    right.set_yticks(range(len(trained)), trained[::-1])
    right.set(xlabel="change in semantics from the base")
    return pages.encode_png(figure)
