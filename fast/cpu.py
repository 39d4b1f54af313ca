"""A CPU's two heavy operations through oneDNN: products with frozen weights, and attention.

They are custom ops, so the compiler leaves them whole and the recompute policy can name them.
This module is imported only on a CPU, because oneDNN's ops are private to PyTorch.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from fast.block import Kernels

LOGITS_PER_BLOCK = 640 * 2048  # Attention computes this many at a time, so they stay in the cache.

_packed: dict[tuple[int, bool], Tensor] = {}  # By a weight's address and its direction.


def select_kernels(weights: list[Tensor], backward: bool, memory: int) -> Kernels:
    """Return the kernels that suit this CPU, and pack the frozen weights if there is room."""
    features = torch.cpu.get_capabilities()
    bf16 = weights[0].dtype == torch.bfloat16
    if not features.get("avx512_bf16" if bf16 else "avx2"):
        return Kernels()
    kernels = Kernels()
    if (2 + backward) * sum(weight.nbytes for weight in weights) < 0.8 * memory:
        for weight in weights:
            pack_weight(weight, backward)
        kernels = kernels._replace(linear=packed_linear)
    # PyTorch's own CPU attention uses bf16 hardware only through AMX. With AVX-512 alone it runs at
    # a fifth of a matrix product's rate, and products over blocks of queries are twice as quick.
    if bf16 and not features.get("amx_tile"):
        kernels = kernels._replace(attention=blocked_attention)
    return kernels


def packed_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return packed_product(x, weight, False) + bias


def blocked_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
    return attention(q, k, v, bias)


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, None, "none", [], "")


def pack_weight(weight: Tensor, backward: bool) -> None:
    """Lay a frozen weight out for oneDNN once. PyTorch would do it again in every product."""
    for transposed in {False, backward}:
        key = weight.data_ptr(), transposed
        matrix = weight.T if transposed else weight
        _packed[key] = torch.ops.mkldnn._reorder_linear_weight(matrix.contiguous(), 1024)
        weakref.finalize(weight, _packed.pop, key, None)


@torch.library.custom_op("psdpo::packed_product", mutates_args=())
def packed_product(x: Tensor, weight: Tensor, transposed: bool) -> Tensor:
    """Return x Wᵀ, or x W if `transposed`."""
    return onednn_linear(x, _packed[weight.data_ptr(), transposed])


@packed_product.register_fake
def _(x: Tensor, weight: Tensor, transposed: bool) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[transposed])


packed_product.register_autograd(
    lambda ctx, grad: (packed_product(grad, ctx.saved_tensors[0], True), None, None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]),
)


def iterate_query_blocks(q: Tensor, k: Tensor, bias: Tensor | None) -> Any:
    """Yield the index of each head's blocks of queries, with their attention weights in fp32."""
    count = -(-q.shape[2] * k.shape[2] // LOGITS_PER_BLOCK)
    size = max(320, -(-q.shape[2] // count))  # Fewer rows would make the products slow.
    for video in range(q.shape[0]):
        for head in range(q.shape[1]):
            keys = k[video, head].float() * q.shape[3] ** -0.5
            for start in range(0, q.shape[2], size):
                rows = video, head, slice(start, start + size)
                logits = onednn_linear(q[rows].float(), keys)
                yield rows, (logits if bias is None else logits.add_(bias.view(-1))).softmax(1)


def empty_token_major(x: Tensor) -> Tensor:
    """Return an empty (N, heads, L, d) tensor whose heads can be merged without a copy."""
    return x.new_empty(x.transpose(1, 2).shape).transpose(1, 2)


@torch.library.custom_op("psdpo::scaled_dot_product", mutates_args=())
def attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
    """Attend as precisely as FlashAttention: fp32 logits and softmax, then bf16 weights."""
    out = empty_token_major(q)
    for rows, p in iterate_query_blocks(q, k, bias):
        out[rows] = p.to(v.dtype) @ v[rows[:2]]
    return out


@torch.library.custom_op("psdpo::attention_backward", mutates_args=())
def attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    dq = empty_token_major(q)
    dk, dv = (empty_token_major(k.float()).zero_() for _ in range(2))
    for rows, p in iterate_query_blocks(q, k, bias):
        head = rows[:2]
        p = p.to(v.dtype)
        dlogits = torch._softmax_backward_data(grad[rows] @ v[head].T, p, 1, p.dtype)
        dq[rows] = dlogits @ k[head]
        dk[head] += (q[rows].T @ dlogits).T
        dv[head] += (grad[rows].T @ p).T
    return dq, dk, dv


def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
    dq, dk, dv = attention_backward(grad, *ctx.saved_tensors)
    scale = dq.shape[3] ** -0.5
    return dq * scale, (dk * scale).to(dq.dtype), dv.to(dq.dtype), None


attention.register_fake(lambda q, k, v, bias: empty_token_major(q))
attention_backward.register_fake(
    lambda grad, q, k, v, bias: (
        empty_token_major(q),
        empty_token_major(k.float()),
        empty_token_major(k.float()),
    )
)
attention.register_autograd(
    backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)
