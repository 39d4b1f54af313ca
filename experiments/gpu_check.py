"""Check the values that --fast computes on this GPU, with no network: make gpu-check

The models have the 1.3B's real architecture and random weights. The reference is the plain path in
fp32, and a bf16 result passes if it is about as close to that as the plain path's own bf16 is.
Each part writes its log to runs/gpu-check. All but the last run side by side, to compile at once.
"""

import contextlib
import io
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro
from torch import Tensor

import psdpo_min
from experiments import architectures, bench_label, bench_wan
from fast.sampling import accelerate_sampler
from psdpo_kit import wan
from psdpo_kit.core import devices, manifest, storage, video
from psdpo_kit.core.video import ClipSpec
from psdpo_kit.wan import lora, sampling

TIMEOUT = 480  # Seconds for each part.
CLIP = ClipSpec(33, 240, 416, 16)
LAYER_COUNT = 4
MAX_ERROR_RATIO = 1.5  # Of --fast's error to the plain path's. Merged weights are rounded twice.


def check_below(name: str, value: float, limit: float) -> None:
    print(f"{name}: {value:.3g} (limit {limit:.3g})", flush=True)
    assert value <= limit, name  # NaN fails too.


def measure_error(actual: Tensor, expected: Tensor) -> float:
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def build_workload(directory: Path) -> bench_wan.Workload:
    architectures.write_empty_checkpoint("1.3B", directory)
    architectures.randomize_components(directory, ["vae"], devices.get_device())
    return bench_wan.Workload(directory, CLIP, LAYER_COUNT, "bf16")


def build_transformer(workload: bench_wan.Workload, precision: str) -> Any:
    """Both precisions get the same bf16 values, so that only the arithmetic differs."""
    transformer = workload.build_transformer()
    return transformer.float() if precision == "fp32" else transformer


def check_sampling(directory: Path) -> None:
    """Compare four guided steps, and how much of a small LoRA's effect they keep."""
    workload = build_workload(directory)
    settings = workload.resolve_settings(sampling_steps=4, guidance_reuse=0.5)
    negative, *texts = torch.randn(3, 100, 4096)

    def denoise(precision: str, fast: bool, has_lora: bool = True) -> Tensor:
        transformer = build_transformer(workload, precision)
        if has_lora:
            lora.attach_lora(transformer, architectures.build_random_lora(transformer))
        parts = workload.pretrained, {"transformer": transformer}, settings
        sampler = sampling.Sampler(*parts, accelerate_sampler if fast else None)
        return sampler.denoise(sampler.draw_noise([0, 1]), texts, negative).flatten()

    exact, fast = denoise("fp32", False), denoise("bf16", True)
    plain_error = measure_error(denoise("bf16", False), exact)
    check_below("latents' error", measure_error(fast, exact), MAX_ERROR_RATIO * plain_error)
    effect = exact - denoise("fp32", False, has_lora=False)
    retention = (fast - denoise("bf16", True, has_lora=False)) @ effect / (effect @ effect)
    check_below("fraction of the LoRA's effect lost", abs(1 - retention.item()), 0.05)


def check_vae(directory: Path) -> None:
    """Compare with fp32 without TF32. bf16 has 8 bits, and TF32 has 11."""
    workload = build_workload(directory)
    for name, limit in ("decode", 2**-5), ("encode", 2**-8):
        contenders = bench_wan.build_vae(workload, decode=name == "decode")
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            exact = contenders["stock, eager"].run()
        check_below(f"error of {name}", measure_error(contenders["fast"].run(), exact), limit)


def check_gradient(directory: Path) -> None:
    """Compare a step's gradient at every recompute level, and the margin between equal models."""
    workload = build_workload(directory)
    pairs = [architectures.build_random_pair(architectures.ARCHITECTURES["1.3B"], CLIP, 100, 0)]

    def run_step(precision: Any, is_trained: bool = True, **options: Any) -> tuple[float, Tensor]:
        cfg = psdpo_min.Config(batch_size=1, lr=0, beta=1, precision=precision, **options)
        learner = psdpo_min.make_learner(cfg, build_transformer(workload, precision), {}, None)
        weights: list[Any] = list(learner.policy.weights.values())
        generator = torch.Generator().manual_seed(0)
        for weight in weights if is_trained else ():
            weight.data.copy_(torch.randn(weight.shape, generator=generator) / 300)
        margin = psdpo_min.train_step(cfg, learner, pairs, 1)["margin"]
        return margin, torch.cat([weight.grad.flatten() for weight in weights])

    _, exact = run_step("fp32")
    limit = MAX_ERROR_RATIO * measure_error(run_step("bf16")[1], exact)
    for level in "none", "pointwise", "linear", "all":
        _, gradient = run_step("bf16", fast=True, recompute=level)
        check_below(f"gradient's error with {level}", measure_error(gradient, exact), limit)
    check_below("initial margin", abs(run_step("bf16", is_trained=False, fast=True)[0]), 0)


def check_labelling(_: Path) -> None:
    """Compare the judge's probabilities, Eq. 11 to 13 and the scores with the stock models'."""
    for name, build_contenders in bench_label.BUILDERS.items():
        torch.manual_seed(0)
        contenders = build_contenders(True, CLIP)
        actual, expected = (contenders[x].run().float().cpu() for x in ("fast", "stock"))
        error = (actual - expected).abs()
        error = error if name in ("judge", "scorer") else error / expected.abs()
        limit = {"judge": 0.05, "scorer": 0.002}.get(name, 0.02)
        check_below(f"largest error of the {name}", error.max().item(), limit)


