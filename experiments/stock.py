"""What a careful user of diffusers and peft would write. It shares no code with the project's.

Blocks are compiled, and attention uses whichever of PyTorch's fused kernels is measured quickest.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from psdpo_min import Batch


@functools.cache
def measure_attention(tokens: int, backward: bool) -> dict[SDPBackend, float]:
    """Return each fused kernel's FLOP/s on this GPU, for the 1.3B's self-attention."""
    from triton.testing import do_bench

    shape = 1, tokens, 12, 128
    inputs = [torch.randn(shape, device="cuda").bfloat16().requires_grad_(backward) for _ in "qkv"]

    def attend() -> None:
        q, k, v = (x.transpose(1, 2) for x in inputs)
        output = F.scaled_dot_product_attention(q, k, v)
        if backward:
            torch.autograd.grad(output, inputs, output)

    flop = 4 * tokens**2 * 12 * 128 * (3.5 if backward else 1)
    rates = {}
    for backend in SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION:
        with sdpa_kernel(backend), contextlib.suppress(RuntimeError):  # A GPU may lack one.
            rates[backend] = flop / do_bench(attend, return_mode="median") * 1e3
    return rates


def select_best_attention(tokens: int, backward: bool) -> contextlib.AbstractContextManager:
    if not torch.cuda.is_available():
        return contextlib.nullcontext()
    rates = measure_attention(tokens, backward)
    return sdpa_kernel(max(rates, key=rates.__getitem__))


class StockTrainer:
    """The DPO step of other Wan trainers: mixed precision, both videos in one batch, and the
    reference by switching the adapter off. It also gets cached latents, a fused AdamW and no fp32
    copies of the LoRA's inputs, which not all of those trainers have.
    """

    def __init__(self, model: Any, targets: Sequence[str], rank: int, checkpointed: bool) -> None:
        from peft import LoraConfig

        self.model = model
        self.dtype = model.dtype
        model.add_adapter(LoraConfig(r=rank, lora_alpha=rank, target_modules=list(targets)))
        self.weights = [weight for weight in model.parameters() if weight.requires_grad]
        for weight in self.weights:
            weight.data = weight.data.float()
        for layer in model.modules():
            layer.cast_input_dtype_enabled = False
        if checkpointed:
            model.enable_gradient_checkpointing()
        model.compile_repeated_blocks(fullgraph=True, dynamic=False)
        self.optimizer = torch.optim.AdamW(self.weights, 0.0, fused=True)

    def compute_errors(self, batch: Batch) -> Tensor:
        sigma = batch.sigma.view(-1, 1, 1, 1, 1, 1)
        noisy = ((1 - sigma) * batch.latents + sigma * batch.noise).flatten(0, 1).to(self.dtype)
        text = F.pad(batch.text, (0, 0, 0, 512 - batch.text.shape[1])).repeat_interleave(2, 0)
        timestep = 1000 * batch.sigma.repeat_interleave(2)
        with torch.autocast(noisy.device.type, torch.bfloat16, self.dtype == torch.bfloat16):
            velocity = self.model(noisy, timestep, text.to(self.dtype)).sample
        target = batch.noise - batch.latents
        return (velocity.float().view_as(target) - target).square().mean((2, 3, 4, 5))

    def run_step(self, batches: Sequence[Batch], beta: float) -> None:
        self.optimizer.zero_grad()
        for host_batch in batches:
            batch = Batch._make(x.to(self.model.device, non_blocking=True) for x in host_batch)
            self.model.disable_adapters()
            with torch.no_grad():
                reference = self.compute_errors(batch)
            self.model.enable_adapters()
            chosen, rejected = (reference - self.compute_errors(batch)).unbind(1)
            loss = -F.logsigmoid(beta / 2 * (chosen - rejected)).mean()
            (loss / len(batches)).backward()
        self.optimizer.step()
