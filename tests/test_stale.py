"""A changed input never gives the old result, and a command replaces only what it wrote."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from conftest import (
    MINIWAN,
    ROOT,
    SMALL,
    TINY,
    build_train_args,
    drop_timings,
    get_column,
    load_run_lora,
    run_command,
    run_training,
)
from safetensors.torch import load_file, save_file

import eval_min
import pce_min
import psdpo_kit.train as kit
import psdpo_min
from miniwan import world
from psdpo_kit.core import hub, provenance, storage

SHORT_RUN = "--steps", 2, "--batch-size", 2


def zero_tensor_data(path):
    content = path.read_bytes()
    header = 8 + int.from_bytes(content[:8], "little")
    path.write_bytes(content[:header].ljust(len(content), b"\0"))


def read_checkpoint_step(out):
    return int(storage.read_tensor_metadata(out / "checkpoint.safetensors")["step"])


def add_fields(pairs, **fields):
    rows = [row | fields for row in storage.read_log(pairs)]
    storage.write_file(pairs, storage.format_json_lines(rows))


# Stale results ------------------------------------------------------------------------------------


def test_model_is_identified_by_all_weights(pairs, tmp_path):
    model = shutil.copytree(TINY[1], tmp_path / "model")
    stock = run_training(pairs, tmp_path / "a", *SHORT_RUN, "--model", model)
    weights = load_file(path := model / "text_encoder/model.safetensors")
    weights["shared.weight"][1:] *= -1
    save_file(weights, path.with_name("new"), {"format": "pt"})
    path.with_name("new").replace(path)
    changed = run_training(pairs, tmp_path / "b", *SHORT_RUN, "--model", model)
    assert get_column(stock, "error_chosen") != get_column(changed, "error_chosen")
    with pytest.raises(SystemExit, match="--model has different contents"):
        run_training(pairs, tmp_path / "a", *SHORT_RUN, "--model", model, "--steps", 3)


def test_large_file_is_hashed_once(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", tmp_path / "notes")
    monkeypatch.setattr(hub, "MIN_CACHED_BYTES", 1)
    reads, file_digest = [], provenance.hash_file
    monkeypatch.setattr(provenance, "hash_file", lambda p: reads.append(p) or file_digest(p))
    storage.write_file(path := tmp_path / "weights", "aaaa")
    assert hub.hash_weights(path) == hub.hash_weights(path) == file_digest(path)
    assert len(reads) == 1
    before = path.stat()
    time.sleep(0.02)  # The system's clock for file times ticks only every few milliseconds.
    path.write_text("aaab")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert hub.hash_weights(path) == file_digest(path) and len(reads) == 2

    storage.write_file(blob := tmp_path / "blobs" / (file_digest(path) + 32 * "0"), "aaab")
    (tmp_path / "link").symlink_to(blob)
    assert hub.hash_weights(tmp_path / "link") == file_digest(path) and len(reads) == 2


def test_regenerated_videos_are_rejected(tmp_path):
    storage.write_file(prompts := tmp_path / "prompts.txt", world.TRAIN_PROMPTS[0])
    generate = "generate", "--prompts", prompts, "--out", tmp_path / "c", *TINY, *SMALL
    run_command(pce_min, *generate, "--sampling-steps", 1)
    (row,) = storage.read_log(candidates := tmp_path / "c/candidates.jsonl")
    storage.write_file(
        rewarded := candidates.with_name("r.jsonl"), json.dumps(row | {"rewards": [0, 1]})
    )
    pairs = tmp_path / "pairs.jsonl"
    run_command(pce_min, "label", "--data", rewarded, "--scorer", "miniwan", "--out", pairs)
    run_training(pairs, tmp_path / "a", *SHORT_RUN, "--switch-step", 0)
    shutil.rmtree(tmp_path / "c")
    run_command(pce_min, *generate, "--sampling-steps", 2)
    with pytest.raises(SystemExit, match=r"(?s)changed since their pairs were labelled.*row 1"):
        run_training(pairs, tmp_path / "b", *SHORT_RUN, "--switch-step", 0)


@pytest.mark.parametrize(
    "stretch, options, is_rejected",
    [
        ((81, 64, 64, 16), (), False),  # The same two seconds, as the videos end there.
        ((17, 32, 32, 8), ("--frames", 9), True),
        ((9, 32, 32, 8), (), True),
        ((17, 32, 64, 8), (), True),
        ((17, 32, 32, 8), ("--frames", 9, "--allow-other-stretch"), False),
        ((17, 32, 32, 8), ("--frames", 9, "--objective", "dpo"), False),  # It uses no scores.
    ],
)
def test_scored_clip_must_match_training_clip(own_pairs, tmp_path, stretch, options, is_rejected):
    add_fields(
        own_pairs, stretch=dict(zip(("frames", "height", "width", "fps"), stretch, strict=True))
    )
    if is_rejected:
        with pytest.raises(SystemExit, match=r"labelled on .* again with --frames \d+ --height 32"):
            run_training(own_pairs, tmp_path / "run", *SHORT_RUN, *options)
    else:
        assert len(run_training(own_pairs, tmp_path / "run", *SHORT_RUN, *options)) == 2


def test_rescoring_keeps_judged_clip(own_pairs, scorer, tmp_path):
    add_fields(own_pairs, level=2, stretch={"frames": 17, "height": 32, "width": 32, "fps": 8})
    scored = tmp_path / "scored.jsonl"
    options = "--scorer", scorer, "--frames", 9, "--fps", 8, *SMALL
    run_command(pce_min, "score", "--data", own_pairs, "--out", scored, *options)
    with pytest.raises(SystemExit, match=r"labelled on 17 frames.*Run `label` again"):
        run_training(scored, tmp_path / "run", *SHORT_RUN, "--frames", 9, "--switch-step", 0)


def test_zeroed_tensor_data_is_rejected(own_pairs, tmp_path):
    first = run_training(own_pairs, tmp_path / "a", *SHORT_RUN)
    for entry in own_pairs.parent.rglob("*.safetensors"):
        zero_tensor_data(entry)
    assert drop_timings(run_training(own_pairs, tmp_path / "b", *SHORT_RUN)) == drop_timings(first)
    old = shutil.copytree(ROOT / "tests/format_1/run", tmp_path / "old")
    for run in tmp_path / "a", old:
        zero_tensor_data(run / "checkpoint.safetensors")
        with pytest.raises(SystemExit, match=r"checkpoint\.safetensors is corrupt"):
            run_training(own_pairs, run, *SHORT_RUN, "--steps", 9)


def test_checksum_detects_any_changed_byte(tmp_path):
    storage.save_tensors(
        path := tmp_path / "x", {"a": torch.ones(3).bfloat16(), "b": torch.tensor(2)}
    )
    assert storage.load_tensors(path).keys() == {"a", "b"}
    content = path.read_bytes()
    for index in range(8 + int.from_bytes(content[:8], "little"), len(content)):
        path.write_bytes(content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :])
        assert storage.load_tensors(path) is None


# Lost work ----------------------------------------------------------------------------------------


@pytest.mark.parametrize("has_ledger", [True, False])
def test_user_lora_is_not_replaced(pairs, tmp_path, has_ledger, capsys):
    storage.write_file(backup := tmp_path / ".lora-backup.safetensors", "user data")
    run_training(pairs, tmp_path, *SHORT_RUN, "--save-every", 1)
    assert backup.read_text() == "user data"
    best = (tmp_path / "lora-000001.safetensors").replace(tmp_path / "lora.safetensors")
    content = best.read_bytes()
    if not has_ledger:
        shutil.rmtree(tmp_path / ".psdpo-wrote")
    for steps in 2, 3:
        run_training(pairs, tmp_path, *SHORT_RUN, "--steps", steps)
        assert best.read_bytes() == content
    assert f"The LoRA is {tmp_path / 'lora-000003.safetensors'}" in capsys.readouterr().out
    best.unlink()
    run_training(pairs, tmp_path, *SHORT_RUN)
    assert best.read_bytes() == (tmp_path / "lora-000003.safetensors").read_bytes()

    storage.write_file(tmp_path / "lora-000004.safetensors", "user data")
    with pytest.raises(SystemExit, match=r"lora-000004\.safetensors was modified"):
        run_training(pairs, tmp_path, *SHORT_RUN, "--steps", 4)


@pytest.mark.parametrize(
    "command_, name, content",
    [
        ("train", "config.json", '{"format": 1, "hidden_size": 8}'),
        ("train", "config.json", "not JSON"),
        ("train", "metrics.jsonl", '{"step": 1}\n'),
        ("train", "lora-000002.safetensors", "user data"),
        ("demo", "lora.safetensors", "user data"),
        ("demo", "config.json", "{}"),
        ("evaluate", "videos.jsonl", '{"prompt": "a", "video": "mine.mp4"}\n'),
        ("evaluate", "generation.json", "{}"),
        ("candidates", "candidates.jsonl", '{"prompt": "a", "videos": ["a.mp4", "b.mp4"]}\n'),
    ],
)
def test_foreign_file_in_output_directory_is_kept(
    pairs, tmp_path, no_model, command_, name, content
):
    storage.write_file(tmp_path / name, content)
    generate = "generate", "--prompts", pairs, *TINY, "--out", tmp_path
    with pytest.raises(SystemExit, match=f"{name}|holds a LoRA"):
        if command_ == "train":
            run_training(pairs, tmp_path, *SHORT_RUN)
        elif command_ == "demo":
            run_command(psdpo_min, "--out", tmp_path)
        else:
            run_command(eval_min if command_ == "evaluate" else pce_min, *generate)
    assert (tmp_path / name).read_text() == content


def test_samples_replace_only_unmodified_outputs(pairs, tmp_path, monkeypatch):
    storage.write_file(prompts := tmp_path / "prompts.txt", "a ball")
    out, options = tmp_path / "run", (*SHORT_RUN, "--sample-prompts", prompts)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(kit.MetricLogger, "log_step", lambda *_: 1 / 0)
        run_training(pairs, out, *options)
    (sample,) = out.glob("samples/step-000000/videos/*.mp4")
    original = sample.read_bytes()
    sample.write_text("user data")
    with pytest.raises(SystemExit, match=f"{sample.name} was modified"):
        run_training(pairs, out, *options, *MINIWAN)
    assert sample.read_text() == "user data"
    sample.write_bytes(original)
    run_training(pairs, out, *options, *MINIWAN)
    assert sample.read_bytes() != original


@pytest.fixture(scope="module")
def uninterrupted(pairs, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    return drop_timings(run_training(pairs, out)), load_run_lora(out)


@pytest.mark.parametrize(
    "number, target, call, saved",
    [
        (signal.SIGTERM, "psdpo_min.flow_errors", 7, 3),  # In step 4's reference.
        (signal.SIGINT, "torch.optim.adam.adam", 4, 4),  # While step 4 changes the weights.
        (signal.SIGTERM, "psdpo_kit.train.check_divergence", 1, 6),  # Just before the last save.
    ],
)
def test_signal_saves_last_finished_step(
    pairs, tmp_path, uninterrupted, monkeypatch, number, target, call, saved
):
    module, name = target.rsplit(".", 1)
    function, calls = getattr(sys.modules[module], name), iter(range(1, 99))

    def send_signal(*args, **options):
        if next(calls) == call:
            signal.raise_signal(number)
        return function(*args, **options)

    monkeypatch.setattr(sys.modules[module], name, send_signal)
    before = signal.getsignal(number)
    with pytest.raises(SystemExit, match="Stopped"):
        run_training(pairs, tmp_path)
    assert read_checkpoint_step(tmp_path) == saved
    assert signal.getsignal(number) == before
    assert drop_timings(run_training(pairs, tmp_path)) == uninterrupted[0]
    torch.testing.assert_close(load_run_lora(tmp_path), uninterrupted[1], atol=0, rtol=0)


def test_sigterm_saves_under_torchrun(pairs, tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command += ["--local-addr=127.0.0.1", ROOT / "psdpo_min.py"]
    command += build_train_args(pairs, tmp_path, "--steps", 10**6)
    launcher = subprocess.Popen(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    while launcher.poll() is None and len(storage.read_log(tmp_path / "metrics.jsonl")) < 2:
        time.sleep(0.02)
    launcher.terminate()
    launcher.wait(60)
    step = read_checkpoint_step(tmp_path)
    assert step == len(storage.read_log(tmp_path / "metrics.jsonl")) >= 2


@pytest.mark.parametrize("objective", ["psdpo", "sft"])
def test_divergence_keeps_last_valid_lora(pairs, tmp_path, monkeypatch, objective):
    monkeypatch.setattr(psdpo_min, "learning_rate", lambda _, step: 1e-4 if step < 3 else 0.3)
    options = *MINIWAN, "--objective", objective, "--save-every", 2
    with pytest.raises(SystemExit, match=r"diverged: at step 4.*lora\.safetensors is the last"):
        run_training(pairs, tmp_path, *options)
    names = sorted(path.name for path in tmp_path.glob("lora*"))
    assert names == ["lora-000002.safetensors", "lora.safetensors"]
    assert len({(tmp_path / name).read_bytes() for name in names}) == 1
    assert len(run_training(pairs, tmp_path, *options, "--max-error-ratio", "inf")) == 6


def test_stop_exports_no_unchecked_lora(pairs, held_out, tmp_path, monkeypatch):
    options = *SHORT_RUN, "--save-every", 1, "--val-data", held_out
    check, calls = kit.check_divergence, iter(range(1, 99))

    def send_signal(cfg, step, errors):
        if (call := next(calls)) == 2:
            signal.raise_signal(signal.SIGTERM)
        check(cfg, step, [(17 * x, x) for x, _ in errors] if call == 3 else errors)

    monkeypatch.setattr(kit, "check_divergence", send_signal)
    for message in "Stopped", "diverged: at step 2":
        with pytest.raises(SystemExit, match=message):
            run_training(pairs, tmp_path, *options)
        assert storage.read_tensor_metadata(tmp_path / "lora.safetensors")["step"] == "1"
    run_training(pairs, tmp_path, *options)
    assert storage.read_tensor_metadata(tmp_path / "lora.safetensors")["step"] == "2"
    assert get_column(storage.read_log(tmp_path / "validation.jsonl"), "step") == [1, 1, 2, 2]


def test_corrupt_log_lines_are_dropped(pairs, tmp_path):
    run_training(pairs, tmp_path, *SHORT_RUN)
    first, second = (log := tmp_path / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    log.write_bytes(b"\n" + first + b'\0\xff\n[1]\n{"step": "x"}\n{}\n' + second)
    assert get_column(run_training(pairs, tmp_path, *SHORT_RUN, "--steps", 3), "step") == [1, 2, 3]


def test_steps_beyond_preview_are_drawn_on_demand(pairs, tmp_path, uninterrupted, monkeypatch):
    monkeypatch.setattr(kit.data, "PREVIEW_STEPS", 1)
    assert drop_timings(run_training(pairs, tmp_path)) == uninterrupted[0]
    draws = itertools.count()
    long = kit.Schedule(([n] for n in draws), 10**9)
    assert long[3] == [2] and next(draws) == 3
