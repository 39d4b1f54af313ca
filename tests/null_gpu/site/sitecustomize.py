"""What the mock runtime cannot supply. Each process on the null GPU imports this first."""

import os
import warnings

import torch

warnings.filterwarnings("ignore", "(?s).*Warning only once for all operators")
aten = torch.library.Library("aten", "IMPL")


# cuDNN plans its work on the host, which a mock cannot answer. These only allocate its results.


def convolution(x, weight, padding, stride, dilation, *_):
    sides = zip(x.shape[2:], weight.shape[2:], padding, stride, dilation, strict=True)
    size = [(n + 2 * pad - gap * (k - 1) - 1) // step + 1 for n, k, pad, step, gap in sides]
    layout = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
    if all(t.is_contiguous() or not t.is_contiguous(memory_format=layout) for t in (x, weight)):
        layout = torch.contiguous_format
    x = x.contiguous(memory_format=layout)  # PyTorch makes this copy too.
    shape = len(x), len(weight), *size
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)


def attention(q, k, v, bias, needs_statistics, *_, **__):
    statistics = q.new_empty(*q.shape[:3], 1, dtype=torch.float32) if needs_statistics else None
    seed, offset = (q.new_empty((), dtype=torch.long) for _ in range(2))
    return torch.empty_like(q), statistics, None, None, q.shape[2], k.shape[2], seed, offset, None


def attention_backward(grad, q, k, v, *_, **__):
    workspace = torch.empty_like(q, dtype=torch.float32)  # cuDNN sums q's gradient in fp32.
    gradients = tuple(map(torch.empty_like, (q, k, v)))
    del workspace
    return gradients


aten.impl("cudnn_convolution", convolution, "CUDA")
aten.impl("_scaled_dot_product_cudnn_attention", attention, "CUDA")
aten.impl("_scaled_dot_product_cudnn_attention_backward", attention_backward, "CUDA")

# UniPC solves a small system at each sampling step, and cuSOLVER is not mocked.
torch.linalg.solve = lambda matrix, vector: vector.clone()


def assert_same_kind(actual, expected, **_):
    """Stand in for assert_close. There are no values here, so compare everything else."""
    if isinstance(actual, torch.Tensor):
        kinds = [(x.shape, x.dtype, x.device) for x in (actual, expected)]
        if kinds[0] != kinds[1]:
            raise AssertionError(f"{kinds[0]} is not {kinds[1]}")


torch.testing.assert_close = assert_same_kind

if os.environ["NULL_GPU_KERNELS"] == "0":
    import torch._functorch.config
    from torch._inductor import async_compile, config

    class UnbuiltKernel:
        def run(self, *_, **__):
            pass

    async_compile.AsyncCompile.triton = lambda *_, **__: UnbuiltKernel()
    config.fx_graph_cache = False
    torch._functorch.config.enable_autograd_cache = False
