"""The experiments' comparisons of recipes."""

import math

import pytest

from experiments import defaults
from experiments.recipe_report import interpolate_at_gain


def build_seeds(**arms):
    """Return one seed, in which each arm is its TFLOP and its gain."""
    arms |= {"base": (0, 0)}
    return [
        {
            name: {"TFLOP": tflop, "physics": 0.4 + gain, "semantics": 0.9, "diversity": 2 - gain}
            for name, (tflop, gain) in arms.items()
        }
    ]


def test_dominated_arms_are_ignored():
    results = build_seeds(
        paper_small=(1, 0.2), paper_poor=(3, 0.1), paper_large=(4, 0.4), small=(0.1, 0.3)
    )
    expected = {"TFLOP": 2, "semantics": 0.9, "diversity": 1.7}
    assert interpolate_at_gain(results, "paper", 0.3) == pytest.approx(expected)


@pytest.mark.parametrize("target", [0.1, 0.5])
def test_nothing_is_extrapolated(target):
    results = build_seeds(paper_small=(1, 0.2), paper_large=(4, 0.4))
    assert math.isnan(interpolate_at_gain(results, "paper", target)["TFLOP"])


def test_default_arms_are_paired_by_seed():
    levels = {"base": (0.1, 0.3, 0.5), "4": (0.3, 0.6, 0.9)}  # The gains are 0.2, 0.3 and 0.4.
    keys = *defaults.METRICS, "motion", "TFLOP"
    seeds = [{arm: dict.fromkeys(keys, x[i]) for arm, x in levels.items()} for i in range(3)]
    # t(0.975, 2) = 4.303, and the standard error is 0.1 / sqrt(3).
    assert "| 4 - base | +0.300 [+0.052, +0.548] |" in defaults.format_results(seeds)
