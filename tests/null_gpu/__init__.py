"""The null GPU: a mock CUDA runtime under the real CUDA build of PyTorch.

PyTorch chooses kernels, compiles and allocates as it would on a GPU, and no kernel runs. So it
shows crashes, recompiles and memory, and it shows no values and no times. cuDNN's workspaces are
missing, which makes every peak a lower bound.
"""

import functools
import importlib.util
import os
import platform
import re
import shutil
import subprocess
from pathlib import Path

import torch

HERE = Path(__file__).parent
CUDA_CALL = re.compile(r"\b((?:__)?cu(?:da|blas|dnn)?[A-Z]\w+)")
NVML_CALL = re.compile(rb"\0(nvml[A-Z]\w+)(?=\0)")
# The MiB that PyTorch sees, and the compute capability, of a common GPU of each size in GB.
GPUS = {16: (15_950, 89), 24: (24_080, 89), 32: (32_110, 120), 80: (81_000, 90)}


def get_unavailable_reason():
    """Return the reason that the mock cannot be built here, or None."""
    if platform.system() != "Linux" or not (shutil.which("gcc") and shutil.which("nm")):
        return "the null GPU needs Linux, gcc and nm"
    if not (torch.version.cuda or "").startswith("13.") or not importlib.util.find_spec("triton"):
        return "the null GPU needs a CUDA 13 build of PyTorch, and Triton"
    return None


def list_symbols(library, which):
    listing = subprocess.check_output(["nm", "-D", f"--{which}-only", library], text=True)
    return set(re.findall(r" [TU] (\w+)", listing))


@functools.cache
def build(directory):
    """Compile the mock into `directory`, under the name of each library that it stands in for."""
    directory.mkdir(parents=True, exist_ok=True)
    backend = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia"
    library, rest = directory / "libcuda.so.1", directory / "rest.c"
    command = ["gcc", "-shared", "-fPIC", "-O1", "-Wl,-soname,libcuda.so.1", "-o", library]
    command += [f"-I{backend / 'include'}", HERE / "runtime.c"]
    subprocess.run(command, check=True)

    # Every other call that PyTorch imports, looks up in NVML, or that Triton's driver makes.
    torch_libraries = Path(torch.__file__).parent / "lib"
    required = {"nvmlInit"}
    for name in "libtorch_cuda.so", "libc10_cuda.so", "libtorch_python.so", "libcaffe2_nvrtc.so":
        required |= set(
            filter(CUDA_CALL.fullmatch, list_symbols(torch_libraries / name, "undefined"))
        )
    required |= set(
        map(bytes.decode, NVML_CALL.findall((torch_libraries / "libc10_cuda.so").read_bytes()))
    )
    driver = "".join(path.read_text() for path in backend.glob("driver.*"))
    required |= {name + end for name in re.findall(r"\bcu[A-Z]\w+", driver) for end in ("", "_v2")}
    missing = sorted(required - list_symbols(library, "defined"))
    rest.write_text("".join(f"int {name}(void) {{ return 0; }}\n" for name in missing))
    subprocess.run([*command, rest], check=True)
    for alias in "libcuda.so", "libnvidia-ml.so.1":
        shutil.copy(library, directory / alias)
    return library


def environment(directory, gpu_size=24, kernels=False, cudnn=None, driver=13_000):
    """Return the environment in which any Python process sees a null GPU of `gpu_size` GB.

    With `kernels`, Triton and ptxas build Inductor's kernels too, which takes about a minute.
    """
    mib, capability = GPUS[gpu_size]
    inherited = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    settings = {
        "LD_PRELOAD": build(directory),
        "LD_LIBRARY_PATH": directory,
        "PYTHONPATH": f"{HERE / 'site'}{os.pathsep}{HERE.parent.parent}",
        "CUDA_VISIBLE_DEVICES": 0,
        "HF_HUB_OFFLINE": 1,
        # Nothing that is compiled against the mock may reach the user's own caches.
        "TRITON_LIBCUDA_PATH": directory,
        "TRITON_HOME": directory,
        "TORCHINDUCTOR_CACHE_DIR": directory / f"inductor-{capability}",
        "TORCHINDUCTOR_COMPILE_THREADS": 1,
        "NULL_GPU_MIB": mib,
        "NULL_GPU_SM": capability,
        "NULL_GPU_CUDA": 13_000,
        "NULL_GPU_DRIVER": driver,
        "NULL_GPU_CUDNN": cudnn or 92_400,
        "NULL_GPU_KERNELS": int(kernels),
    }
    return inherited | {name: str(value) for name, value in settings.items()}
