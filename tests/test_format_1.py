"""Format 1 opens and resumes, and so does a run in format 2.

Commit 4cbf40d wrote tests/format_1, and commit 0e66bac wrote tests/format_2/train.
"""

import shutil
from types import SimpleNamespace

import pytest
import torch
from av.video.reformatter import Interpolation
from conftest import (
    ROOT,
    flatten_lora_b,
    get_column,
    load_edited_script,
    load_run_lora,
    run_command,
)
from safetensors.torch import load_file, save_file

import eval_min
import pce_min
import psdpo_min
from psdpo_kit.core import manifest, provenance, storage, video
from psdpo_kit.wan import cache, lora

TRAIN = "--data labelled/pairs.jsonl --model model --batch-size 2 --rank 1 --lr 0.01 --out run"


@pytest.fixture(autouse=True)
def copy_format_1(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/format_1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def test_run_resumes_to_original_result(tmp_path, monkeypatch):
    # That release scaled without these flags, and so read videos a level darker.
    flags = dict.fromkeys(["BICUBIC", "ACCURATE_RND", "FULL_CHR_H_INT"], Interpolation.BICUBIC)
    monkeypatch.setattr(video, "Interpolation", SimpleNamespace(**flags))
    with pytest.raises(SystemExit, match="--warmup-steps was 0 and is now 9"):
        run_command(psdpo_min, *TRAIN.split(), "--steps", 6, "--warmup-steps", 9)
    for steps in 5, 6:  # The second resumes from a checkpoint in today's format.
        run_command(psdpo_min, *TRAIN.split(), "--steps", steps)
    log = storage.read_log(tmp_path / "run/metrics.jsonl")
    assert get_column(log, "stage") == [1, 2, 2, 2, 2, 2]
    actual = flatten_lora_b(load_run_lora(tmp_path / "run"))
    expected = flatten_lora_b(load_file("lora-after-6-steps.safetensors"))
    assert (actual - expected).norm() < 1e-3 * expected.norm()  # Another CPU rounds differently.
    run_command(eval_min, "curves", "run")


def test_run_resumes_with_changed_frame_count(tmp_path, monkeypatch):
    store = cache.TensorCache(tmp_path / "labelled" / cache.CACHE_NAME)
    for path in tmp_path.glob("labelled/videos/*"):
        store[provenance.hash_values("probe", provenance.hash_file(path), 17, 8.0)] = torch.tensor(
            [17, 0, 0]
        )
    probe = video.probe_video
    monkeypatch.setattr(video, "probe_video", lambda *args: probe(*args)._replace(frames=13))
    before = load_run_lora(tmp_path / "run")
    for steps in 4, 5:
        run_command(psdpo_min, *TRAIN.split(), "--steps", steps)
    assert not torch.equal(flatten_lora_b(before), flatten_lora_b(load_run_lora(tmp_path / "run")))


def test_run_keeps_misread_init_lora(tmp_path):
    """That release ignored the alpha in this header, so its exports hold the LoRA at scale 1."""
    init = load_run_lora(tmp_path / "run")
    save_file(init, "init.safetensors", {"lora_config": '{"r": 1, "lora_alpha": 4}'})
    both = {name: torch.cat([x, x], int("lora_B" in name)) for name, x in init.items()}
    for name in "lora", "lora-000003":
        save_file(both, f"run/{name}.safetensors")
    # This one is another run's, and must not be taken for the start.
    save_file({name: 2 * x for name, x in both.items()}, "run/lora-000001.safetensors")
    record = storage.read_json(path := tmp_path / "run/config.json")
    digest = provenance.hash_file(tmp_path / "init.safetensors")
    storage.write_json(path, record | {"init_lora": "init.safetensors", "init_lora_digest": digest})
    for steps in 4, 5:
        run_command(psdpo_min, *TRAIN.split(), "--init-lora", "init.safetensors", "--steps", steps)
        for name, joined in load_run_lora(tmp_path / "run").items():
            assert torch.equal(joined[:, :1] if "lora_B" in name else joined[:1], init[name])
    assert lora.hash_lora(tmp_path / "init.safetensors") != digest  # So `generate` does not resume.


def test_lora_loads_as_init_lora(tmp_path):
    options = "--out", "next", "--init-lora", "run/lora.safetensors", "--steps", 1
    run_command(psdpo_min, *TRAIN.split(), *options, "--switch-step", 0)
    for name, start in load_run_lora(tmp_path / "run").items():
        joined = load_run_lora(tmp_path / "next")[name]
        assert torch.equal(joined[:, :1] if "lora_B" in name else joined[:1], start)


def test_generation_resumes(tmp_path):
    first, *others = videos = sorted(tmp_path.glob("generated/videos/*.mp4"))
    before = [path.read_bytes() for path in others]
    first.unlink()
    options = "--model", "model", "--out", "generated", "--sampling-steps", 2, "--frames", 1
    run_command(pce_min, "generate", "--prompts", "prompts.txt", *options)
    assert sorted(tmp_path.glob("generated/videos/*.mp4")) == videos
    assert [path.read_bytes() for path in others] == before


def test_verdicts_and_scores_load(tmp_path, capsys):
    rows = manifest.read_manifest(
        tmp_path / "labelled/pairs.verdicts.jsonl", manifest.PAIRS, scored=True
    )
    assert [row.fields["labelled_by"] for row in rows] == ["miniwan"] * 3
    run_command(pce_min, "review", "--data", "labelled/pairs.verdicts.jsonl")
    figures = storage.read_json(tmp_path / "scored/scores.json")["scores"]["benchmark"]["figures"]
    run_command(eval_min, "compare", "scored", "scored")
    assert f"{sum(figures['physics'].values()) / 2:.3f}" in capsys.readouterr().out


def test_scores_of_older_oracles_are_not_mixed():
    shutil.copytree("scored", "again")
    run_command(eval_min, "score", "again")
    with pytest.raises(SystemExit, match="different judge configuration"):
        run_command(eval_min, "compare", "scored", "again")


@pytest.fixture
def format_2_args(tmp_path):
    """Restore a run that SIGTERM stopped after step 3 of 6, and return its command."""
    (tmp_path / "run/lora.safetensors").rename(tmp_path / "init.safetensors")
    shutil.rmtree(tmp_path / "run")
    shutil.copytree(ROOT / "tests/format_2/train", tmp_path, dirs_exist_ok=True)
    options = "--lr 0.001 --steps 6 --save-every 2 --init-lora init.safetensors"
    return f"{TRAIN} {options} --sample-prompts prompts.txt".split()


def test_format_2_run_resumes_to_original_result(tmp_path, format_2_args, capsys):
    run_command(psdpo_min, *format_2_args)
    assert "Resuming after step 3." in capsys.readouterr().out
    assert get_column(storage.read_log(tmp_path / "run/metrics.jsonl"), "step") == [*range(1, 7)]
    assert storage.read_json(tmp_path / "run/config.json")["format"] == storage.FORMAT_VERSION
    actual, expected = load_run_lora(tmp_path / "run"), load_file("lora-after-6-steps.safetensors")
    # The first rank is --init-lora's. Another CPU rounds the trained one differently.
    actual, expected = (
        flatten_lora_b({k: v[:, 1:] for k, v in x.items()}) for x in (actual, expected)
    )
    assert (actual - expected).norm() < 1e-3 * expected.norm()


def test_format_2_samples_are_kept_on_resume(tmp_path, format_2_args):
    (tmp_path / "run/samples/step-000002").rename(samples := tmp_path / "run/samples/step-000003")
    (sample,) = samples.glob("videos/*.mp4")
    before = sample.stat().st_mtime_ns
    run_command(psdpo_min, *format_2_args, "--save-every", 3)
    assert (
        sample.stat().st_mtime_ns == before and (tmp_path / "run/lora-000003.safetensors").exists()
    )


@pytest.mark.parametrize("edited", ["then", "now"])
def test_format_2_run_with_edited_script_needs_allow_code_change(tmp_path, format_2_args, edited):
    script = psdpo_min
    if edited == "now":
        script = load_edited_script(tmp_path, ("return -weight *", "return -2 * weight *"))
    else:
        record = storage.read_json(path := tmp_path / "run/config.json")
        storage.write_json(path, record | {"code": record["code"] | {"psdpo_loss": "edited"}})
    with pytest.raises(SystemExit, match="the code has changed"):
        run_command(script, *format_2_args)
    run_command(script, *format_2_args, "--allow-code-change", "--steps", 4)
    assert len(storage.read_log(tmp_path / "run/metrics.jsonl")) == 4
