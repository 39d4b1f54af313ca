"""Small models and data that the tests share. Nothing here needs a download."""

import gc
import importlib.util
import os
import random
import shutil
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from psdpo_kit.core import storage
from psdpo_kit.wan import sampling

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # This must be set before Triton is imported.

import judge_server
import tiny_models

import psdpo_min
from miniwan import world
from psdpo_kit import wan
from psdpo_kit.core import manifest, video

ROOT = Path(__file__).parent.parent
SMALL = "--height", 32, "--width", 32  # miniwan's small size, which takes a quarter of the time.
# A Wan with one block of width 12 and random weights. Tests of files, options and resuming use it.
TINY = "--model", ROOT / "tests/format_1/model"
MINIWAN = "--model", "miniwan"  # For tests of what is learned, and of the compiled kernels.
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def freeze_garbage_collector():
    """Every command collects garbage. Keep it from searching the libraries' objects each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def pretrained():
    return wan.PretrainedWan("miniwan")


def write_pairs(directory, count=8, first=0):
    """Write physically plausible clips against reversed ones. Every other pair is a conflict."""
    scenes = [world.SCENES[prompt] for prompt in world.TRAIN_PROMPTS[first : first + count]]
    tracks = world.simulate(scenes, [world.LAWFUL] * count, random.Random(0))
    rows = []
    for i, clip in enumerate(world.render(scenes, tracks, world.SMALL_SIZE)):
        video.write_video(chosen := directory / f"{i}-true.mp4", clip.numpy(), world.FPS)
        video.write_video(
            rejected := directory / f"{i}-reversed.mp4", clip.flip(0).numpy(), world.FPS
        )
        scores = {"sem_chosen": 0.5, "sem_rejected": 0.5 + 0.02 * (i + 1) * (1 if i % 2 else -1)}
        row = {"prompt": scenes[i].prompt, "chosen": chosen, "rejected": rejected, "video": chosen}
        rows.append(row | scores | {"importance": 1 + i / 4})
    manifest.write_manifest(directory / "pairs.jsonl", rows)
    return directory / "pairs.jsonl"


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    """Shared, with its cache. A test that changes files takes `own_pairs`."""
    return write_pairs(tmp_path_factory.mktemp("pairs"))


@pytest.fixture(scope="session")
def held_out(tmp_path_factory):
    return write_pairs(tmp_path_factory.mktemp("held-out"), first=8)


@pytest.fixture
def own_pairs(tmp_path):
    return write_pairs(tmp_path / "data")


@pytest.fixture
def server():
    with judge_server.serving() as running:
        yield running


@pytest.fixture(scope="session")
def scorer(tmp_path_factory):
    """A directory with a small ViCLIP."""
    time = torch.linspace(-1, 1, 8 * 128).view(1, 128, 8).mT
    return tiny_models.save_as_viclip(
        tiny_models.clip_model(), time, tmp_path_factory.mktemp("viclip")
    )


@pytest.fixture
def page():
    """A tab of headless Chromium, which fails the test on any script error."""
    if not shutil.which("chromium"):
        pytest.skip("chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        tab, errors = browser.new_page(), []
        tab.on("pageerror", lambda error: errors.append(error))
        yield tab
        browser.close()
    assert not errors


def select_compiler_backend(monkeypatch, backend):
    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **k: compile_(f, **k | {"backend": backend}))


@pytest.fixture
def traced_only(monkeypatch):
    """Capture whole graphs and their guards as usual, but build no kernels, which is slow."""
    select_compiler_backend(monkeypatch, "eager")


@pytest.fixture
def partitioned_only(monkeypatch):
    """Also split each graph into its forward and backward parts, which applies --recompute."""
    select_compiler_backend(monkeypatch, "aot_eager")


@pytest.fixture
def no_model(monkeypatch):
    monkeypatch.setattr(
        wan.PretrainedWan, "load_component", lambda *_: pytest.fail("a model was loaded")
    )


def load_edited_script(directory, *edits, script="psdpo_min.py"):
    """Copy a script into the directory with these (old, new) replacements, and import the copy."""
    text = (ROOT / script).read_text()
    for old, new in edits:
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    storage.write_file(path := directory / "edited.py", text)
    spec = importlib.util.spec_from_file_location("edited", path)
    sys.modules["edited"] = module = importlib.util.module_from_spec(spec)
    exec(compile(text, path, "exec"), vars(module))  # An import could reuse stale bytecode.
    return module


def build_sampler(pretrained, settings, accelerate=None):
    """Return a function from texts, a negative text and seeds to the videos' frames."""
    transformers = sampling.load_transformers(pretrained, {}, "fp32")
    return sampling.Sampler(pretrained, transformers, settings, accelerate)


def run_command(script, *args):
    script.main([str(word) for word in args])


def build_train_args(data, out, *options):
    fixed = *TINY, "--steps", 6, "--batch-size", 4, "--data", data, "--out", out
    return [str(word) for word in (*fixed, *SMALL, *options)]


def run_training(data, out, *options, script=psdpo_min):
    """Run the command in this process, and return its metrics."""
    script.main(build_train_args(data, out, *options))
    return storage.read_log(out / "metrics.jsonl")


def get_column(log, name):
    return [row[name] for row in log]


def load_run_lora(out):
    from safetensors.torch import load_file

    return load_file(out / "lora.safetensors")


def flatten_lora_b(lora):
    """Return a LoRA's B matrices as one vector. They start at zero, so all of it was learned."""
    return torch.cat([lora[name].flatten() for name in sorted(lora) if "lora_B" in name])


def drop_timings(log):
    return [{name: value for name, value in row.items() if name != "seconds"} for row in log]
