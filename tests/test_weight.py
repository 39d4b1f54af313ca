"""W(ΔS): the paper's properties D1 to D4, its limits, and the loss that it multiplies."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from psdpo_min import (
    noise_level,
    psdpo_loss,
    semantic_weight,
    timestep_weight,
    velocity_error,
    winner_loss,
)

taus = st.floats(1e-3, 10)
matches, conflicts = st.floats(0, 2), st.floats(-2, -1e-6)
forms = st.sampled_from(["exp", "linear"])
errors = st.lists(st.floats(0, 2), min_size=2, max_size=2)


def compute_weight(delta_s, tau, form="exp", dtype=torch.float64):
    return semantic_weight(torch.tensor(delta_s, dtype=dtype), tau, form).item()


def compute_loss(error, ref_error, weight=1.0, omega=1.0, beta=2000.0):
    inputs = (torch.tensor([x], dtype=torch.float64) for x in (error, ref_error, weight, omega))
    return [x.item() for x in psdpo_loss(*inputs, beta)]


def test_hand_computed_values():
    assert compute_weight(-0.02, 0.02) == pytest.approx(1 / math.e)
    assert compute_weight(-0.01, 0.02, "linear") == pytest.approx(0.5)
    # The winner's error falls by 0.001 and the loser's rises by 0.002: 1000 · 0.5 · 0.003.
    value, margin = compute_loss([0.099, 0.202], [0.1, 0.2], weight=0.25, omega=0.5)
    assert margin == pytest.approx(1.5)
    assert value == pytest.approx(0.25 * math.log(1 + math.exp(-1.5)))
    prediction, latents, noise = (torch.full((1, 1, 2, 3), x) for x in (1.0, 2.0, 5.0))
    assert velocity_error(prediction, latents, noise).item() == 4
    assert timestep_weight(torch.tensor([0, 0.25, 1]), "flow").tolist() == [1, 0.5625, 0]
    assert timestep_weight(torch.tensor([0, 0.25, 1]), "constant").tolist() == [1, 1, 1]
    assert noise_level(torch.tensor([0, 0.5, 1]), 3).tolist() == [0, 0.75, 1]


@given(matches, taus, forms)
def test_d1_matching_pairs_have_weight_one(delta_s, tau, form):
    assert compute_weight(delta_s, tau, form) == 1


@given(st.floats(-20, 0), st.floats(1e-3, 5), taus)
def test_d2_weight_decreases_with_conflict(ratio, further, tau):
    assert compute_weight((ratio - further) * tau, tau) < compute_weight(ratio * tau, tau) <= 1


@given(st.floats(0, 1), taus)
def test_d3_mild_and_severe_conflicts(fraction, tau):
    assert compute_weight(-fraction * tau / 10, tau) > 0.9
    assert compute_weight(-(5 + fraction) * tau, tau) < 0.01


@given(conflicts, st.floats(3e-3, 10))
def test_d4_weight_is_positive(delta_s, tau):
    assert compute_weight(delta_s, tau) > 0


@pytest.mark.parametrize("dtype, last", [(torch.float32, 103), (torch.float64, 744)])
def test_weight_underflow_threshold(dtype, last):
    """At τ = 0.02, fp32 holds out to ΔS = -2.06: beyond any difference of two cosines."""
    assert (
        compute_weight(-last * 0.02, 0.02, dtype=dtype)
        > 0
        == compute_weight(-(last + 2) * 0.02, 0.02, dtype=dtype)
    )


@given(conflicts, taus, forms)
def test_continuous_at_zero(delta_s, tau, form):
    assert 0 < 1 - compute_weight(delta_s, tau, form) <= -delta_s / tau + 1e-15


@given(st.one_of(matches, conflicts), forms)
def test_tau_limits_are_hard_filter_and_dpo(delta_s, form):
    assert compute_weight(delta_s, 1e-12, form) == (delta_s >= 0)
    assert compute_weight(delta_s, 1e12, form) == pytest.approx(1, abs=1e-11)


@given(conflicts, taus)
def test_linear_form_is_smaller_and_violates_d4(delta_s, tau):
    assert compute_weight(delta_s, tau, "linear") <= compute_weight(delta_s, tau)
    assert compute_weight(delta_s - tau, tau, "linear") == 0


@given(errors, st.floats(0, 1))
def test_loss_at_reference_is_w_log_2(error, weight):
    assert compute_loss(error, error, weight) == [pytest.approx(weight * math.log(2)), 0]


@given(errors, errors)
def test_swapping_pair_negates_margin(error, ref_error):
    assert compute_loss(error[::-1], ref_error[::-1])[1] == -compute_loss(error, ref_error)[1]


@given(errors, st.floats(0, 1), st.floats(0, 1), st.floats(1, 5000))
def test_winner_loss_starts_at_zero_with_eq_4_gradient(errors, weight, omega, beta):
    ref_error, *rest = (torch.tensor([x], dtype=torch.float64) for x in (errors, weight, omega))
    error = ref_error.clone().requires_grad_()
    added = winner_loss(error, ref_error, *rest, beta)
    (actual,) = torch.autograd.grad(added, error)
    (expected,) = torch.autograd.grad(psdpo_loss(error, ref_error, *rest, beta)[0], error)
    assert added == 0 and actual[0].tolist() == [pytest.approx(expected[0, 0].item()), 0]
