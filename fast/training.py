"""`psdpo_min.py --fast`: faster versions of the script's functions, where those are unedited."""

import functools
import os
from collections.abc import Callable

import torch
from torch import Tensor

import fast
from fast import checks, machine
from fast.reference import ReferenceErrorCache
from fast.split import SequentialPairBackward, split_videos
from fast.transformer import CompiledTrainingForward
from psdpo_kit import cost
from psdpo_kit.core import console, devices, provenance
from psdpo_kit.train import ReferenceStore
from psdpo_kit.train.config import is_unedited
from psdpo_kit.train.data import count_tokens

LossFunction = Callable[..., tuple[Tensor, Tensor]]


def can_use_kernel(script: provenance.Script, name: str) -> bool:
    """Return whether a function's Triton kernel can replace it, and log the choice."""
    device = devices.get_device().type
    if device != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        console.log_info(f"{name}: using PyTorch (the Triton kernel requires CUDA; {device=!s}).")
        return False
    if fast.list_edited(script, name):
        console.log_info(f"{name}: using PyTorch (the function was edited).")
        return False
    console.log_info(f"{name}: using the Triton kernel.")
    return True


def dispatch_loss(
    plain_loss: LossFunction,
    error: Tensor,
    ref_error: Tensor,
    weight: Tensor,
    omega: Tensor,
    beta: float,
) -> tuple[Tensor, Tensor]:
    """Use the kernel unless an edit has changed an input's shape, or made it need a gradient."""
    from fast import kernel

    shapes = (len(error), 2), (len(error),), (len(error),)
    is_supported = (error.shape == shapes[0] and isinstance(beta, int | float)) and all(
        isinstance(x, Tensor) and not x.requires_grad and (x.shape, x.dtype) == (shape, error.dtype)
        for x, shape in zip((ref_error, weight, omega), shapes, strict=True)
    )
    compute_loss = kernel.psdpo_loss if is_supported else plain_loss
    return compute_loss(error, ref_error, weight, omega, beta)


def accelerate_training[P: fast.Policy, B: fast.Batch](
    script: provenance.Script,
    plain: fast.ScriptFunctions[P, B],
    policy: P,
    optimizer: torch.optim.Optimizer,
    recompute: str,
    store: ReferenceStore | None,
) -> fast.ScriptFunctions[P, B]:
    transformer = policy.transformer
    checks.check_unmodified_blocks(transformer)
    machine.configure_compiler()
    transformer.forward = forward = CompiledTrainingForward(transformer, recompute)
    console.log_info(backend := machine.describe_backend(transformer, forward.kernels))
    functions = plain
    if can_use_kernel(script, "psdpo_loss"):
        functions = plain._replace(psdpo_loss=functools.partial(dispatch_loss, plain.psdpo_loss))
    if edited := fast.list_edited(script, *fast.ERROR_DEFINITIONS):
        console.log_info(
            f"flow_errors: using the script's function ({' and '.join(edited)} edited). A pair's "
            "videos therefore share each pass, and the reference's errors are not stored."
        )
        return functions

    velocity_error = plain.velocity_error
    if can_use_kernel(script, "velocity_error"):
        from fast import kernel

        velocity_error = kernel.velocity_error

    def run_pass(batch: B) -> Tensor:
        noisy = plain.add_noise(batch.latents, batch.noise, batch.sigma)
        return velocity_error(policy(noisy, batch.sigma, batch.text), batch.latents, batch.noise)

    def compute_errors(batch: B) -> Tensor:
        rows, videos = batch.latents.shape[:2]
        if rows > 1 or videos == 1 or count_tokens(batch.latents) <= cost.TOKENS_PER_PASS:
            return run_pass(batch)
        if torch.is_grad_enabled():
            weights = [weight for weight in policy.weights.values() if weight.requires_grad]
            return SequentialPairBackward.apply(run_pass, batch, *weights)
        return torch.cat([run_pass(video) for video in split_videos(batch)], 1)

    compute_reference_errors: Callable[[B], Tensor] = compute_errors
    if store:
        tensors, reference_hash = store
        code = script.hash_definitions()
        identity = provenance.hash_values(reference_hash, policy.dtype, backend, code)
        # Only an edit can change the frozen LoRA during a run, as a moving reference does.
        frozen = [x for name, x in transformer.named_parameters() if ".init." in name]
        watched = [] if is_unedited(script) else frozen
        cache = ReferenceErrorCache(compute_errors, plain.to_device, tensors, identity, watched)
        optimizer.register_step_pre_hook(lambda *_: cache.flush())
        functions = functions._replace(to_device=cache.to_device)
        compute_reference_errors = cache.get_errors

    scalings = [layer.scaling for layer in policy.layers.values()]
    reference_scalings = [x | {"policy": 0} if "policy" in x else dict(x) for x in scalings]

    def flow_errors(model: P, batch: B) -> Tensor:
        if model is not policy:  # An edit has added a second model, such as another reference.
            return plain.flow_errors(model, batch)
        is_reference = not torch.is_grad_enabled() and scalings == reference_scalings
        return compute_reference_errors(batch) if is_reference else compute_errors(batch)

    return functions._replace(flow_errors=flow_errors)
