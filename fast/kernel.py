"""The per-timestep, W-weighted DPO diffusion loss in Triton, forward and backward.

    e      = mean((prediction - (noise - latents))²)                 for each video
    margin = β/2 · ω · [(e_ref - e)(chosen) - (e_ref - e)(rejected)]    for each pair
    loss   = -W · log sigmoid(margin)

The kernel is split at e, so that a pair's videos can pass through the model one at a time. The
first half reads each tensor once and never stores the target. Sums are in the latents' precision,
and in a fixed order with no atomics, so results repeat to the bit.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 2048  # Each program takes this many elements of a video.
PAIRS = 64  # Each program takes this many pairs.


@triton.jit
def compute_residual(prediction, latents, noise, size, group_size, BLOCK: tl.constexpr):
    """Compute a block of prediction - target. `group_size` consecutive videos share a noise."""
    video = tl.program_id(1).to(tl.int64)
    video_offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    offsets = video * size + video_offsets
    mask = video_offsets < size
    z = tl.load(latents + offsets, mask, 0.0)
    target = tl.load(noise + video // group_size * size + video_offsets, mask, 0.0) - z
    return tl.load(prediction + offsets, mask, 0.0).to(z.dtype) - target, offsets, mask


@triton.jit
def error_forward(prediction, latents, noise, sums, size, group_size, BLOCK: tl.constexpr):
    residual, _, _ = compute_residual(prediction, latents, noise, size, group_size, BLOCK)
    offset = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    tl.store(sums + offset, tl.sum(residual * residual))


@triton.jit
def error_backward(
    prediction, latents, noise, grad_error, out, size, group_size, BLOCK: tl.constexpr
):
    residual, offsets, mask = compute_residual(prediction, latents, noise, size, group_size, BLOCK)
    scale = 2 * tl.load(grad_error + tl.program_id(1)) / size
    tl.store(out + offsets, (scale * residual).to(out.dtype.element_ty), mask)


@triton.jit
def pair_forward(error, ref, weight, scale, loss, margin, slope, pairs, BLOCK: tl.constexpr):
    """Compute the loss, the margin and d(loss)/d(margin). `scale` is β/2 · ω."""
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < pairs
    first, second = 2 * offsets, 2 * offsets + 1
    chosen = tl.load(ref + first, mask, 0.0) - tl.load(error + first, mask, 0.0)
    rejected = tl.load(ref + second, mask, 0.0) - tl.load(error + second, mask, 0.0)
    m = tl.load(scale + offsets, mask, 0.0) * (chosen - rejected)
    w = tl.load(weight + offsets, mask, 0.0)
    exp_term = tl.exp(-tl.abs(m))  # This cannot overflow.
    tl.store(loss + offsets, w * (tl.where(m > 0, 0.0, -m) + tl.log(1 + exp_term)), mask)
    tl.store(margin + offsets, m, mask)
    tl.store(slope + offsets, -w * tl.where(m > 0, exp_term, 1.0) / (1 + exp_term), mask)


class VelocityError(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, prediction: Tensor, latents: Tensor, noise: Tensor) -> Tensor:
        rows, videos = latents.shape[:2]
        size = latents[0, 0].numel()
        assert prediction.shape == latents.shape == noise.expand_as(latents).shape
        assert noise.numel() == rows * noise.shape[1] * size
        inputs = [x.contiguous() for x in (prediction, latents, noise)]
        ctx.save_for_backward(*inputs)
        ctx.grid = triton.cdiv(size, BLOCK), rows * videos
        ctx.sizes = size, videos // noise.shape[1], BLOCK
        sums = latents.new_empty(rows, videos, ctx.grid[0])
        error_forward[ctx.grid](*inputs, sums, *ctx.sizes)
        return sums.sum(2) / size

    @staticmethod
    def backward(ctx: Any, grad_error: Tensor) -> tuple[Tensor, None, None]:
        inputs = ctx.saved_tensors
        out = torch.empty_like(inputs[0])
        error_backward[ctx.grid](*inputs, grad_error.contiguous(), out, *ctx.sizes)
        return out, None, None


class PairLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, error: Tensor, ref: Tensor, weight: Tensor, scale: Tensor) -> Any:
        pairs = len(error)
        assert error.shape == ref.shape == (pairs, 2) and weight.shape == scale.shape == (pairs,)
        inputs = [x.contiguous() for x in (error, ref, weight, scale)]
        loss, margin, slope = (error.new_empty(pairs) for _ in range(3))
        pair_forward[(triton.cdiv(pairs, PAIRS),)](*inputs, loss, margin, slope, pairs, PAIRS)
        ctx.save_for_backward(slope, scale)
        return loss, margin

    @staticmethod
    def backward(
        ctx: Any, grad_loss: Tensor, grad_margin: Tensor
    ) -> tuple[Tensor, None, None, None]:
        slope, scale = ctx.saved_tensors
        grad_rejected = scale * (grad_loss * slope + grad_margin)
        return torch.stack([-grad_rejected, grad_rejected], 1), None, None, None


def velocity_error(prediction: Tensor, latents: Tensor, noise: Tensor) -> Tensor:
    return VelocityError.apply(prediction, latents, noise)


def psdpo_loss(
    error: Tensor, ref_error: Tensor, weight: Tensor, omega: Tensor, beta: float
) -> tuple[Tensor, Tensor]:
    return PairLoss.apply(error, ref_error, weight, beta / 2 * omega)
