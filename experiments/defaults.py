"""Test the recipe's sampling steps and its β on miniwan: python -m experiments.defaults

Every arm is the two-round recipe, on five seeds that no other experiment uses.
"""

from pathlib import Path

import tyro

from experiments import rounds, trials
from experiments.trials import NOISY_ACCURACY
from miniwan import world
from psdpo_kit.core import storage

SEED_COUNT = 5
METRICS = "physics", "semantics", "diversity"
FULL_BETA = 50
FIVE_STEPS = rounds.Round(
    36, 25, FULL_BETA / 3, 3e-3, 5, world.SMALL_SIZE, 4, sampling_steps=5, sft_weight=0.2
)
FOUR_STEPS = FIVE_STEPS._replace(sampling_steps=4)  # The default. It is what 20 steps are to Wan.
REUSE = FOUR_STEPS._replace(guidance_reuse=0.5)
ARMS = {  # Each has its round, and its judge's accuracy.
    "4": (FOUR_STEPS, 1),
    "5": (FIVE_STEPS, 1),
    "5-full-beta": (FIVE_STEPS._replace(beta=FULL_BETA), 1),
    "5-reuse": (FIVE_STEPS._replace(guidance_reuse=0.5), 1),
    "4-reuse": (REUSE, 1),
    "4-reuse-full-beta": (REUSE._replace(beta=FULL_BETA), 1),
    "4-reuse-noisy": (REUSE, NOISY_ACCURACY),
    "4-reuse-full-beta-noisy": (REUSE._replace(beta=FULL_BETA), NOISY_ACCURACY),
}
CONTRASTS = [
    *((arm, "base") for arm in ARMS),
    *((arm, "5") for arm in ("4", "5-reuse", "4-reuse", "5-full-beta")),
    ("4-reuse-noisy", "4-reuse-full-beta-noisy"),
]


def format_results(seeds: trials.Seeds) -> str:
    """Return each arm's means, and the paired differences between the arms that were run."""
    keys = *METRICS, "motion", "TFLOP"
    means = [
        [arm, *(f"{trials.compute_mean(seeds, arm, k):.3f}" for k in keys)] for arm in seeds[0]
    ]
    changes = [
        [f"{a} - {b}", *(f"{trials.estimate_change(seeds, a, b, k):+.3f}" for k in METRICS)]
        for a, b in CONTRASTS
        if {a, b} <= seeds[0].keys()
    ]
    tables = (["Arm", *keys], means), (["Difference, 95% Student's t", *METRICS], changes)
    return "\n".join(trials.format_table(*table) for table in tables)


def main(
    out: Path = Path("runs/defaults"),
    workers: int = 2,
    fast: bool = False,
    arms: tuple[str, ...] = tuple(ARMS),
    first_seed: int = 30,
) -> None:
    """Run the arms and the base model on every seed, print the tables, and write results.json.

    Args:
        out: The directory for the runs and the results. Run the same command again to resume.
        workers: The number of processes. Each runs one arm on one seed at a time.
        fast: Sample and train with --fast.
        arms: The names in ARMS to run. Each starts with its sampling steps.
        first_seed: The first of five consecutive seeds.
    """
    if unknown := set(arms) - ARMS.keys():
        raise SystemExit(f"error: --arms {' '.join(unknown)} is not among {', '.join(ARMS)}.")
    recipes = {name: (2 * [ARMS[name][0]], ARMS[name][1]) for name in arms}
    recipes["base"] = [], 1
    seed_range = range(first_seed, first_seed + SEED_COUNT)
    keys = [(name, seed) for name in recipes for seed in seed_range]
    jobs = [(seed, out / f"{name}-{seed}", *recipes[name], fast) for name, seed in keys]
    results = dict(zip(keys, trials.map_parallel(rounds.run_recipe, jobs, workers), strict=True))
    seeds = {seed: {name: results[name, seed] for name in recipes} for seed in seed_range}
    storage.write_json(out / "results.json", {"fast": fast, "seeds": seeds})
    print(format_results(list(seeds.values())))


if __name__ == "__main__":
    tyro.cli(main)
