"""Wan's causal VAE under --fast: channels-last, with everything between convolutions compiled.

diffusers normalises, activates, concatenates the cached frames and pads in separate passes over
memory, before every convolution. Here one kernel does the first three, and cuDNN pads.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fast import machine
from fast.transformer import mark_dynamic_dims

MIN_CHANNELS = 64  # Compiling a narrower VAE, such as miniwan's, takes longer than it saves.
CACHED_FRAMES = 2  # A causal convolution reads this many frames of the previous chunk.


def accelerate_vae(vae: Any) -> None:
    """Speed up an AutoencoderKLWan in place."""
    from diffusers.models.autoencoders import autoencoder_kl_wan as layers

    if vae.config.base_dim < MIN_CHANNELS:
        return convert_to_channels_last(vae.decoder)
    convert_to_channels_last(vae)
    machine.configure_compiler()
    activate, add, normalize = (
        compile_pointwise(function, vae.device)
        for function in (prepare_conv_input, add_residual, apply_rms_norm)
    )
    for module in vae.modules():
        if isinstance(module, layers.WanResidualBlock):
            module.forward = functools.partial(run_residual_block, module, activate, add)
        elif isinstance(module, layers.WanCausalConv3d):
            module.forward = functools.partial(run_causal_conv, module)
        elif isinstance(module, layers.WanUpsample):  # It would upsample an fp32 copy.
            module.forward = functools.partial(nn.Upsample.forward, module)
    for norm in vae.encoder.norm_out, vae.decoder.norm_out:
        norm.forward = functools.partial(run_output_norm, norm, normalize)
    # Only Wan2.1's decoder is known to lose nothing in bf16. The encoder's latents are trained on.
    has_bf16 = vae.device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    if has_bf16 and not vae.config.is_residual:
        vae.post_quant_conv.bfloat16()
        vae.decoder.bfloat16()


def convert_to_channels_last(model: nn.Module) -> None:
    nn.utils.convert_conv2d_weight_memory_format(model, torch.channels_last)
    nn.utils.convert_conv3d_weight_memory_format(model, torch.channels_last_3d)


def compile_pointwise(function: Callable, device: torch.device) -> Callable:
    """Compile a function of (B, T, H, W, C) tensors and vectors, with a symbolic pixel count."""
    compiled = machine.compile_block(function, device)

    def call(*args: Tensor) -> Tensor:
        # Without detach, the compiler guards on the layout of each view's base, and recompiles.
        flat = [x.flatten(1, 3).detach() if x.ndim == 5 else x for x in args]
        mark_dynamic_dims(*(x for x in flat if x.ndim == 3))
        return compiled(*flat).unflatten(1, (-1, *args[0].shape[2:4]))

    return call


def apply_rms_norm(x: Tensor, gamma: nn.Parameter) -> Tensor:
    return (F.normalize(x.float(), dim=-1) * len(gamma) ** 0.5 * gamma.flatten()).to(x.dtype)


def prepare_conv_input(x: Tensor, bias: Tensor, gamma: nn.Parameter, cache: Tensor) -> Tensor:
    """Add the previous convolution's bias, normalise, activate, and prepend the cached frames."""
    return torch.cat([cache, F.silu(apply_rms_norm(x.float() + bias, gamma)).to(x.dtype)], 1)


def add_residual(x: Tensor, bias: Tensor, shortcut: Tensor) -> Tensor:
    return (x.float() + bias + shortcut).to(x.dtype)


def move_channels_last(x: Tensor) -> Tensor:
    """View (B, C, T, H, W) as (B, T, H, W, C). This copies nothing if it is channels-last."""
    return x.movedim(1, -1).contiguous()


def convolve(conv: Any, x: Tensor, bias: Tensor | None) -> Tensor:
    """Apply a causal convolution to frames that already start with its temporal context."""
    width_padding, _, height_padding, *_ = conv._padding
    return F.conv3d(x, conv.weight, bias, conv.stride, (0, height_padding, width_padding))


def run_causal_conv(conv: Any, x: Tensor, cache_x: Tensor | None = None) -> Tensor:
    if context_frames := conv._padding[4]:
        chunks = [x] if cache_x is None else [cache_x, x]
        x = torch.cat([move_channels_last(chunk) for chunk in chunks], 1)
        if missing := context_frames - (0 if cache_x is None else cache_x.shape[2]):
            x = F.pad(x, (0, 0, 0, 0, 0, 0, missing, 0))
        x = x.movedim(-1, 1)
    return convolve(conv, x, conv.bias)


def run_output_norm(norm: Any, normalize: Callable, x: Tensor) -> Tensor:
    return normalize(move_channels_last(x), norm.gamma).movedim(-1, 1)


def run_residual_block(
    block: Any, activate: Callable, add: Callable, x: Tensor, feat_cache: list, feat_idx: list[int]
) -> Tensor:
    """Run WanResidualBlock on one chunk. A cache of zeros makes the first chunk like any other."""
    hidden, bias = move_channels_last(x), x.new_zeros(x.shape[1])
    for norm, conv in (block.norm1, block.conv1), (block.norm2, block.conv2):
        index = feat_idx[0]
        feat_idx[0] += 1
        if feat_cache[index] is None:
            feat_cache[index] = hidden.new_zeros(len(hidden), CACHED_FRAMES, *hidden.shape[2:])
        hidden = activate(hidden, bias, norm.gamma, feat_cache[index])
        feat_cache[index].copy_(hidden[:, -CACHED_FRAMES:])
        hidden = move_channels_last(convolve(conv, hidden.movedim(-1, 1), None))
        bias = conv.bias.detach()  # The next compiled kernel adds it.
    return add(hidden, bias, move_channels_last(block.conv_shortcut(x))).movedim(-1, 1)
