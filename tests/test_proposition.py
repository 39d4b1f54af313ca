"""Proposition 3.1 and Corollary 3.2, on real LoRA gradients of a small Wan transformer.

With the subsets' fractions p, ∇L = p_match · E_match[∇ℓ] + ε and ‖ε‖ ≤ p_conf · G · E_conf[W].
The bound is computed here with math.exp, so that a wrong W in the script cannot move it.
"""

import dataclasses
import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import psdpo_min
from experiments.architectures import (
    Architecture,
    build_random_pair,
    build_random_transformer,
    build_wan_config,
)
from psdpo_kit.core import devices
from psdpo_kit.core.errors import UserError
from psdpo_kit.core.video import ClipSpec
from psdpo_kit.train import collate
from psdpo_min import Config, staged_sampler

SMALL = build_wan_config(2, 32, 4) | {"attention_head_dim": 12, "text_dim": 8, "num_layers": 1}
N = 6
scores = st.lists(st.floats(-0.125, 0.125, width=32), min_size=N, max_size=N)
taus = st.floats(0.005, 0.5)


class Model:
    """A policy away from its reference, and each pair's unweighted gradient ∇ℓ."""

    def __init__(self):
        self.cfg = Config(rank=2, beta=50, lr=0, recompute="none")
        transformer = build_random_transformer(SMALL, torch.float32, devices.get_device())
        self.learner = psdpo_min.make_learner(self.cfg, transformer, {}, None)
        self.weights = list(self.learner.policy.weights.values())
        for weight in self.weights:
            weight.data.normal_(std=0.1)
        self.pairs = [
            build_random_pair(Architecture(SMALL, 8), ClipSpec(5, 32, 32, 8), 3, i)
            for i in range(N)
        ]
        self.pair_gradients = torch.stack(
            [self.compute_gradient([i], [0] * N, objective="dpo") for i in range(N)]
        )
        self.largest = self.pair_gradients.norm(dim=1).max().item()  # G

    def compute_gradient(self, drawn, delta_s, **settings):
        """What the trainer's own step leaves in .grad for a batch of the drawn pairs."""
        cfg = dataclasses.replace(self.cfg, batch_size=len(drawn), **settings)
        rows = [self.pairs[i]._replace(delta_s=torch.tensor([float(delta_s[i])])) for i in drawn]
        psdpo_min.train_step(cfg, self.learner, collate(rows), 1)
        return torch.cat([weight.grad.flatten() for weight in self.weights]).double()

    def compute_residual(self, drawn, delta_s, tau):
        matching = sum(self.pair_gradients[i] for i in drawn if delta_s[i] >= 0)
        return self.compute_gradient(drawn, delta_s, tau=tau) - matching / len(drawn)

    @property
    def rounding(self):
        return 1e-4 * self.largest  # fp32, batched against one pair at a time


@pytest.fixture(scope="module")
def model():
    return Model()


@given(scores, taus)
def test_residual_is_within_bound(model, delta_s, tau):
    weights = [math.exp(delta / tau) for delta in delta_s if delta < 0]
    epsilon = model.compute_residual(range(N), delta_s, tau).norm()
    assert epsilon <= model.largest * sum(weights) / N + model.rounding


@settings(max_examples=15)
@given(scores, taus)
def test_bound_holds_with_sft_weight(model, delta_s, tau):
    gradients = [model.compute_gradient([i], [0] * N, sft_weight=0.5) for i in range(N)]
    assert all(
        (gradient - model.pair_gradients[i]).norm() > 100 * model.rounding
        for i, gradient in enumerate(gradients)
    )
    expected = sum(
        math.exp(min(0, d) / tau) * gradient for d, gradient in zip(delta_s, gradients, strict=True)
    )
    actual = model.compute_gradient(range(N), delta_s, tau=tau, sft_weight=0.5)
    assert (actual - expected / N).norm() < model.rounding


@given(st.floats(0.01, 4), taus, st.integers(1, 3))
def test_bound_is_tight_for_largest_gradient(model, ratio, tau, copies):
    """So a W that is too small fails, as well as one that is too large."""
    worst = int(model.pair_gradients.norm(dim=1).argmax())
    delta_s = [-ratio * tau if i == worst else 0.01 for i in range(N)]
    drawn = [worst] * copies + [i for i in range(N) if i != worst]
    bound = copies / len(drawn) * model.largest * math.exp(-ratio)
    assert model.compute_residual(drawn, delta_s, tau).norm() == pytest.approx(
        bound, abs=model.rounding
    )
    assert bound > 20 * model.rounding


def test_residual_limits_in_tau(model):
    delta_s = [0.05, -0.05] * (N // 2)
    assert model.compute_residual(range(N), delta_s, 1e-6).norm() < model.rounding
    drift = model.pair_gradients[1::2].sum(0) / N
    assert (
        (model.compute_residual(range(N), delta_s, 1e6) - drift).norm()
        < model.rounding
        < drift.norm() / 100
    )


@settings(max_examples=10)
@given(st.integers(0, 4), taus, st.integers(0, 99))
def test_staging_reduces_cumulative_bound(model, switch, tau, seed):
    delta_s, total = [0.02, -0.01, 0.0, -0.03, 0.05, -0.002], 4
    steps = itertools.islice(staged_sampler(delta_s, switch, N, seed), total)
    residuals = torch.stack([model.compute_residual(drawn, delta_s, tau) for drawn in steps])
    assert residuals[:switch].norm() <= model.rounding
    # A batch of N is a whole pass, so each later step's ε is the expectation itself.
    per_step = model.largest * sum(math.exp(delta / tau) for delta in delta_s if delta < 0) / N
    assert residuals.sum(0).norm() <= (total - switch) * per_step + total * model.rounding
    assert (residuals[switch:].norm(dim=1) > model.rounding).all()


@given(st.lists(st.floats(-1, 1), max_size=20), st.integers(0, 9), st.integers(1, 5), st.integers())
def test_stage_one_draws_no_conflict(others, switch, batch_size, seed):
    delta_s = [0.0, *others]
    steps = list(itertools.islice(staged_sampler(delta_s, switch, batch_size, seed), switch + 21))
    assert all(delta_s[i] >= 0 for drawn in steps[:switch] for i in drawn)
    first_pass = list(itertools.chain(*steps[switch:]))[: len(delta_s)]
    assert sorted(first_pass) == list(range(len(delta_s)))


def test_stage_one_needs_matching_pair():
    with pytest.raises(UserError, match="--switch-step 0"):
        next(staged_sampler([-0.1], 1, 1, 0))
    assert next(staged_sampler([-0.1], 0, 2, 0)) == [0, 0]
