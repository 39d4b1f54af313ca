"""Run a pair's videos through the model one at a time, which halves the activations for free.

Whatever the loss, its gradient is a · ∇e_chosen + b · ∇e_rejected for two scalars a and b. So each
video's backward pass can run at once, and its small LoRA gradient can wait for the scalar.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fast import Batch


def split_videos[B: Batch](pair: B) -> list[B]:
    assert len(pair.latents) == 1, "only one row's scalars can be applied afterwards"
    noises = pair.noise.expand_as(pair.latents).split(1, 1)
    videos = zip(pair.latents.split(1, 1), noises, strict=True)
    return [pair._replace(latents=latents, noise=noise) for latents, noise in videos]


class SequentialPairBackward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, compute_error: Callable[[Batch], Tensor], pair: Batch, *weights: Tensor
    ) -> Tensor:
        errors = []
        ctx.gradients = []
        for video in split_videos(pair):
            with torch.enable_grad():
                error = compute_error(video)
                ctx.gradients.append(torch.autograd.grad(error.sum(), weights))
            errors.append(error.detach())
        return torch.cat(errors, 1)

    @staticmethod
    def backward(ctx: Any, grad_errors: Tensor) -> tuple[Tensor | None, ...]:
        chosen, rejected = ctx.gradients
        del ctx.gradients
        torch._foreach_mul_(chosen, grad_errors[0, 0])
        torch._foreach_mul_(rejected, grad_errors[0, 1])
        torch._foreach_add_(chosen, rejected)
        return None, None, *chosen
