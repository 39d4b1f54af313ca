"""Compare the recipe of two small rounds with the paper's on miniwan: python -m experiments.recipe

Both are tuned over as many settings on two seeds, and then run at several budgets on five others.
Each is judged by the compute at which it reaches 90% of the paper's gain. "small" is tuned and
ablated with the model's default sampling steps. "halved" takes half of them.
"""

import math
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import tyro

from experiments import recipe_report, rounds, trials
from experiments.rounds import Recipe, Round
from experiments.trials import NOISY_ACCURACY
from miniwan import world
from psdpo_kit.core import storage

TUNING_SEEDS = 100, 101
TEST_SEEDS = range(10, 15)
SFT_WEIGHT = 0.2

Arm = tuple[Recipe, float]  # A recipe, and the accuracy of its judge.


class Tuning(NamedTuple):
    beta: float = 100
    lr: float = 1.5e-3
    shift: float = 12

    def build_round(self, prompts: float, steps: float) -> Round:
        """The rate is for 100 steps. A longer run gets a lower one, or it would drift."""
        lr = self.lr * math.sqrt(100 / round(steps))
        return Round(round(prompts), round(steps), self.beta, lr, self.shift)


POINTS = [
    Tuning(),
    *(Tuning(beta=beta) for beta in (70, 140)),
    *(Tuning(lr=lr) for lr in (7.5e-4, 3e-3)),
    Tuning(shift=5),
    Tuning(beta=140, lr=7.5e-4),
    Tuning(lr=7.5e-4, shift=5),
]
# The noisy judge's points divide the exact judge's β and rate by these.
NOISY_DIVISORS = (1, 1), (1.5, 1), (3, 1), (1, 2), (1.5, 2)


def build_paper_recipe(tuning: Tuning, budget: float) -> Recipe:
    """One round of two candidates at full size. The full budget draws each pair about six times."""
    steps = 210 if budget == recipe_report.FULL_BUDGET else 50 * budget
    return [tuning.build_round(144 * budget, steps)]


def build_small_recipe(tuning: Tuning, budget: float) -> Recipe:
    """Two rounds of four small candidates, with the winner's loss, and so with half of the β."""
    spec = tuning.build_round(36 * budget, 25 * budget)
    spec = spec._replace(
        size=world.SMALL_SIZE, candidates=4, sft_weight=SFT_WEIGHT, beta=spec.beta / 2
    )
    return [spec, spec]


