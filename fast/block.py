"""diffusers' WanTransformerBlock as pure functions, so that one compiled graph serves all blocks.

It differs in one way. Wan pads its text to 512 rows with zeros, which all give the same key and
value. Here a shorter `text` ends in one row that stands for all of them.

Shapes: there are N videos of L tokens and width D, and P prompts of S rows. Each prompt belongs to
N / P consecutive videos.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from psdpo_kit.wan import TEXT_ROWS

Keys = tuple[Tensor, Tensor, Tensor | None]


class Kernels(NamedTuple):
    """The two heavy operations. A CPU may bring its own."""

    linear: Callable = F.linear
    attention: Callable = F.scaled_dot_product_attention


class Adapter(NamedTuple):
    a: Tensor
    b: Tensor
    bias: Tensor | None
    scale: Tensor  # A tensor, so that another scale needs no other graph.


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor
    adapters: list[Adapter]
    kernel: Callable


class Attention(NamedTuple):
    q: Linear
    k: Linear
    v: Linear
    out: Linear
    q_norm: Tensor
    k_norm: Tensor


class Weights(NamedTuple):
    self_attn: Attention
    cross_attn: Attention
    up: Linear
    down: Linear
    modulation: Tensor
    norm: tuple[Tensor, Tensor]
    heads: int
    eps: float
    attention: Callable


def get_adapter_scales(layer: Any) -> dict[str, float]:
    """Return the scale of each adapter that peft would apply to this layer now."""
    if not hasattr(layer, "lora_A") or layer.disable_adapters or layer.merged:
        return {}
    return {name: layer.scaling[name] for name in layer.active_adapters if name in layer.scaling}


def collect_weights(block: Any, kernels: Kernels = Kernels()) -> Weights:  # noqa: B008
    """Collect a block's own tensors, without copying them."""

    def collect_linear(module: Any) -> Linear:
        adapters = []
        for name, scale in get_adapter_scales(module).items():
            a, b = module.lora_A[name], module.lora_B[name]
            scale_tensor = torch.full((1,), scale, dtype=torch.float32, device=a.weight.device)
            adapters.append(Adapter(a.weight, b.weight, b.bias, scale_tensor))
        return Linear(module.weight, module.bias, adapters, kernels.linear)

    def collect_attention(module: Any) -> Attention:
        layers = module.to_q, module.to_k, module.to_v, module.to_out[0]
        q, k, v, out = map(collect_linear, layers)
        return Attention(q, k, v, out, module.norm_q.weight, module.norm_k.weight)

    return Weights(
        self_attn=collect_attention(block.attn1),
        cross_attn=collect_attention(block.attn2),
        up=collect_linear(block.ffn.net[0].proj),
        down=collect_linear(block.ffn.net[2]),
        modulation=block.scale_shift_table,
        norm=(block.norm2.weight, block.norm2.bias),
        heads=block.attn1.heads,
        eps=block.norm1.eps,
        attention=kernels.attention,
    )


@torch.library.custom_op("psdpo::lora_linear", mutates_args=())
def lora_linear(x: Tensor, weight: Tensor, bias: Tensor, hidden: Tensor, b: Tensor) -> Tensor:
    """Return x Wᵀ + bias + hidden Bᵀ, for a frozen W and bias.

    The large product accumulates onto the small one in place, where its arithmetic hides the extra
    read. The compiler's addmm would copy the output, and then read and write it again.
    """
    return torch.addmm(bias, hidden, b.T).addmm_(x, weight.T)


def lora_linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    weight, hidden, b = ctx.saved_tensors
    return grad @ weight, None, None, grad @ b, grad.T @ hidden


lora_linear.register_fake(lambda x, weight, *_: x.new_empty(len(x), len(weight)))
lora_linear.register_autograd(
    lora_linear_backward,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1], *inputs[3:]),
)


def linear(x: Tensor, layer: Linear) -> Tensor:
    if not layer.adapters:
        return layer.kernel(x, layer.weight, layer.bias)
    # The adapters are joined along their rank, so that none needs an output buffer of its own.
    a = torch.cat([(adapter.scale * adapter.a).to(x.dtype) for adapter in layer.adapters])
    b = torch.cat([adapter.b.to(x.dtype) for adapter in layer.adapters], 1)
    if layer.kernel is F.linear:
        rows = x.flatten(0, 1)
        y = lora_linear(rows, layer.weight, layer.bias, F.linear(rows, a), b)
    else:
        y = layer.kernel(x, layer.weight, layer.bias).flatten(0, 1)
        y = torch.addmm(y, F.linear(x, a).flatten(0, 1), b.T)
    y = y.unflatten(0, x.shape[:2])
    for adapter in layer.adapters:
        if adapter.bias is not None:
            y = y + (adapter.scale * adapter.bias).to(y.dtype)
    return y


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), weight.shape, weight.float(), eps)


