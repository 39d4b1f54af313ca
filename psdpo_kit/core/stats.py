"""Compute means with 95% confidence intervals."""

__lazy_modules__ = ["scipy.stats"]

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.stats


class ConfidenceInterval(NamedTuple):
    value: float
    low: float
    high: float
    n: int

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} [{self.low:{spec}}, {self.high:{spec}}]"


def estimate_mean(values: Sequence[float] | np.ndarray) -> ConfidenceInterval:
    """Return the mean with a bootstrap interval. To compare two runs, pass paired differences."""
    array = np.asarray(values, float)
    if len(array) < 2:
        return ConfidenceInterval(float(array.mean()), -np.inf, np.inf, len(array))
    low, high = scipy.stats.bootstrap(
        [array], np.mean, n_resamples=4000, batch=100, method="percentile", rng=0
    ).confidence_interval
    return ConfidenceInterval(float(array.mean()), float(low), float(high), len(array))


def estimate_mean_student_t(values: Sequence[float] | np.ndarray) -> ConfidenceInterval:
    """Return the mean with Student's t interval. A bootstrap of a few values is too narrow."""
    mean = float(np.mean(values))
    half_width = float(scipy.stats.t.ppf(0.975, len(values) - 1) * scipy.stats.sem(values))
    return ConfidenceInterval(mean, mean - half_width, mean + half_width, len(values))


def estimate_proportion(outcomes: Sequence[bool]) -> ConfidenceInterval:
    """Return the fraction of true outcomes with Wilson's interval, which holds near 0 and 1 too."""
    result = scipy.stats.binomtest(sum(outcomes), len(outcomes))
    low, high = result.proportion_ci(method="wilson")
    return ConfidenceInterval(float(result.statistic), float(low), float(high), len(outcomes))
