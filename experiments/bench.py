"""Time every stage of the pipeline, stock against --fast, on random weights: make bench

A GPU runs the real architectures at 240x416 and 480x832, and a CPU runs them scaled down. A stage's
contenders take turns in one process, and the ratio is over the quickest stock one that fits.
Stages compile side by side, each in its own process, and are then timed one at a time.
"""

import contextlib
import importlib.metadata
import multiprocessing
import statistics
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any, Literal, get_args

import torch
import tyro
from torch import Tensor
from torch.profiler import ProfilerActivity

from experiments import architectures, bench_label, bench_wan, stock
from experiments.bench_wan import Contender, Contenders, Workload
from psdpo_kit.core import devices, storage
from psdpo_kit.core.video import ClipSpec

Stage = Literal[
    "sample", "sample-lora", "train", "decode", "encode", "judge", "flow", "depth", "scorer"
]
GPU_SIZES = (81, 240, 416), (81, 480, 832)
CPU_SIZE = 5, 96, 160
CPU_LAYERS = 2
LIBRARIES = "torch", "diffusers", "peft", "transformers"
PROFILE_ROWS = 25

type StageResults = dict[str, dict[str, float]]  # By contender and figure.


def build_contenders(stage: Stage, workload: Workload) -> Contenders:
    torch.manual_seed(0)
    match stage:
        case "sample" | "sample-lora":
            return bench_wan.build_sampling(workload, has_lora=stage == "sample-lora")
        case "decode" | "encode":
            return bench_wan.build_vae(workload, decode=stage == "decode")
        case "train":
            return bench_wan.build_training(workload)
    return bench_label.BUILDERS[stage](torch.cuda.is_available(), workload.clip)


def time_call[T](function: Callable[[], T]) -> tuple[float, T]:
    synchronize = torch.get_device_module(devices.get_device()).synchronize
    synchronize()
    start = time.perf_counter()
    result = function()
    synchronize()
    return time.perf_counter() - start, result


def compile_stage(stage: Stage, workload: Workload) -> None:
    """Compile a stage's graphs with few layers or a short video, which need little memory."""
    torch.compiler.config.recompile_limit = 64
    workload = workload._replace(layer_count=1)
    if stage in ("decode", "encode"):
        workload = workload._replace(clip=workload.clip._replace(frames=13))
    if stage == "judge":
        contenders = bench_label.build_judge_stage(True, workload.clip, is_shallow=True)
    else:
        contenders = build_contenders(stage, workload)
    if stage == "train":  # All 30 blocks do not fit without this level.
        contenders["pointwise"] = bench_wan.build_training(workload, "pointwise")["fast"]
    while contenders:
        name, contender = contenders.popitem()
        if stage not in bench_label.BUILDERS or name == "fast":  # Their stock is not compiled.
            contender.run()
        del contender
        devices.release_memory()


def measure_call(contender: Contender) -> tuple[float, float, Tensor]:
    """Return the seconds for a candidate, the call's additional peak GPU GiB, and its output."""
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    resident_bytes = torch.cuda.memory_allocated()
    seconds, output = time_call(contender.run)
    peak_bytes = torch.cuda.max_memory_allocated() - resident_bytes
    return seconds / contender.candidate_count, peak_bytes / 2**30, output.float().cpu()


def time_stage(stage: Stage, workload: Workload, round_count: int, profile: bool) -> StageResults:
    """Return each contender's median seconds for a candidate. The first round is a warm-up."""
    contenders = build_contenders(stage, workload)
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    peaks, outputs = {}, {}
    for _ in range(1 + round_count):
        for name in list(seconds):
            try:
                elapsed, peaks[name], outputs[name] = measure_call(contenders[name])
                seconds[name].append(elapsed)
            except torch.OutOfMemoryError:
                if not name.startswith("stock"):
                    raise
                print(f"{name!r} does not fit in memory.")
                del seconds[name]
    if profile:
        print_profile(contenders["fast"])
    medians = {name: statistics.median(values[1:]) for name, values in seconds.items()}
    baseline = outputs[min((x for x in medians if x.startswith("stock")), key=medians.__getitem__)]
    return {
        name: {
            "seconds": median,
            "spread": (max(seconds[name][1:]) - min(seconds[name][1:])) / median,
            "difference": ((outputs[name] - baseline).norm() / baseline.norm()).item(),
            "peak GiB": peaks[name],
            "warm-up seconds": seconds[name][0] * contenders[name].candidate_count,
        }
        for name, median in medians.items()
    }


def print_profile(contender: Contender) -> None:
    """Print the kernels on which one call spends the most time."""
    device = "CUDA" if torch.cuda.is_available() else "CPU"
    with torch.profiler.profile(activities=[getattr(ProfilerActivity, device)]) as profiler:
        seconds, _ = time_call(contender.run)
    times = [
        (x.self_device_time_total or x.self_cpu_time_total * (device == "CPU"), x.count, x.key)
        for x in profiler.key_averages()
    ]
    print(f"Kernels take {sum(x[0] for x in times) / 1e6:.3f} of {seconds:.3f} s:")
    for microseconds, count, name in sorted(times, reverse=True)[:PROFILE_ROWS]:
        print(f"{microseconds / 1e6 / seconds:7.1%} {count:6} {name[:120]}", flush=True)