def gelu(x: Tensor) -> Tensor:
    """Compute GELU's tanh form through (1 + tanh u) / 2 = sigmoid 2u, as exp is cheaper."""
    y = x.float()
    return (y * torch.sigmoid(math.sqrt(8 / math.pi) * y * (1 + 0.044715 * y * y))).to(x.dtype)


@torch.library.custom_op("psdpo::addmm_gelu", mutates_args=())
def addmm_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Apply tanh GELU in cuBLAS's epilogue. The compiler would split this into two kernels."""
    return torch._addmm_activation(bias, x, weight.T, use_gelu=True)


addmm_gelu.register_fake(lambda x, weight, bias: x.new_empty(len(x), len(weight)))


def linear_gelu(x: Tensor, layer: Linear) -> Tensor:
    if x.is_cuda and not layer.adapters and not torch.is_grad_enabled():
        return addmm_gelu(x.flatten(0, 1), layer.weight, layer.bias).unflatten(0, x.shape[:2])
    return gelu(linear(x, layer))


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE to (N, L, heads, d), in which neighbouring channels form pairs."""
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    return x * cos + torch.stack([-odd, even], -1).flatten(-2) * sin


def attend(w: Weights, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
    q, k, v = (x.to(v.dtype).transpose(1, 2) for x in (q, k, v))
    return w.attention(q, k, v, bias).transpose(1, 2).flatten(2)


def compute_text_keys(w: Weights, text: Tensor) -> Keys:
    """Return cross-attention's keys and values, (P, S, heads, d), and the bias on its logits."""
    k = rms_norm(linear(text, w.cross_attn.k), w.cross_attn.k_norm, w.eps).to(text.dtype)
    v = linear(text, w.cross_attn.v)
    k, v = (x.unflatten(2, (w.heads, -1)) for x in (k, v))
    if not text.is_cpu:  # On a GPU, the text keeps all of its padding.
        return k, v, None
    # n equal keys draw as much attention as one whose logit is higher by log n.
    rows = text.shape[1]
    is_last = torch.arange(rows, device=text.device) == rows - 1
    return k, v, (1.0 + is_last * (TEXT_ROWS - rows)).log().view(1, 1, 1, rows)


def run_block(
    w: Weights, x: Tensor, text: Tensor, time: Tensor, rope: tuple[Tensor, Tensor]
) -> Tensor:
    """Run the block with the arguments that diffusers' transformer gives its own."""
    return forward(w, x, compute_text_keys(w, text), time, *rope)


def forward(
    w: Weights,
    x: Tensor,
    keys: Keys,
    time: Tensor,
    cos: Tensor,
    sin: Tensor,
    split_ffn: bool = False,
) -> Tensor:
    """Run the block. Norms, modulation and residuals are in fp32, as Wan has them.

    With `split_ffn`, the feed-forward layers take half of the tokens at a time. Their activations
    are the largest, and recomputing them for the backward pass then needs half of the memory.
    """
    shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = (w.modulation + time.float()).chunk(6, 1)
    dtype = x.dtype
    width = x.shape[-1:]
    heads = w.heads, -1

    h = (F.layer_norm(x.float(), width, eps=w.eps) * (1 + scale) + shift).to(dtype)
    q = rms_norm(linear(h, w.self_attn.q), w.self_attn.q_norm, w.eps).unflatten(2, heads)
    k = rms_norm(linear(h, w.self_attn.k), w.self_attn.k_norm, w.eps).unflatten(2, heads)
    v = linear(h, w.self_attn.v).unflatten(2, heads)
    h = attend(w, apply_rope(q, cos, sin), apply_rope(k, cos, sin), v)
    x = (x.float() + linear(h, w.self_attn.out) * gate).to(dtype)

    h = F.layer_norm(x.float(), width, *w.norm, w.eps).to(dtype)
    q = rms_norm(linear(h, w.cross_attn.q), w.cross_attn.q_norm, w.eps)
    # The videos of one prompt are laid end to end, and attend to its keys together.
    h = attend(w, q.view(len(keys[0]), -1, *keys[0].shape[2:]), *keys)
    x = x + linear(h.reshape(x.shape), w.cross_attn.out)

    h = (F.layer_norm(x.float(), width, eps=w.eps) * (1 + ffn_scale) + ffn_shift).to(dtype)
    middle = h.shape[1] // 2
    parts = (h[:, :middle], h[:, middle:]) if split_ffn else (h,)
    h = torch.cat([linear(linear_gelu(part, w.up), w.down) for part in parts], 1)
    return (x.float() + h * ffn_gate).to(dtype)
