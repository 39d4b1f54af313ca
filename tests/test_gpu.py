"""The CUDA path, on the null GPU. `make gpu-dry` runs all of it at full size."""

import subprocess
import sys

import null_gpu
import pytest
import torch
from conftest import build_train_args

from experiments import full_size
from fast import block
from psdpo_kit.core import devices

REASON = null_gpu.get_unavailable_reason()
needs_mock = pytest.mark.skipif(REASON is not None, reason=REASON or "")


@pytest.fixture(scope="module")
def mock(tmp_path_factory):
    return tmp_path_factory.mktemp("null-gpu")


def run_python(environment, *args):
    return subprocess.run([sys.executable, *args], env=environment, capture_output=True, text=True)


@needs_mock
def test_training_runs_at_full_width_and_length(mock, tmp_path):
    result = full_size.run_in_subprocess("quick", tmp_path, null_gpu.environment(mock))
    assert "failed" not in result, result["failed"]
    printed = "\n".join(result["printed"])
    assert "FlashAttention on cuda" in printed and printed.count("the Triton kernel.") == 2
    assert "The LoRA is /out/lora.safetensors" in printed
    assert result["graphs"] == 1  # The policy, the reference and every prompt share it.


CHOOSE = """
import types, torch
from fast import block, machine
config = types.SimpleNamespace(attention_head_dim=128)
model = types.SimpleNamespace(device=torch.device("cuda"), dtype=torch.bfloat16, config=config)
print(machine.get_attention_name(model, machine.select_kernels(model, True)))
print("fast.cpu" in __import__("sys").modules)
"""


@needs_mock
@pytest.mark.parametrize("cudnn, kernel", [(91_002, "FlashAttention"), (92_400, "cuDNN attention")])
def test_h100_uses_cudnn_attention_only_where_pytorch_does(mock, cudnn, kernel):
    process = run_python(null_gpu.environment(mock, 80, cudnn=cudnn), "-c", CHOOSE)
    assert process.stdout.splitlines() == [kernel, "False"], process.stderr


@needs_mock
def test_old_driver_stops_run(mock, pairs, tmp_path):
    environment = null_gpu.environment(mock, driver=12_080)
    process = run_python(environment, "-m", "psdpo_min", *build_train_args(pairs, tmp_path))
    assert process.returncode == 1 and "Traceback" not in process.stderr
    assert "too old" in process.stderr and "Update the driver" in process.stderr
    assert "--device cpu" in process.stderr


@needs_mock
def test_gpu_without_bf16_attention_is_refused(mock, pairs, tmp_path):
    environment = null_gpu.environment(mock, 16) | {"NULL_GPU_SM": "75"}
    process = run_python(
        environment, "-m", "psdpo_min", *build_train_args(pairs, tmp_path, "--precision", "bf16")
    )
    assert "has no bf16 attention" in process.stderr and "Traceback" not in process.stderr


def test_mps_is_used_only_on_request(monkeypatch):
    monkeypatch.setattr(devices, "_selected", [])
    monkeypatch.setattr(devices, "has_nvidia_gpu", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert [devices.select_device(name).type for name in ("auto", "mps")] == ["cpu", "mps"]


def test_gpu_linear_layer_matches_peft_formula():
    """A GPU's blocks use these kernels, and a CPU's use its packed weights."""
    torch.manual_seed(0)
    x, a, b = (torch.randn(shape, requires_grad=True) for shape in [(2, 5, 8), (3, 8), (6, 3)])
    weight, bias, upstream = torch.randn(6, 8), torch.randn(6), torch.randn(2, 5, 6)
    adapter = block.Adapter(a, b, None, torch.tensor([0.5]))
    actual = block.linear(x, block.Linear(weight, bias, [adapter], block.Kernels().linear))
    expected = x @ weight.T + bias + 0.5 * x @ a.T @ b.T
    results = [(y, torch.autograd.grad(y, (x, a, b), upstream)) for y in (actual, expected)]
    torch.testing.assert_close(*results)
