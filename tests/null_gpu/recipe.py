"""Run psdpo-recipe for Wan2.1-1.3B on the null GPU, at full width and at the default sizes.

The depth, the counts and the sampling steps are reduced. The judge is the tests' server, and the
scorer a small ViCLIP. The mock computes no values, so each video is replaced by a moving pattern.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import judge_server
import tiny_models
import torch

import null_gpu
from experiments.architectures import write_empty_checkpoint
from psdpo_kit.core import storage

BUDGET = (
    "--count 1 --steps 2 --eval-count 1 --generate.sampling-steps 2 --evaluate.sampling-steps 2"
)
REPLACE_VIDEOS = """
import zlib
import numpy as np
from psdpo_kit.core import video

def write_pattern(path, frames, fps, write_video=video.write_video):
    assert frames.dtype == np.uint8
    level = zlib.crc32(str(path.parts[-3:]).encode()) % 150
    pattern = np.full_like(frames, level)
    for index, frame in enumerate(pattern):
        frame[:, 4 * index : 4 * index + 60] += 100
    write_video(path, pattern, fps)

video.write_video = write_pattern
"""


def run_recipe(directory, options):
    env = null_gpu.environment(directory / "mock", 24)
    site = (null_gpu.HERE / "site/sitecustomize.py").read_text()
    storage.write_file(directory / "site/sitecustomize.py", site + REPLACE_VIDEOS)
    env["PYTHONPATH"] = f"{directory / 'site'}{os.pathsep}{env['PYTHONPATH']}"
    model = write_empty_checkpoint("1.3B", directory / "model", layers=2)
    time = torch.zeros(1, 8, 128)
    scorer = tiny_models.save_as_viclip(tiny_models.clip_model(), time, directory / "scorer")
    with judge_server.serving() as server:
        args = (
            f"--label.judge-url {server.url} --label.flow dis --label.depth none {BUDGET}".split()
        )
        args += ["--model", model, "--label.scorer", scorer, "--out", directory / "run", *options]
        subprocess.run([sys.executable, "-m", "recipe_min", *args], env=env, check=True)
    runs = storage.read_json(directory / "run/report.json")["runs"]
    assert runs[-1]["conclusion"] and (directory / "run/lora.safetensors").exists()


if __name__ == "__main__":
    if reason := null_gpu.get_unavailable_reason():
        sys.exit(f"error: {reason}.")
    with tempfile.TemporaryDirectory() as directory:
        run_recipe(Path(directory), sys.argv[1:])
    print("The recipe passed on the mock. Its times and scores mean nothing.")