def format_results(results: dict[str, StageResults]) -> str:
    """Return a table of seconds for a candidate. Half of the recipe's candidates have a LoRA."""
    lines = ["| Stage | Stock | --fast | Ratio | Spread | Difference |", "| --- " * 6 + "|"]
    totals = {"stock": 0.0, "fast": 0.0, "reuse": 0.0}
    for stage, figures in results.items():
        best = min(x["seconds"] for name, x in figures.items() if name.startswith("stock"))
        fast, spread = figures["fast"], max(x["spread"] for x in figures.values())
        cells = f"{best:.3f} | {fast['seconds']:.3f} | {best / fast['seconds']:.2f}x"
        lines.append(f"| {stage} | {cells} | {spread:.0%} | {fast['difference']:.1e} |")
        weight = 1 / sum("sample" in name for name in results) if "sample" in stage else 1
        totals["stock"] += weight * best
        for name in "fast", "reuse":
            totals[name] += weight * figures.get(name, fast)["seconds"]
    for name, label in (
        ("fast", "Total, at equal settings"),
        ("reuse", "Total, with --guidance-reuse"),
    ):
        cells = (
            f"{totals['stock']:.3f} | {totals[name]:.3f} | {totals['stock'] / totals[name]:.2f}x"
        )
        lines.append(f"| {label} | {cells} | | |")
    return "\n".join(lines)


def measure_ceilings(precision: str) -> dict[str, float]:
    """Measure the TFLOP/s of a large matrix product, and on a GPU of each attention kernel."""
    size = 8192 if torch.cuda.is_available() else 2048
    matrix = torch.randn(size, size, device=devices.get_device())
    matrix = matrix.bfloat16() if precision == "bf16" else matrix
    rates = {"matmul": 2 * size**3 / min(time_call(lambda: matrix @ matrix.T)[0] for _ in range(8))}
    for backward in (False, True) if torch.cuda.is_available() else ():
        for backend, rate in stock.measure_attention(32_760, backward).items():
            rates[backend.name + ", with backward" * backward] = rate
    return {name: round(rate / 1e12, 3) for name, rate in rates.items()}


def main(
    stages: tuple[Stage, ...] = get_args(Stage),
    size: tuple[int, int, int] | None = None,
    rounds: int = 3,
    out: Path = Path("runs/bench.json"),
    profile: bool = False,
) -> None:
    """Print the seconds that each stage takes for one candidate video.

    Args:
        stages: The stages to time.
        size: Frames, height and width. None is both standard sizes on a GPU.
        rounds: Timed calls of each contender.
        out: The .json file for every contender's figures.
        profile: Also print the kernels on which --fast spends the most time.
    """
    on_gpu = torch.cuda.is_available()
    has_bf16 = on_gpu or torch.cpu.get_capabilities().get("avx512_bf16")
    precision = "bf16" if has_bf16 else "fp32"  # Emulated bf16 would cripple the baseline.
    sizes = [size] if size else GPU_SIZES if on_gpu else [CPU_SIZE]
    report: dict[str, Any] = {
        "device": torch.cuda.get_device_name()
        if on_gpu
        else f"{torch.get_num_threads()} CPU threads",
        "precision": precision,
        "versions": {name: importlib.metadata.version(name) for name in LIBRARIES},
        "TFLOP/s": measure_ceilings(precision),
    }
    print(report, flush=True)
    has_failed = False
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        architectures.write_empty_checkpoint("1.3B", directory)
        architectures.randomize_components(directory, ["vae"], devices.get_device())
        devices.release_memory()
        layer_count = 30 if on_gpu else CPU_LAYERS
        workloads = [Workload(directory, ClipSpec(*x, 16), layer_count, precision) for x in sizes]
        spawn = multiprocessing.get_context("spawn")
        workers = {
            (stage, workload): stack.enter_context(ProcessPoolExecutor(1, spawn))
            for stage in stages
            for workload in workloads
        }
        if on_gpu:
            start = time.monotonic()
            jobs = {worker.submit(compile_stage, *key): key for key, worker in workers.items()}
            for job in as_completed(jobs):  # A stage that fails here compiles when it is timed.
                stage, workload = jobs[job]
                outcome = f"{job.exception()!r:.200}" if job.exception() else "compiled"
                seconds = time.monotonic() - start
                print(f"{stage} {workload.clip[:3]}: {outcome} in {seconds:.0f} s.", flush=True)
        for (stage, workload), worker in workers.items():
            label = "x".join(map(str, workload.clip[:3]))
            try:
                results = worker.submit(time_stage, stage, workload, rounds, profile).result()
                report.setdefault(label, {})[stage] = results
                print(label, stage, results, flush=True)
            except Exception:  # The other stages are still worth timing.
                traceback.print_exc()
                has_failed = True
            worker.shutdown()
            storage.write_json(out, report)
    for label in ("x".join(map(str, size)) for size in sizes):
        if label in report:
            print(f"\nSeconds for a candidate of {label}:\n{format_results(report[label])}")
    raise SystemExit(has_failed)


if __name__ == "__main__":
    tyro.cli(main)
