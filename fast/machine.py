"""How the fast path uses this machine: the compiler, the attention kernel, and memory."""

import contextlib
import ctypes
import platform
from typing import Any

import psutil
import torch
import torch.nn.functional as F
from torch import nn
from torch._functorch import config as functorch_config
from torch.nn.attention import SDPBackend, sdpa_kernel

from fast import block
from psdpo_kit.core import devices, distributed

FUSED = [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # These are from glibc's malloc.h.


def configure_compiler() -> None:
    # There is a graph for each recompute level, and for a batch or a prompt count of one.
    torch.compiler.config.recompile_limit = 64
    # Nothing here is random, and this option leaks RNG state in passes that have no backward.
    functorch_config.graphsafe_rng_functionalization = False
    if devices.get_device().type == "cpu" and platform.libc_ver()[0] == "glibc":
        # glibc hands every large tensor back to the system, and each page then faults in again.
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)


def get_memory_budget() -> int:
    """Return the bytes that this process may plan to use."""
    # On a CPU it is a fixed fraction of the RAM. What happens to be free would change the rounding.
    return devices.get_gpu_memory() or psutil.virtual_memory().total // 2 // distributed.WORLD_SIZE


def select_kernels(transformer: Any, backward: bool) -> block.Kernels:
    """Return PyTorch's own kernels or, on a CPU, this package's where they are quicker."""
    if transformer.device.type != "cpu":
        return block.Kernels()
    from fast import cpu

    layers = [(n, m) for n, m in transformer.blocks.named_modules() if isinstance(m, nn.Linear)]
    weights = [layer.weight for name, layer in layers if "lora_" not in name]
    return cpu.select_kernels(weights, backward, get_memory_budget())


def select_fused_attention(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Allow only SDPA's fused kernels, so that needing the math kernel is an error.

    Their order is left to PyTorch, which knows the GPUs and the releases on which cuDNN is safe.
    """
    return contextlib.nullcontext() if device.type == "mps" else sdpa_kernel(FUSED)


def get_attention_name(transformer: Any, kernels: block.Kernels) -> str:
    if transformer.device.type == "mps":
        return "math attention"
    if kernels.attention is not F.scaled_dot_product_attention:
        return "blocked attention"
    shape = 1, 2, 256, transformer.config.attention_head_dim
    q = torch.zeros(shape, device=transformer.device, dtype=transformer.dtype, requires_grad=True)
    with select_fused_attention(q.device), torch.enable_grad():
        node = str(F.scaled_dot_product_attention(q, q, q).grad_fn)
    names = {"Flash": "FlashAttention", "Cudnn": "cuDNN attention"}
    return next((name for key, name in names.items() if key in node), "memory-efficient attention")


def compile_block(function: Any, device: torch.device) -> Any:
    backend = "aot_eager" if device.type == "mps" else "inductor"  # Its Metal code is unfinished.
    return torch.compile(function, fullgraph=True, backend=backend)


def describe_backend(transformer: Any, kernels: block.Kernels) -> str:
    device = transformer.device.type
    blocks = "traced" if device == "mps" else "compiled"
    attention = get_attention_name(transformer, kernels)
    return f"Back end: fast, with {blocks} blocks and {attention} on {device}."
