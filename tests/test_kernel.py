"""The Triton kernel against the script's loss: on a GPU, or else in Triton's interpreter."""

import math
import os
import subprocess
import sys

import pytest
import torch
from conftest import ROOT, needs_gpu
from hypothesis import given
from hypothesis import strategies as st

import psdpo_min

pytest.importorskip("triton")
from fast import kernel

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def compute_loss_and_gradient(module, prediction, latents, noise, ref_error, weight, omega, beta):
    prediction = prediction.detach().requires_grad_()
    error = module.velocity_error(prediction, latents, noise)
    loss, margin = module.psdpo_loss(error, ref_error, weight, omega, beta)
    upstream = torch.linspace(0.5, 2, len(loss)).to(loss)
    return error, margin, loss, torch.autograd.grad((upstream * loss).sum(), prediction)[0]


def build_inputs(pairs, shape, seed, dtype=torch.float32, spread=1e-3):
    """The prediction is strided, as a transformer's unpatchified output may be."""
    generator = torch.Generator().manual_seed(seed)
    sizes = (pairs, 2, *shape[::-1]), (pairs, 2, *shape), (pairs, 1, *shape), (4, pairs)
    prediction, latents, noise, extra = (
        torch.randn(s, generator=generator).to(DEVICE) for s in sizes
    )
    prediction = prediction.to(dtype).permute(0, 1, *range(len(shape) + 1, 1, -1))
    ref_error = psdpo_min.velocity_error(prediction, latents, noise) + spread * extra[:2].T
    return prediction, latents, noise, ref_error, extra[2].sigmoid(), extra[3].sigmoid()


def assert_kernel_matches(tensors, beta):
    actual = compute_loss_and_gradient(kernel, *tensors, beta)
    exact = compute_loss_and_gradient(psdpo_min, *(x.double() for x in tensors), beta)
    # An fp32 mean is good to a few parts in 1e7. The margin magnifies that by β, the loss moves
    # by no more than the margin, and the gradient by that same amount as a fraction of itself.
    margin_tolerance = 5e-7 * beta * exact[0].max().item()
    # Each prediction - target also carries the target's rounding, which averages out over a video.
    cancelled = 1e-6 * (exact[0] / tensors[1][0, 0].numel()).sqrt()
    assert ((actual[0] - exact[0]).abs() <= 5e-7 * exact[0] + cancelled).all()
    for value, reference in zip(actual[1:3], exact[1:3], strict=True):
        torch.testing.assert_close(
            value.double(), reference, rtol=1e-6, atol=margin_tolerance + 1e-7
        )
    rtol = margin_tolerance + 1e-5 + torch.finfo(tensors[0].dtype).eps
    floor = 1e-6 * exact[3].abs().max().item() + 1e-30  # prediction - target cancels here and there
    torch.testing.assert_close(actual[3].double(), exact[3], rtol=rtol, atol=floor)


@given(
    st.integers(1, 3),
    st.sampled_from([(1, 1), (3, 7), (2047, 1), (2048, 1), (3, 683), (5, 3, 7, 41)]),
    st.sampled_from([torch.float32, torch.bfloat16]),
    st.sampled_from([1.0, 100.0, 2000.0]),
    st.sampled_from([0, 1e-3, 1.0, 1e3]),  # margins from 0 to a million
    st.integers(0, 999),
)
def test_values_and_gradients_match_float64(pairs, shape, dtype, beta, spread, seed):
    assert_kernel_matches(build_inputs(pairs, shape, seed, dtype, spread), beta)


def test_per_video_noise():
    prediction, latents, _, *rest = build_inputs(2, (5, 9), 0)
    assert_kernel_matches((prediction, latents, latents.flip(0, 1), *rest), 1.0)


def test_more_pairs_than_one_program():
    assert_kernel_matches(build_inputs(kernel.PAIRS + 3, (2, 2), 0), 100.0)


@needs_gpu
def test_full_size_latents():
    assert_kernel_matches(build_inputs(2, (16, 21, 60, 104), 0, torch.bfloat16), 2000.0)


def test_hand_computed_values():
    """The target is 3, so the errors are 1 and 4, and the margin is 1 · ((2 - 1) - (4 - 4))."""
    values = [[[2.0], [5.0]]], [[[1.0], [1.0]]], [[[4.0]]], [[2.0, 4.0]], [0.5], [1.0]
    error, margin, loss, gradient = compute_loss_and_gradient(
        kernel, *(torch.tensor(x, device=DEVICE) for x in values), 2.0
    )
    slope = 0.5 * 0.5 / (1 + math.e)  # the upstream 0.5, W, and sigmoid(-1)
    assert (error.tolist(), margin.item()) == ([[1, 4]], 1)
    assert loss.item() == pytest.approx(0.5 * math.log(1 + 1 / math.e))
    assert gradient.flatten().tolist() == pytest.approx([-2 * slope, -4 * slope])


def test_results_are_deterministic():
    tensors = build_inputs(2, (9, 1001), 0)
    first, second = (compute_loss_and_gradient(kernel, *tensors, 2000.0) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("beta", [1.0, 100.0, 2000.0, 1e5])
def test_float64_kernel_equals_script(beta):
    """--fast trusts the script's source, so this is what ties that source to the kernel."""
    prediction, latents, noise, ref_error, weight, omega = build_inputs(40, (4, 3, 2, 3), 0)
    sizes = torch.logspace(-2, 1, 40).view(-1, 1, 1, 1, 1, 1).to(DEVICE)
    tensors = [x.double() for x in (sizes * prediction, sizes * latents, noise)]
    gaps = torch.logspace(-7, 0, 40).to(DEVICE)[:, None] * ref_error.diff().sign()
    ref_error = psdpo_min.velocity_error(*tensors) + torch.cat([gaps, -gaps], 1)
    tensors += [ref_error, weight.double() ** 4, omega.double()]
    actual, expected = (
        compute_loss_and_gradient(module, *tensors, beta) for module in (kernel, psdpo_min)
    )
    # float64 rounds an error to 1e-16 of itself, and the margin magnifies that by β.
    for value, reference in zip(actual, expected, strict=True):
        torch.testing.assert_close(value, reference, rtol=1e-12 * beta, atol=1e-13 * beta)


BUILD = """
import triton
from triton.backends.compiler import GPUTarget
from fast import kernel

for function in kernel.error_forward, kernel.error_backward, kernel.pair_forward:
    for half, full in ("*bf16", "*fp32"), ("*fp64", "*fp64"):  # Training, and the tests.
        types = dict.fromkeys(["size", "group_size", "pairs"], "i32") | {"BLOCK": "constexpr"}
        types |= {"prediction": half, "out": half}
        signature = {name: types.get(name, full) for name in function.arg_names}
        block = kernel.PAIRS if function is kernel.pair_forward else kernel.BLOCK
        source = triton.compiler.ASTSource(function, signature, {"BLOCK": block})
        for capability in 80, 89, 90, 120:
            built = triton.compile(source, GPUTarget("cuda", capability, 32))
            assert built.asm["cubin"] and "atom." not in built.asm["ptx"]
"""


def test_kernels_compile_without_atomics():
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    subprocess.run([sys.executable, "-c", BUILD], cwd=ROOT, env=environment, check=True)