def check_kernel(_: Path) -> None:
    subprocess.run([sys.executable, "-m", "pytest", "-q", "tests/test_kernel.py"], check=True)


def check_demo(directory: Path) -> None:
    """The demo must improve physics over the untrained control, with 95% confidence."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        psdpo_min.main(["--out", str(directory), "--device", "cuda", "--fast"])
    print(output.getvalue())
    (lower_bound,) = re.findall(r"Over control: [^[]*\[(\S+),", output.getvalue())
    assert float(lower_bound) > 0


def write_pairs(directory: Path) -> Path:
    """Write two pairs in which a random texture slides, forwards and backwards."""
    textures = np.random.default_rng(0).integers(0, 256, (2, 30, 52, 3), np.uint8)
    rows = []
    for index, texture in enumerate(textures.repeat(4, 1).repeat(4, 2)):
        frames = np.stack([np.roll(texture, shift, 0) for shift in range(81)])
        paths = {name: directory / f"{name}-{index}.mp4" for name in manifest.PAIRS}
        for path, clip in zip(paths.values(), (frames, frames[::-1].copy()), strict=True):
            video.write_video(path, clip, 16)
        rows.append({"prompt": "a ball", "sem_chosen": 0.3, "sem_rejected": 0.2} | paths)
    manifest.write_manifest(directory / "pairs.jsonl", rows)
    return directory / "pairs.jsonl"


def check_training(directory: Path, data: Path | None = None) -> None:
    """Run `psdpo_min.py --fast` on the whole 1.3B at 480x832, from videos to a LoRA."""
    model = architectures.write_empty_checkpoint("1.3B", directory / "model")
    components = "transformer", "vae", "text_encoder"
    architectures.randomize_components(model, components, devices.get_device())
    devices.release_memory()
    out = directory / "run"
    options = "--data", data or write_pairs(directory), "--model", model, "--out", out
    options += "--cache-dir", directory, "--steps", 3, "--batch-size", 2, "--fast"  # type: ignore[assignment]
    subprocess.run([sys.executable, "psdpo_min.py", *map(str, options)], check=True)
    log = storage.read_log(out / "metrics.jsonl")
    print(*log, sep="\n")
    check_below(
        "first loss, less W log 2", abs(log[0]["loss"] - log[0]["weight"] * math.log(2)), 1e-6
    )
    assert len(log) == 3 and all(row["margin"] != 0 for row in log[1:])
    trained = lora.load_lora(out / "lora.safetensors", wan.PretrainedWan(str(model)))
    assert len(trained) == 600 and all(weight.any() for weight in trained.values())


PARALLEL_PARTS = {
    "gradient": check_gradient,
    "sampling": check_sampling,
    "vae": check_vae,
    "labelling": check_labelling,
    "kernel": check_kernel,
    "demo": check_demo,
}
PARTS = *PARALLEL_PARTS, "training"  # Training takes all of the GPU's memory.


def run_in_subprocess(part: str, out: Path, data: Path | None) -> bool:
    """Run a part, print the end of its log, and return whether it passed."""
    command = [sys.executable, "-u", "-m", "experiments.gpu_check", part, "--in-process"]
    command = ["timeout", str(TIMEOUT), *command, "--data", str(data)]
    start = time.monotonic()
    with (path := out / f"{part}.log").open("w") as log:
        status = subprocess.run(command, stdout=log, stderr=log).returncode
    outcome = f"{part} {'FAILED' if status else 'passed'} in {time.monotonic() - start:.0f} s."
    print(*path.read_text().splitlines()[-15:], outcome, "", sep="\n", flush=True)
    return not status


def main(
    parts: tuple[str, ...] = PARTS,
    /,
    out: Path = Path("runs/gpu-check"),
    data: Path | None = None,
    in_process: bool = False,
) -> None:
    """Check the values that --fast computes on this GPU.

    Args:
        parts: The parts to run.
        out: The directory for their logs.
        data: Scored pairs for the training part. None uses synthetic videos.
        in_process: Run the first part in this process, with no timeout and no log file.
    """
    if unknown := set(parts) - set(PARTS):
        sys.exit(f"error: {', '.join(unknown)} is not among the parts: {', '.join(PARTS)}.")
    if not torch.cuda.is_available():
        sys.exit("error: gpu-check needs a CUDA GPU. `make gpu-dry` runs it on a mock.")
    if in_process:
        with tempfile.TemporaryDirectory() as directory:
            if parts[0] == "training":
                return check_training(Path(directory), data)
            return PARALLEL_PARTS[parts[0]](Path(directory))
    out.mkdir(parents=True, exist_ok=True)
    # Together, these parts need about 60 GiB, so a smaller GPU runs them in turn.
    is_large = torch.cuda.mem_get_info()[0] > 70 * 2**30
    worker_count = max(1, (os.cpu_count() or 1) // 2) if is_large else 1
    with ThreadPoolExecutor(worker_count) as pool:
        selected = [part for part in parts if part in PARALLEL_PARTS]
        passed = list(pool.map(lambda part: run_in_subprocess(part, out, data), selected))
    passed += [run_in_subprocess("training", out, data)] if "training" in parts else []
    sys.exit(not all(passed))


if __name__ == "__main__":
    tyro.cli(main)
