"""Put the compiled block inside diffusers' transformer for training."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fast import block, machine, recompute
from psdpo_kit import cost, wan
from psdpo_kit.core import console
from psdpo_kit.core.errors import require
from psdpo_kit.wan.model import count_text_rows


def compact_text(text: Tensor) -> Tensor:
    """Keep one copy of each repeated prompt, and one zero row for all of its padding.

    FlashAttention takes no bias to weigh that row with, so a GPU keeps the text as it is.
    """
    require(text.shape[1] == wan.TEXT_ROWS, f"--fast needs text padded to {wan.TEXT_ROWS} rows.")
    if not text.is_cpu:
        return text.contiguous()
    text = text[:, : count_text_rows(text) + 1]
    differs = (text[1:] != text[:-1]).flatten(1).any(1).tolist()
    starts = [index for index, is_new in enumerate(differs, 1) if is_new]
    return text[:: math.gcd(len(text), *starts)].contiguous()


def mark_dynamic_dims(*tensors: Tensor, dims: Sequence[int] = (0, 1)) -> None:
    """Compile once for every batch size, clip length and prompt length."""
    for tensor in tensors:
        torch._dynamo.maybe_mark_dynamic(tensor, list(dims))  # PyTorch has no public name for this.


def run_training_block(
    level: str, w: block.Weights, x: Tensor, text: Tensor, *rest: Tensor
) -> Tensor:
    keys = block.compute_text_keys(w, text)
    forward = functools.partial(block.forward, w, split_ffn=level == "all")
    return recompute.run_checkpointed(level, forward, x, keys, *rest)


def ensure_requires_grad(tensor: Tensor) -> Tensor:
    return tensor if tensor.requires_grad else tensor.detach().requires_grad_()


class CompiledTrainingForward:
    """The transformer's new `forward`. It follows the adapters' scales, whatever sets them.

    The reference runs the policy's own graph, with a scale of 0. A graph of its own would be fused,
    and so rounded, differently, and β would turn that into a margin between two equal models.
    """

    def __init__(self, transformer: Any, recompute_level: str) -> None:
        self.transformer = transformer
        self.forward = transformer.forward
        self.recompute_level = recompute_level
        self.itemsize = transformer.dtype.itemsize
        self.kernels = machine.select_kernels(transformer, backward=True)
        self.block = machine.compile_block(run_training_block, transformer.device)
        self.free_bytes = machine.get_memory_budget() - sum(
            weight.nbytes * (cost.LORA_COPIES if weight.requires_grad else 1)
            for weight in transformer.parameters()
        )
        embedder = transformer.condition_embedder
        self.trains_embedder = any(weight.requires_grad for weight in embedder.parameters())
        self.plans: dict[int, list[str]] = {}
        self.weights: dict[tuple[Any, ...], block.Weights] = {}
        for index, layer in enumerate(transformer.blocks):
            adapted = [module for module in layer.modules() if hasattr(module, "lora_A")]
            layer.forward = functools.partial(self.run_block, index, adapted)
        transformer.disable_gradient_checkpointing()

    def plan_recompute(self, tokens: int) -> list[str]:
        if tokens not in self.plans:
            config = self.transformer.config
            levels = cost.plan_recompute(
                self.recompute_level, config, tokens, self.itemsize, self.free_bytes
            )
            if levels not in self.plans.values():
                description = recompute.describe_levels(levels)
                console.log_info(f"Recompute at {tokens:,} tokens a pass: {description}.")
            self.plans[tokens] = levels
        return self.plans[tokens]

    def run_block(
        self, index: int, adapted: list[Any], x: Tensor, text: Tensor, time: Tensor, rope: Any
    ) -> Tensor:
        key = index, *(tuple(block.get_adapter_scales(layer).items()) for layer in adapted)
        if key not in self.weights:
            self.weights[key] = block.collect_weights(self.transformer.blocks[index], self.kernels)
        level = self.plan_recompute(x.shape[0] * x.shape[1])[index]
        needs_grad = torch.is_grad_enabled()
        x = ensure_requires_grad(x)
        if self.trains_embedder:
            text, time = ensure_requires_grad(text), ensure_requires_grad(time)
        mark_dynamic_dims(x, text, time, *rope)
        with torch.enable_grad():
            x = self.block(level, self.weights[key], x, text, time, *rope)
        return x if needs_grad else x.detach()

    def __call__(
        self, hidden_states: Tensor, timestep: Tensor, encoder_hidden_states: Tensor, **options: Any
    ) -> Any:
        require(timestep.ndim == 1, "--fast needs one timestep for each video, not for each token.")
        text = compact_text(encoder_hidden_states)
        with machine.select_fused_attention(hidden_states.device):
            return self.forward(hidden_states, timestep, text, **options)
