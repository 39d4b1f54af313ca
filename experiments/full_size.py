"""The real commands at full size, on checkpoints of zeros, with the peak memory of each stage.

`make gpu-dry` runs them on the null GPU.
"""

import contextlib
import io
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import psutil
import torch
import tyro

import eval_min
import pce_min
import psdpo_min
from experiments.architectures import build_random_lora, write_empty_checkpoint
from psdpo_kit import wan
from psdpo_kit.core import manifest, storage, video
from psdpo_kit.cost import GIB
from psdpo_kit.wan import lora

TOLERANCE = 0.1  # The estimate that a command prints must be this close to its peak.
SCRIPTS = {"psdpo_min": psdpo_min, "pce_min": pce_min, "eval_min": eval_min}
STAGES = {"text_encoder": "prompts", "vae": "VAE", "transformer": "transformer"}


class Case(NamedTuple):
    model: str
    gpu_size: int  # The GPU's size in GB.
    command: str
    max_gib: float | None = None  # A target for the peak, in GiB.
    layers: int | None = None  # Fewer blocks, for a quick test.
    builds_kernels: bool = False  # Whether the null GPU should run Triton and ptxas as well.


# Step 2 is the first to hold the optimiser's state, and a step's second row its gradients.
TRAIN = "psdpo_min --data {pairs} --cache-dir {out}/cache --steps 2 --batch-size 2"
PSDPO = f"{TRAIN} --init-lora {{lora}}"
SMALL = "--height 240 --width 416"
CANDIDATES = "pce_min generate --prompts {prompt} --lora {lora}"
EVALUATE = "eval_min generate --prompts {prompt}"
CASES = {
    "train 1.3B fast 24": Case("1.3B", 24, f"{PSDPO} --fast", builds_kernels=True),
    "train 1.3B fast 16": Case("1.3B", 16, f"{PSDPO} --fast"),
    "train 1.3B fast 80": Case("1.3B", 80, f"{PSDPO} --fast"),
    "train 1.3B plain 24": Case("1.3B", 24, PSDPO),
    "train 5B fast 24": Case("5B", 24, f"{PSDPO} --fast", max_gib=21.5),
    "train 5B plain 80": Case("5B", 80, PSDPO),
    "train 14B fast 80": Case("14B", 80, f"{PSDPO} --fast"),
    "train A14B fast 80": Case("A14B", 80, f"{PSDPO} --fast --expert low"),
    "train 1.3B fast samples 24": Case("1.3B", 24, f"{PSDPO} --fast --sample-prompts {{prompt}}"),
    "train 1.3B fast 240x416 24": Case("1.3B", 24, f"{PSDPO} --fast {SMALL} --sft-weight 0.2"),
    "train 5B fast samples 24": Case("5B", 24, f"{PSDPO} --fast --sample-prompts {{prompt}}"),
    "SFT 1.3B fast 24": Case("1.3B", 24, f"{TRAIN} --objective sft --fast"),
    "train 1.3B plain fp32 80": Case("1.3B", 80, f"{PSDPO} --precision fp32"),
    "train 1.3B plain small 80": Case("1.3B", 80, f"{PSDPO} --frames 9 --recompute none"),
    "SFT 1.3B plain 16": Case("1.3B", 16, f"{TRAIN} --objective sft"),
    "generate 1.3B fast 16": Case("1.3B", 16, f"{CANDIDATES} --fast"),
    "generate 1.3B fast 240x416 16": Case(
        "1.3B", 16, f"{CANDIDATES} --fast {SMALL} --candidates 4"
    ),
    "generate 5B fast 24": Case("5B", 24, f"{CANDIDATES} --fast"),
    "generate 5B plain 576x1024 24": Case("5B", 24, f"{EVALUATE} --height 576 --width 1024"),
    "generate 5B plain 80": Case("5B", 80, EVALUATE),
    "generate 14B fast 32": Case("14B", 32, f"{EVALUATE} --fast"),
    "generate A14B fast 80": Case("A14B", 80, f"{CANDIDATES} --lora-low {{lora}} --fast"),
    "generate 14B plain 80": Case("14B", 80, EVALUATE),
}
QUICK = {"quick": Case("1.3B", 24, f"{PSDPO} --fast --recompute linear", layers=2)}