def halve_sampling_steps(recipe: Recipe) -> Recipe:
    return [spec._replace(sampling_steps=spec.sampling_steps // 2) for spec in recipe]


class Family(NamedTuple):
    recipe: Callable[[Tuning, float], Recipe]
    tuned_at: float
    budgets: dict[float, list[float]]  # For each judge's accuracy.


FAMILIES = {
    "paper": Family(
        build_paper_recipe, 2, {1: [0.5, 1, 2, 4, 8], NOISY_ACCURACY: [0.25, 0.5, 1, 2, 8]}
    ),
    "small": Family(build_small_recipe, 1, {1: [0.25, 0.5, 1, 2], NOISY_ACCURACY: [0.25, 0.5, 1]}),
}


def list_shorter_arms(tuning: Tuning) -> dict[str, Arm]:
    """The paper's recipe may need fewer steps for its pairs. These count among its budgets."""
    return {
        f"paper 100% {budget}, fewer steps": ([tuning.build_round(144 * budget, 17 * budget)], 1)
        for budget in (2, 4)
    }


def list_ablations(tuning: Tuning) -> dict[str, Arm]:
    """Remove or change each part of the small recipe."""
    spec, _ = recipe = build_small_recipe(tuning, 1)
    quarter = build_small_recipe(tuning, 0.25)[0]
    pairs_only = spec._replace(candidates=2, prompts=2 * spec.prompts)
    paper_round = build_paper_recipe(tuning, 1)[0]._replace(sft_weight=SFT_WEIGHT, beta=spec.beta)
    changed_rounds = {
        "No winner's loss": spec._replace(sft_weight=0, beta=tuning.beta),
        "Almost only the winner's loss": spec._replace(sft_weight=100),
        "Full size, at a quarter of the budget": quarter._replace(size=world.SIZE),
        "Two candidates, for twice the prompts": pairs_only,
        "The other shift": spec._replace(shift=5 if spec.shift == 12 else 12),
    }
    return {name: (2 * [changed], 1) for name, changed in changed_rounds.items()} | {
        "Half of the sampling steps": (halve_sampling_steps(recipe), 1),
        "One round, twice as long": (build_small_recipe(tuning, 2)[:1], 1),
        "The second round at full size": ([spec, spec._replace(size=world.SIZE)], 1),
        "The paper's one round, with the winner's loss": ([paper_round], 1),
        "The noisy judge, with no new tuning": (recipe, NOISY_ACCURACY),
        "Random winners": (recipe, 0.5),
    }


def tune_families(
    out: Path, points: dict[str, list[Tuning]], accuracy: float, workers: int
) -> dict[str, Tuning]:
    """Choose the best physics, less three times any loss of semantics, over the tuning seeds."""
    chosen = {}
    bases = trials.map_parallel(
        rounds.run_recipe, [(s, out / f"{s}", []) for s in TUNING_SEEDS], workers
    )
    base = statistics.fmean(result["semantics"] for result in bases)
    for name, (family, budget, _) in FAMILIES.items():
        arms = {point: (family(point, budget), accuracy) for point in points[name]}
        jobs = [(seed, out / f"{seed}-{name}", arms) for seed in TUNING_SEEDS]
        seeds = trials.map_parallel(run_arms, jobs, workers)
        scores = {}
        for point in arms:
            physics = statistics.fmean(seed[point]["physics"] for seed in seeds)
            semantics = statistics.fmean(seed[point]["semantics"] for seed in seeds)
            scores[point] = physics + 3 * min(0, semantics - base)
            print(f"{name}, {accuracy:.0%} judge, {point}: {physics:.3f}, {semantics:.3f}")
        chosen[name] = max(scores, key=scores.__getitem__)
    return chosen


def run_arms(seed: int, directory: Path, arms: dict) -> dict:
    return {name: rounds.run_recipe(seed, directory, *arm) for name, arm in arms.items()}


def list_arms(name: str, tuned: dict[float, Tuning]) -> dict[str, Arm]:
    family = FAMILIES[name]
    arms = {
        f"{name} {accuracy:.0%} {budget:g}": (family.recipe(tuning, budget), accuracy)
        for accuracy, tuning in tuned.items()
        for budget in family.budgets[accuracy]
    }
    if name == "paper":
        return arms | list_shorter_arms(tuned[1]) | {"base": ([], 1)}
    for arm, (recipe, accuracy) in list(arms.items()):
        arms[arm.replace(name, "halved")] = halve_sampling_steps(recipe), accuracy
    return arms | list_ablations(tuned[1])


def main(out: Path = Path("runs/recipe"), workers: int = 2) -> None:
    """Tune both recipes, run every arm on every seed, and write the tables.

    Args:
        out: The directory for the runs and the results. Run the same command again to resume.
        workers: The number of cores to use.
    """
    best = tune_families(out, dict.fromkeys(FAMILIES, POINTS), 1, workers)
    nearby = {
        name: [x._replace(beta=x.beta / b, lr=x.lr / r) for b, r in NOISY_DIVISORS]
        for name, x in best.items()
    }
    noisy = tune_families(out, nearby, NOISY_ACCURACY, workers)
    print(best, noisy, sep="\n", flush=True)
    arms = {name: list_arms(name, {1: best[name], NOISY_ACCURACY: noisy[name]}) for name in best}
    jobs = [(seed, out / f"{seed}-{name}", arms[name]) for name in arms for seed in TEST_SEEDS]
    by_family = trials.map_parallel(run_arms, jobs, workers)
    count = len(TEST_SEEDS)
    results = [
        paper | small for paper, small in zip(by_family[:count], by_family[count:], strict=True)
    ]
    storage.write_json(out / "results.json", results)
    print(recipe_report.format_report(results))


if __name__ == "__main__":
    tyro.cli(main)
