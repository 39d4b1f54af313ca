"""The device that this process computes on, and its memory."""

__lazy_modules__ = ["torch"]

import gc
import os
import shutil
import subprocess
import warnings
from typing import Annotated, Literal

import torch
import tyro

from psdpo_kit.core.errors import UserError, require

DeviceName = Annotated[
    Literal["auto", "cuda", "cpu", "mps"],
    tyro.conf.arg(help="Where to compute. auto is CUDA if there is an NVIDIA GPU, else the CPU."),
]
# torchrun sets all of these. A subset comes from something else, and is ignored.
LAUNCHER_VARIABLES = "RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"
HAS_LAUNCHER = all(os.environ.get(name) for name in LAUNCHER_VARIABLES)
LOCAL_RANK = int(os.environ["LOCAL_RANK"]) if HAS_LAUNCHER else 0

_selected: list[torch.device] = []


def select_device(name: str) -> torch.device:
    """Select this process's device. An unusable GPU is an error, with no fallback to the CPU."""
    if name == "auto":
        name = "cuda" if has_nvidia_gpu() else "cpu"
    if name == "mps":
        require(torch.backends.mps.is_available(), "--device mps needs a Mac with Apple silicon.")
    _selected[:] = [init_cuda() if name == "cuda" else torch.device(name)]
    return get_device()


def get_device() -> torch.device:
    return _selected[0] if _selected else select_device("auto")


def has_nvidia_gpu() -> bool:
    """Query the driver, which lists a GPU even if this build of PyTorch cannot use it."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    if torch.version.cuda:
        with warnings.catch_warnings(action="ignore"):  # It warns on a machine with no driver.
            return torch.cuda.device_count() > 0
    program = shutil.which("nvidia-smi")
    return bool(program and not subprocess.run([program, "-L"], capture_output=True).returncode)


def init_cuda() -> torch.device:
    # Clips of many lengths would otherwise fragment the memory of a nearly full GPU.
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    device = torch.device("cuda", LOCAL_RANK)
    try:
        torch.cuda.init()
        count = torch.cuda.device_count()
        require(device.index < count, f"torchrun started more processes than the {count} GPUs.")
        torch.cuda.set_device(device)
        torch.ones(1, device=device).cpu()  # This fails if the build has no kernels for the GPU.
    except (RuntimeError, AssertionError) as error:  # A CPU build raises AssertionError.
        build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU"
        cause = str(error).split("\n")[0].split(". ")[0]
        raise UserError(
            f"PyTorch {torch.__version__}, built for {build}, cannot use the GPU: {cause}. "
            "Update the driver, or install a matching PyTorch from https://pytorch.org. "
            "To run on the CPU anyway, pass --device cpu."
        ) from None
    return device


def check_precision(precision: str) -> None:
    """Reject bf16 on a GPU before Ampere, where its attention needs memory for all token pairs."""
    if precision == "bf16" and get_device().type == "cuda":
        require(
            torch.cuda.get_device_capability(get_device()) >= (8, 0),
            f"the {torch.cuda.get_device_name(get_device())} has no bf16 attention. Use an Ampere "
            "or later GPU, or --precision fp32, which needs twice the memory.",
        )


def get_gpu_memory() -> int | None:
    """Return the bytes of GPU memory that this process can allocate, or None without CUDA."""
    if (device := get_device()).type != "cuda":
        return None
    free, total = torch.cuda.mem_get_info(device)
    limit = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(limit, free + torch.cuda.memory_reserved(device))


def release_memory() -> None:
    """Free the memory of models that are no longer referenced."""
    gc.collect()
    if get_device().type != "cpu":
        torch.get_device_module(get_device()).empty_cache()
