"""`generate --fast`: the sampler with merged LoRAs, compiled blocks and the fast VAE."""

import functools
from typing import Any

import torch
from torch import Tensor

from fast import block, machine
from fast.transformer import compact_text, mark_dynamic_dims
from fast.vae import accelerate_vae
from psdpo_kit.core import console
from psdpo_kit.wan.sampling import Sampler


def round_stochastically(x: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Round fp32 to bf16 up or down at random, so that the result's expectation is `x`."""
    if dtype == torch.float32:
        return x
    # bf16 is the upper half of an fp32. A uniform lower half carries into it with that probability.
    dither = torch.randint_like(x, 1 << 16, dtype=torch.int32, generator=generator)
    return ((x.view(torch.int32) + dither) & -(1 << 16)).view(torch.float32).to(dtype)


@torch.no_grad()
def merge_loras(transformer: Any) -> None:
    """Add the blocks' LoRAs to their weights, so that they cost no time.

    Rounding to the nearest bf16 would erase most of a small update. Stochastic rounding keeps all
    of it on average, and adds noise of the size that bf16 weights already have.
    """
    assert not any(weight.requires_grad for weight in transformer.parameters())
    generator = torch.Generator(transformer.device).manual_seed(0)
    for name, layer in list(transformer.blocks.named_modules()):
        if scales := block.get_adapter_scales(layer):
            base = layer.base_layer
            weight, bias = base.weight.float(), base.bias.float()
            for adapter, scale in scales.items():
                down, up = layer.lora_A[adapter], layer.lora_B[adapter]
                weight = weight.addmm(up.weight.float(), down.weight.float(), alpha=scale)
                bias = bias if up.bias is None else bias + scale * up.bias.float()
            for parameter, merged in (base.weight, weight), (base.bias, bias):
                parameter.copy_(round_stochastically(merged, parameter.dtype, generator))
            transformer.blocks.set_submodule(name, base)


class CompiledSamplingForward:
    """The transformer's new `forward`. The sampler gives it the same two texts at every step."""

    def __init__(self, transformer: Any) -> None:
        self.forward = transformer.forward
        self.kernels = machine.select_kernels(transformer, backward=False)
        self.block = machine.compile_block(block.forward, transformer.device)
        self.weights = [block.collect_weights(layer, self.kernels) for layer in transformer.blocks]
        # For the last two texts: the tensor as given, its compact form, and each block's keys.
        self.texts: list[tuple[Tensor, Tensor, dict[int, block.Keys]]] = []
        for index, layer in enumerate(transformer.blocks):
            layer.forward = functools.partial(self.run_block, index)

    def run_block(self, index: int, x: Tensor, text: Tensor, time: Tensor, rope: Any) -> Tensor:
        weights = self.weights[index]
        k, v, bias = keys = self.keys.get(index) or block.compute_text_keys(weights, text)
        if x.is_cpu:  # On a GPU they would save under 1% of the work, for up to 3 GiB.
            self.keys[index] = keys
            mark_dynamic_dims(x, k, v, time, *rope)
            torch._dynamo.maybe_mark_dynamic(bias, 3)
        else:  # A run has one clip size, so its kernels need no symbolic indexing.
            mark_dynamic_dims(x, k, v, time, dims=[0])
        return self.block(weights, x, keys, time, *rope)

    def __call__(self, hidden_states: Tensor, timestep: Tensor, text: Tensor) -> Any:
        if not any(cached is text for cached, _, _ in self.texts):
            self.texts = [*self.texts[-1:], (text, compact_text(text), {})]
        _, compact, self.keys = next(entry for entry in self.texts if entry[0] is text)
        with machine.select_fused_attention(hidden_states.device):
            return self.forward(hidden_states, timestep, compact)


def accelerate_sampler(sampler: Sampler) -> None:
    machine.configure_compiler()
    for transformer in sampler.transformers.values():
        merge_loras(transformer)
        transformer.forward = forward = CompiledSamplingForward(transformer)
    console.log_info(machine.describe_backend(transformer, forward.kernels))
    accelerate_vae(sampler.vae)