def write_inputs(case: Case, directory: Path) -> dict[str, Path]:
    """Write a checkpoint, a LoRA for it, and pairs with prompts of every length."""
    model = write_empty_checkpoint(case.model, directory / "model", case.layers)
    storage.write_json(model / "psdpo.json", {"sampling": {"sampling_steps": 2}})
    pretrained = wan.PretrainedWan(str(model))
    clip = pretrained.native_clip
    for level, name in enumerate(["a.mp4", "b.mp4"]):  # Reading scales these up to the full size.
        video.write_video(
            directory / name, np.full((clip.frames, 48, 80, 3), 30 * level, np.uint8), clip.fps
        )
    pair = {"chosen": "a.mp4", "rejected": "b.mp4", "video": "a.mp4"}
    scores = {"sem_chosen": 0.25, "sem_rejected": 0.24}
    rows = [{"prompt": "ball " * words} | pair | scores for words in (3, 100, 510, 600)]
    manifest.write_manifest(directory / "pairs.jsonl", rows)
    storage.write_file(directory / "prompt.txt", "a ball")
    state_dict = build_random_lora(pretrained.build_meta_transformer())
    content = lora.serialize_lora({name: x.bfloat16() for name, x in state_dict.items()})
    storage.write_file(directory / "init.safetensors", content, durable=False)
    names = {"pairs": "pairs.jsonl", "prompt": "prompt.txt", "lora": "init.safetensors"}
    return {"model": model, "out": directory / "out"} | {k: directory / v for k, v in names.items()}


def run_case(case: Case, directory: Path) -> dict[str, Any]:
    """Run a case in this process. Each model that loads starts a stage, up to the transformer."""
    paths = write_inputs(case, directory)
    script, *args = f"{case.command} --model {{model}} --out {{out}}".split()
    peaks: dict[str, float] = {}
    stages: list[str] = []
    host = [0.0]
    load = wan.PretrainedWan.load_component
    printed = io.StringIO()

    def end_stage() -> None:
        if stages:
            peak = torch.cuda.max_memory_allocated() / GIB
            peaks[stages[-1]] = max(peak, peaks.get(stages[-1], 0))
        torch.cuda.reset_peak_memory_stats()

    def load_and_start_stage(
        pretrained: wan.PretrainedWan, component: str, dtype: torch.dtype
    ) -> Any:
        end_stage()
        if component == "transformer":  # Count its graphs without the encoder's.
            torch._dynamo.utils.counters["stats"].clear()
        stages.append(STAGES["transformer" if "transformer" in stages else component])
        model = load(pretrained, component, dtype)
        memory = psutil.Process().memory_info()
        host.append((memory.rss - memory.shared) / GIB)
        return model

    start = time.perf_counter()
    try:
        with mock.patch.object(wan.PretrainedWan, "load_component", load_and_start_stage):  # noqa: SIM117
            with contextlib.redirect_stdout(printed):
                SCRIPTS[script].main([word.format_map(paths) for word in args])
    finally:
        print(printed.getvalue())
    end_stage()
    estimate = float(re.findall(r"Peak memory: ([\d.]+) GiB", printed.getvalue())[0])
    result = {
        "peaks": peaks,
        "estimate": estimate,
        "reserved": torch.cuda.max_memory_reserved() / GIB,
        "host": max(host),
        "graphs": torch._dynamo.utils.counters["stats"]["unique_graphs"],
        "seconds": time.perf_counter() - start,
        "steps": [row["seconds"] for row in storage.read_log(paths["out"] / "metrics.jsonl")],
        "printed": printed.getvalue().replace(str(directory), "").splitlines(),
    }
    return result


def find_estimate_error(case: Case, result: dict[str, Any]) -> str | None:
    peak = max(result["peaks"].values())
    if abs(result["estimate"] - peak) > TOLERANCE * peak:
        return "the estimate is more than 10% off"
    return f"the peak is over {case.max_gib} GiB" if case.max_gib and peak > case.max_gib else None


def run_in_subprocess(
    name: str, work_directory: Path, env: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """Give the case a fresh process, and so a fresh allocator and compiler."""
    directory = work_directory / name
    command = [sys.executable, "-m", "experiments.full_size", name, str(directory)]
    process = subprocess.run(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    result = (
        {"failed": process.stdout[-3000:]}
        if process.returncode
        else storage.read_json(directory / "result.json")
    )
    shutil.rmtree(directory, ignore_errors=True)
    return result


def format_summary(result: dict[str, Any]) -> str:
    failure = f" | FAILED: {result['failed']}" if "failed" in result else ""
    if "peaks" not in result:
        return failure
    peaks = ", ".join(f"{stage} {peak:.1f}" for stage, peak in result["peaks"].items())
    return f"{peaks} | {result['estimate']:.1f} | {result['host']:.1f}{failure}"


def main(name: str, directory: Path, /) -> None:
    """Run one case, and write DIRECTORY/result.json."""
    case = (CASES | QUICK)[name]
    result = run_case(case, directory)
    error = find_estimate_error(case, result)
    storage.write_json(directory / "result.json", result | ({"failed": error} if error else {}))


if __name__ == "__main__":
    tyro.cli(main)
