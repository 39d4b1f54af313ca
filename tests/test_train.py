"""The trainer's command, on miniwan."""

import dataclasses
import gc
import json
import math
import os
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from conftest import (
    MINIWAN,
    ROOT,
    build_train_args,
    drop_timings,
    flatten_lora_b,
    get_column,
    load_run_lora,
    run_command,
    run_training,
)
from forking import (
    check_training_imports,
    run_distributed,
    run_script,
    start_process,
    wait_for_exit,
)
from safetensors.torch import load_file

import psdpo_kit.train as kit
import psdpo_min
from experiments.architectures import ARCHITECTURES, build_random_pair
from psdpo_kit import wan
from psdpo_kit.core import manifest, provenance, storage, video
from psdpo_kit.core.errors import UserError
from psdpo_kit.core.video import ClipSpec
from psdpo_kit.train.data import probe_rows, split_rows
from psdpo_kit.wan import lora as lora_files


def edit_manifest(pairs, change):
    rows = storage.read_log(pairs)
    change(rows)
    pairs.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture(scope="module")
def uninterrupted(pairs, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    return run_training(pairs, out, "--steps", 12, "--switch-step", 2), load_run_lora(out)


def test_defaults_match_paper():
    cfg = psdpo_min.Config()
    assert (cfg.beta, cfg.tau, cfg.steps, cfg.lr) == (2000, 0.02, 3000, 1e-5)
    sft = psdpo_min.Config(objective="sft")
    assert (sft.steps, sft.lr) == (None, 1e-4)


@pytest.mark.parametrize(
    "given",
    [
        {"objective": "sft"},
        {"objective": "sft", "lr": 1e-5, "steps": 3000},
        {"model": "miniwan"},
        {"model": "miniwan", "objective": "sft", "beta": 2000.0},
    ],
)
def test_python_and_cli_configs_are_equal(given):
    args = [str(word) for name, value in given.items() for word in (f"--{name}", value)]
    parsed = kit.parse_config(psdpo_min.Config, ["--data", "x", *args], None)
    constructed = psdpo_min.Config(data="x", **given)
    assert (
        parsed == constructed == dataclasses.replace(constructed)
        and given.items() <= vars(constructed).items()
    )
    assert constructed.tau == (0.1 if "model" in given else 0.02)


def test_python_call_matches_cli(pairs, tmp_path):
    given = {"model": "miniwan", "objective": "sft", "batch_size": 4, "height": 32, "width": 32}
    lora = psdpo_min.train(psdpo_min.Config(data=pairs, out=tmp_path / "a", **given))
    log = run_training(pairs, tmp_path / "b", *MINIWAN, "--objective", "sft", "--steps", "None")
    assert lora.read_bytes() == (tmp_path / "b/lora.safetensors").read_bytes()
    assert get_column(log, "lr") == [1e-4, 1e-4]
    with pytest.raises(UserError, match="--objective=ipo must be one of"):
        psdpo_min.train(psdpo_min.Config(data=pairs, out=tmp_path / "c", objective="ipo"))


def test_training_imports_no_labelling_evaluation_or_demo(pairs, tmp_path):
    args = build_train_args(pairs, tmp_path, "--steps", 1)
    process = start_process(run_script, "psdpo_min", args, {}, check_training_imports)
    assert wait_for_exit(process) == 0


def test_warmup_is_linear_and_applied(pairs, tmp_path):
    log = run_training(pairs, tmp_path / "a", "--warmup-steps", 4, "--lr", 0.004, "--save-every", 1)
    assert get_column(log, "lr") == pytest.approx([0.001, 0.002, 0.003, 0.004, 0.004, 0.004])
    # AdamW's first step moves a weight by the learning rate, whatever its gradient.
    first = flatten_lora_b(load_file(tmp_path / "a/lora-000001.safetensors"))
    assert first.abs().max().item() == pytest.approx(0.001, rel=1e-3)


def test_omega_scales_margin(pretrained):
    cfg = psdpo_min.Config(model="miniwan")
    learner = psdpo_min.make_learner(
        cfg, pretrained.load_component("transformer", torch.float32), {}, None
    )
    for weight in learner.policy.weights.values():
        weight.data.normal_(std=0.02)
    pair = build_random_pair(ARCHITECTURES["miniwan"], ClipSpec(5, 32, 32, 8), 3, 0)
    pair = kit.to_device(pair._replace(sigma=torch.tensor([0.75])))
    constant, flow = (
        psdpo_min.objective(dataclasses.replace(cfg, timestep_weight=form), learner, pair)["margin"]
        for form in ("constant", "flow")
    )
    assert (flow / constant).item() == pytest.approx(1 / 16)


def test_low_confidence_pairs_are_skipped(own_pairs, tmp_path, capsys):
    def set_confidences(rows):
        for row, confidence in zip(rows, [0.1, 0.49, 0.5, 1], strict=False):
            row["confidence"] = confidence

    edit_manifest(own_pairs, set_confidences)
    filtered = run_training(own_pairs, tmp_path / "a")
    assert "Skipping 2 rows" in capsys.readouterr().out
    edit_manifest(own_pairs, lambda rows: [rows.pop(0) for _ in range(2)])
    assert drop_timings(run_training(own_pairs, tmp_path / "b")) == drop_timings(filtered)
    edit_manifest(own_pairs, lambda rows: [row.update(confidence=0.1) for row in rows])
    with pytest.raises(SystemExit, match="every row of"):
        run_training(own_pairs, tmp_path / "c")


def test_run_writes_logs_and_loras(pairs, held_out, tmp_path, capsys):
    options = "--save-every", 4, "--val-data", held_out, "--tracker", "tensorboard"
    log = run_training(pairs, tmp_path, *MINIWAN, *options)
    mean_w = np.mean([math.exp(-0.02 * k / 0.1) for k in (2, 4, 6, 8)])
    assert (
        f"8 pairs, 3.00 epochs, 50.0% in conflict with mean W {mean_w:.3f}"
        in capsys.readouterr().out
    )
    assert get_column(log, "stage") == [1, 1, 2, 2, 2, 2]
    assert get_column(log, "weight")[:2] == [1, 1]
    assert np.mean(get_column(log, "weight")[2:]) == pytest.approx((1 + mean_w) / 2)
    assert sorted(path.name for path in tmp_path.glob("lora*")) == [
        "lora-000004.safetensors", "lora-000006.safetensors", "lora.safetensors",
    ]  # fmt: skip
    validation = storage.read_log(tmp_path / "validation.jsonl")
    assert get_column(validation, "subset") == ["match", "conflict"] * 2
    assert get_column(validation, "weight")[:2] == pytest.approx([1, mean_w])
    assert validation[0]["ref_error_chosen"] == validation[2]["ref_error_chosen"]  # Fixed noise.
    assert validation[2]["loss"] < math.log(2)
    assert list((tmp_path / "tensorboard").glob("events*"))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_initial_loss_is_w_log_2(pairs, tmp_path, precision):
    options = "--switch-step", 0, "--steps", 2, "--precision", precision, "--recompute", "all"
    first, second = run_training(pairs, tmp_path, *options)
    assert first["weight"] < 1
    assert first["loss"] == pytest.approx(first["weight"] * math.log(2))
    assert second["margin"] != 0


def test_dpo_equals_psdpo_at_infinite_tau(own_pairs, tmp_path):
    psdpo_log = run_training(own_pairs, tmp_path / "wide", "--tau", 1e12, "--switch-step", 0)
    edit_manifest(own_pairs, lambda rows: [row.pop("sem_chosen") for row in rows])
    assert drop_timings(
        run_training(own_pairs, tmp_path / "dpo", "--objective", "dpo")
    ) == drop_timings(psdpo_log)


@pytest.mark.parametrize(
    "option",
    [
        "--tau 1e12",
        "--weighting linear",
        "--timestep-weight flow",
        "--max-grad-norm 0.01",
    ],
)
def test_setting_changes_result_at_batch_size_one(pairs, tmp_path, option):
    common = "--batch-size", 1, "--switch-step", 0, "--steps", 4
    run_training(pairs, tmp_path / "a", *common)
    run_training(pairs, tmp_path / "b", *common, *option.split())
    a, b = (flatten_lora_b(load_run_lora(tmp_path / name)) for name in "ab")
    assert (a - b).norm() > 0.003 * a.norm()


def test_short_portrait_pair_uses_common_clip(pretrained, tmp_path):
    frames = np.random.default_rng(0).integers(0, 255, (17, 64, 48, 3), np.uint8)
    for name, count in ("a", 17), ("b", 12), ("c", 9):
        video.write_video(tmp_path / f"{name}.mp4", frames[:count], 8)
    row = {"prompt": "p", "chosen": "a.mp4", "rejected": "b.mp4"}
    manifest.write_manifest(tmp_path / "pairs.jsonl", [row])
    cfg = psdpo_min.Config(model="miniwan", data=tmp_path / "pairs.jsonl", objective="dpo")
    data = kit.read_dataset(cfg, psdpo_min.row_fields, 0)
    dataset = kit.encode_dataset(cfg, data, probe_rows(data, [0], ClipSpec(17, 32, 48, 8)))
    expected = pretrained.load_video_encoder()(
        torch.tensor(video.read_video(tmp_path / "a.mp4", ClipSpec(9, 48, 32, 8)))[None]
    )
    torch.testing.assert_close(dataset.load(0)[0][:, 0], expected, atol=1e-4, rtol=0)


def test_only_drawn_rows_are_encoded_and_encoders_are_freed(own_pairs, tmp_path, monkeypatch):
    import weakref

    loaded, load = [], wan.PretrainedWan.load_component

    def record_load(self, part, dtype):
        assert not any(model() for _, model in loaded), "an earlier model is still in memory"
        loaded.append((part, weakref.ref(model := load(self, part, dtype))))
        return model

    monkeypatch.setattr(wan.PretrainedWan, "load_component", record_load)
    run_training(own_pairs, tmp_path / "a", "--steps", 1, "--batch-size", 2)
    entries = list(own_pairs.parent.rglob("*.safetensors"))
    assert len(entries) == 2 * (1 + 2 + 2)  # Each row has a text, two probes and two latents.
    gc.collect()
    run_training(own_pairs, tmp_path / "b", "--steps", 1, "--batch-size", 2)
    assert [part for part, _ in loaded] == ["text_encoder", "vae", "transformer", "transformer"]


def test_val_share_separates_prompts_and_videos(own_pairs, tmp_path, capsys):
    edit_manifest(own_pairs, lambda rows: rows.extend([rows[0] | {"prompt": "other"}, *rows]))
    rows = manifest.read_manifest(own_pairs, manifest.PAIRS)
    for eighths in range(1, 8):
        splits = split_rows(rows, eighths / 8, provenance.hash_file)
        prompts = [{row.prompt for row in split} for split in splits]
        videos = [{path for row in split for path in row.videos} for split in splits]
        assert not set.intersection(*prompts) and not set.intersection(*videos)
        assert len(videos[1]) == 2 * eighths and sum(map(len, splits)) == 17
        assert {
            row.prompt for row in split_rows(rows[::-1], eighths / 8, provenance.hash_file)[1]
        } == prompts[1]
    run_training(own_pairs, tmp_path / "run", "--val-share", 0.25, "--steps", 1)
    validation_count = sum(get_column(storage.read_log(tmp_path / "run/validation.jsonl"), "rows"))
    assert (
        validation_count in (4, 5) and f"{17 - validation_count} pairs" in capsys.readouterr().out
    )


def test_video_is_hashed_once(own_pairs, tmp_path, monkeypatch):
    edit_manifest(own_pairs, lambda rows: rows.extend(rows))
    hashed, digest = [], provenance.hash_file
    monkeypatch.setattr(provenance, "hash_file", lambda path: hashed.append(path) or digest(path))
    run_training(own_pairs, tmp_path / "run", "--val-share", 0.25, "--steps", 3)
    videos = [path for path in hashed if path.suffix == ".mp4"]
    assert len(videos) == len(set(videos)) == 16


def test_val_data_sharing_video_is_rejected(pairs, own_pairs, tmp_path):
    with pytest.raises(SystemExit, match=r"(?s)--val-share.*row 1: 0-true.mp4 is also in"):
        run_training(pairs, tmp_path / "run", "--val-data", own_pairs)


def test_short_and_cut_videos_are_counted_and_still_is_rejected(own_pairs, tmp_path, capsys):
    frames = np.zeros((9, 32, 32, 3), np.uint8)
    video.write_video(own_pairs.with_name("2-true.mp4"), frames, 8)
    run_training(own_pairs, tmp_path / "a", "--steps", 2, "--switch-step", 0)
    output = capsys.readouterr().out
    assert "1 of 16 videos are shorter than --frames=17" in output and "cut to" not in output
    run_training(own_pairs, tmp_path / "c", "--steps", 2, "--switch-step", 0, "--frames", 9)
    assert "15 of 16 videos are cut to --frames=9" in capsys.readouterr().out
    video.write_video(own_pairs.with_name("2-true.mp4"), frames[:1], 8)
    with pytest.raises(SystemExit, match=r"row 3: .*2-true.mp4 is a still"):
        run_training(own_pairs, tmp_path / "b")


def test_sft_reads_directory_and_renamed_columns(pairs, tmp_path):
    rows = manifest.read_manifest(pairs, manifest.CLIPS)[:2]
    for row in rows:
        storage.write_file(tmp_path / "clips" / row.videos[0].name, row.videos[0].read_bytes())
        storage.write_file(tmp_path / "clips" / f"{row.videos[0].stem}.txt", row.prompt)
    manifest.write_manifest(
        tmp_path / "t.jsonl", [{"text": r.prompt, "file": r.videos[0]} for r in rows]
    )
    options = "--objective", "sft", "--steps", 1
    directory = run_training(tmp_path / "clips", tmp_path / "a", *options)
    columns = "--columns", "prompt=text", "video=file"
    table = run_training(tmp_path / "t.jsonl", tmp_path / "b", *options, *columns)
    assert drop_timings(directory) == drop_timings(table)


def test_val_data_sharing_prompts_is_not_validated_on(pairs, held_out, tmp_path, capsys):
    val_data = shutil.copytree(held_out.parent, tmp_path / "val") / "pairs.jsonl"
    prompt = storage.read_log(pairs)[0]["prompt"].upper()
    edit_manifest(val_data, lambda rows: [row.update(prompt=prompt) for row in rows[:5]])
    run_training(pairs, tmp_path / "a", "--val-data", val_data, "--steps", 1)
    assert "Skipping 5 rows of --val-data" in capsys.readouterr().out
    assert sum(get_column(storage.read_log(tmp_path / "a/validation.jsonl"), "rows")) == 3
    edit_manifest(val_data, lambda rows: [row.update(prompt=prompt) for row in rows])
    with pytest.raises(SystemExit, match="every prompt of --val-data is also in --data"):
        run_training(pairs, tmp_path / "b", "--val-data", val_data)


def test_pair_of_identical_videos_is_rejected(own_pairs, tmp_path, no_model):
    shutil.copy(own_pairs.with_name("2-true.mp4"), own_pairs.with_name("2-reversed.mp4"))
    with pytest.raises(SystemExit, match=r"row 3: 2-reversed.mp4 is a copy of 2-true.mp4"):
        run_training(own_pairs, tmp_path / "run")


def test_size_defaults_to_labelled_size(own_pairs, tmp_path, capsys):
    def train_size(out, steps=1):
        options = {"model": "miniwan", "steps": steps, "batch_size": 1, "switch_step": 0}
        psdpo_min.train(psdpo_min.Config(data=own_pairs, out=tmp_path / out, **options))
        record = storage.read_json(tmp_path / out / "config.json")
        return record["height"], record["width"]

    assert train_size("unlabelled") == (64, 64)
    assert "2 of 2 videos are upscaled to --height=64 --width=64" in capsys.readouterr().out
    for split, expected in (32, 32), (40, 32), (128, 64):
        stretch = {"frames": 17, "height": split, "width": split, "fps": 8}
        edit_manifest(own_pairs, lambda rows, x=stretch: [row.update(stretch=x) for row in rows])
        assert train_size(str(split)) == (expected, expected)
        assert train_size("unlabelled", steps=2) == (64, 64)  # A resumed run keeps its size.


def test_read_only_data_is_cached_in_output_directory(own_pairs, tmp_path, monkeypatch):
    access = os.access  # chmod does not restrict root.
    monkeypatch.setattr(os, "access", lambda x, *args: x != own_pairs.parent and access(x, *args))
    before = sorted(own_pairs.parent.iterdir())
    run_training(own_pairs, tmp_path / "run", "--steps", 1)
    assert sorted(own_pairs.parent.iterdir()) == before and (tmp_path / "run/.psdpo-cache").exists()


def test_parquet_shards_with_video_dir(pairs, tmp_path, uninterrupted):
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows = storage.read_log(pairs)
    (shards := tmp_path / "shards").mkdir()
    for start in 0, 4:
        pq.write_table(pa.Table.from_pylist(rows[start : start + 4]), shards / f"{start}.parquet")
    options = "--video-dir", pairs.parent, "--steps", 3, "--switch-step", 2
    options += "--cache-dir", pairs.with_name(".psdpo-cache")  # Encoding rounds by its batch.
    log = run_training(shards, tmp_path / "run", *options)
    assert drop_timings(log) == drop_timings(uninterrupted[0][:3])


def test_wandb_gets_no_local_path(pairs, tmp_path):
    pytest.importorskip("wandb")
    storage.write_file(prompts := tmp_path / "prompts.txt", "a ball")
    options = "--tracker", "wandb", "--steps", 2, "--sample-prompts", prompts
    names = "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"
    environment = dict.fromkeys(names, str(tmp_path))
    environment |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    args = build_train_args(pairs, tmp_path / "run", *options)
    subprocess.run(
        [sys.executable, ROOT / "psdpo_min.py", *args], env=os.environ | environment, check=True
    )
    (directory,) = tmp_path.glob("run/wandb/offline-run-*")
    uploads = [*directory.glob("*.wandb"), *filter(os.path.isfile, directory.glob("files/**/*"))]
    content = b"".join(path.read_bytes() for path in uploads)
    assert b"grad_norm" in content and b"pairs.jsonl" in content and b".mp4" in content
    for path in tmp_path, pairs.parent, ROOT, sys.prefix:
        assert str(path).encode() not in content


# Divergence ---------------------------------------------------------------------------------------


def test_divergence_is_detected_between_saves(pairs, tmp_path):
    options = *MINIWAN, "--batch-size", 1, "--steps", 40, "--lr", 0.03
    for sft_weight in 0, 0.2:
        out = tmp_path / str(sft_weight)
        with pytest.raises(SystemExit, match="training diverged"):
            run_training(pairs, out, *options, "--sft-weight", sft_weight)
        assert len(storage.read_log(out / "metrics.jsonl")) <= 15


def test_divergence_check_agrees_with_validation(pairs, held_out, tmp_path, monkeypatch):
    ratios = []

    def record_ratio(cfg, step, errors):
        error, ref_error = (torch.cat(column).sum() for column in zip(*errors, strict=True))
        ratios.append((error / ref_error).item())

    monkeypatch.setattr(kit, "check_divergence", record_ratio)
    options = *MINIWAN, "--batch-size", 1, "--steps", 30, "--lr", 0.01, "--max-error-ratio", "inf"
    log = run_training(pairs, tmp_path, *options, "--val-data", held_out)
    rows = storage.read_log(tmp_path / "validation.jsonl")
    expected = sum(get_column(rows, "error_chosen")) / sum(get_column(rows, "ref_error_chosen"))
    per_step = [row["error_chosen"] / row["ref_error_chosen"] for row in log[-8:]]
    assert expected > 1.3 and max(per_step) > 1.5 * min(per_step)  # One row is not enough.
    assert ratios == [pytest.approx(expected, rel=0.25)]  # Validation has only eight rows.


def test_one_noisy_row_does_not_stop_a_run(pairs, tmp_path):
    options = *MINIWAN, "--batch-size", 1, "--steps", 30, "--lr", 0.003, "--max-error-ratio", 1.25
    log = run_training(pairs, tmp_path, *options)
    assert any(row["error_chosen"] > 1.25 * row["ref_error_chosen"] for row in log)


# Merging ------------------------------------------------------------------------------------------


def test_printed_merge_command_gives_equivalent_transformer(pairs, pretrained, tmp_path, capsys):
    run_training(pairs, out := tmp_path / "a run", *MINIWAN, "--steps", 2)
    command = shlex.split(capsys.readouterr().out.splitlines()[-1])
    run_command(psdpo_min, *command[command.index("--merge-lora") :])
    weights = load_file(path := out / "merged-lora-fp16.safetensors")
    assert {x.dtype for x in weights.values()} == {torch.float16}
    # ComfyUI detects Wan by these tensors.
    names = "head.modulation", "head.head.weight", "blocks.0.ffn.0.weight", "patch_embedding.weight"
    assert weights.keys() >= set(names)

    def predict(model, init, dtype=torch.float32):
        transformer = model.load_component("transformer", torch.float32)
        for weight in transformer.parameters():
            weight.copy_(weight.to(dtype))
        pair = kit.to_device(
            build_random_pair(ARCHITECTURES["miniwan"], ClipSpec(5, 32, 32, 8), 3, 0)
        )
        policy = psdpo_min.Policy(psdpo_min.Config(), transformer, init)
        return policy(pair.latents, pair.sigma, pair.text)

    expected = predict(pretrained, lora_files.load_lora(out / "lora.safetensors", pretrained))
    actual = predict(wan.PretrainedWan("miniwan", path), {})
    base = predict(pretrained, {})
    rounding = (predict(pretrained, {}, torch.float16) - base).norm()  # Of fp16, with no LoRA.
    assert (actual - expected).norm() < 1.5 * rounding < 0.25 * (base - expected).norm()
    path.write_text("edited")
    with pytest.raises(SystemExit, match="not created by psdpo"):
        run_command(psdpo_min, *command[command.index("--merge-lora") :])


def test_merging_into_fp32_weights_keeps_a_small_update():
    """An update of 0.1% is under bf16's spacing, so fusing into bf16 weights drops half of it."""
    generator = torch.Generator().manual_seed(0)
    weight, a, b = (torch.randn(x, generator=generator) for x in ((512, 512), (8, 512), (512, 8)))
    b *= 1e-3 * weight.norm() / (b @ a).norm()

    def measure_kept_fraction(stored_dtype, merged_dtype):
        base = weight.to(stored_dtype)
        adapter = {"x.lora_A.weight": a, "x.lora_B.weight": b}
        merged = kit.model.merge_lora({"x.weight": base}, adapter, merged_dtype)["x.weight"]
        return ((merged.float() - base.float()) * (b @ a)).sum() / (b @ a).square().sum()

    assert measure_kept_fraction(torch.bfloat16, torch.bfloat16) < 0.6
    assert measure_kept_fraction(torch.float32, torch.float16) == pytest.approx(1, abs=0.01)


# Resuming -----------------------------------------------------------------------------------------


@pytest.mark.parametrize("failing", [1, 2, 3, 4, 5, 6, 7, 9])
def test_resume_after_full_disk_is_exact(pairs, tmp_path, uninterrupted, monkeypatch, failing):
    options, calls = ("--steps", 12, "--switch-step", 2, "--save-every", 6), iter(range(99))

    def fsync(_):
        if next(calls) == failing:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", fsync)
    with pytest.raises(SystemExit, match=r"could not write.*No space left"):
        run_training(pairs, tmp_path, *options)
    assert not list(tmp_path.glob(".*.partial"))
    for log in tmp_path.glob("metrics.jsonl"):
        log.write_text(log.read_text() + '{"step": 99, "lo')
    assert drop_timings(run_training(pairs, tmp_path, *options)) == drop_timings(uninterrupted[0])
    torch.testing.assert_close(load_run_lora(tmp_path), uninterrupted[1], atol=0, rtol=0)


def test_checkpoint_is_saved_by_interval(pairs, tmp_path, uninterrupted, monkeypatch, capsys):
    options = "--steps", 12, "--switch-step", 2
    calls, step = iter(range(99)), psdpo_min.train_step

    def fail_at_step_6(*args):
        if next(calls) == 5:
            raise MemoryError
        return step(*args)

    monkeypatch.setattr(psdpo_min, "SAVE_INTERVAL", 0)
    monkeypatch.setattr(psdpo_min, "train_step", fail_at_step_6)
    with pytest.raises(SystemExit, match="out of memory"):
        run_training(pairs, tmp_path, *options)
    assert [path.name for path in tmp_path.glob("*lora*")] == ["lora.safetensors"]
    assert drop_timings(run_training(pairs, tmp_path, *options)) == drop_timings(uninterrupted[0])
    assert "Resuming after step 5." in capsys.readouterr().out
    torch.testing.assert_close(load_run_lora(tmp_path), uninterrupted[1], atol=0, rtol=0)


def test_extended_run_keeps_switch_step(pairs, tmp_path, uninterrupted, capsys):
    run_training(pairs, tmp_path)
    assert drop_timings(run_training(pairs, tmp_path, "--steps", 12)) == drop_timings(
        uninterrupted[0]
    )
    assert len(run_training(pairs, tmp_path)) == 12
    assert "has finished its 12 steps" in capsys.readouterr().out


def test_changed_settings_and_data_are_rejected(own_pairs, tmp_path):
    run_training(own_pairs, out := tmp_path / "run")
    before = (out / "config.json").read_bytes()
    with pytest.raises(
        SystemExit, match=r"(?s)--tau was 0.1 and is now 0.3.*--frames was 17 and is now 9"
    ):
        run_training(own_pairs, out, "--tau", 0.3, "--frames", 9)
    shutil.copy(own_pairs.with_name("1-true.mp4"), own_pairs.with_name("0-true.mp4"))
    with pytest.raises(SystemExit, match="--data differs"):
        run_training(own_pairs, out, "--steps", 8)
    assert (out / "config.json").read_bytes() == before
    (out / "checkpoint.safetensors").unlink()
    with pytest.raises(SystemExit, match="holds a LoRA"):
        run_training(own_pairs, out)


def test_corrupt_cache_entry_and_replaced_video_are_encoded_again(own_pairs, tmp_path):
    first = drop_timings(run_training(own_pairs, tmp_path / "a"))
    for entry in own_pairs.parent.rglob("*.safetensors"):
        entry.write_bytes(entry.read_bytes()[:-1])
    assert drop_timings(run_training(own_pairs, tmp_path / "b")) == first
    shutil.copy(own_pairs.with_name("1-true.mp4"), own_pairs.with_name("0-true.mp4"))
    assert drop_timings(run_training(own_pairs, tmp_path / "c"))[0] != first[0]


def test_output_directory_is_locked(pairs, tmp_path):
    with storage.lock_directory(tmp_path), pytest.raises(SystemExit, match="another command"):
        run_training(pairs, tmp_path)


@pytest.mark.parametrize(
    "process_count, batch_size, backend", [(3, 2, "--no-fast"), (2, 3, "--fast")]
)
def test_any_process_count_gives_single_process_result(
    own_pairs, held_out, tmp_path, process_count, batch_size, backend
):
    options = "--steps", 12, "--switch-step", 2, "--val-data", held_out, "--batch-size", batch_size
    options += "--lr", 0.005, "--beta", 1000  # The losses must move far from log 2.
    args = build_train_args(own_pairs, tmp_path / "many", *options, backend)
    run_distributed(process_count, "psdpo_min", *args)
    run_training(own_pairs, tmp_path / "one", *options)
    runs = tmp_path / "many", tmp_path / "one"
    for log, names in (
        ("metrics", ("loss", "weight", "grad_norm")),
        ("validation", ("loss", "rows")),
    ):
        actual, expected = (storage.read_log(run / f"{log}.jsonl") for run in runs)
        assert max(map(abs, get_column(expected, "margin"))) > 0.05
        for name in names:
            assert get_column(actual, name) == pytest.approx(get_column(expected, name), rel=2e-3)
    # AdamW turns a gradient that is all rounding into a full step, so compare in the norm.
    actual, expected = (flatten_lora_b(load_run_lora(run)) for run in runs)
    assert (actual - expected).norm() < 0.01 * expected.norm()


# Bad input ----------------------------------------------------------------------------------------


def test_invalid_rows_are_listed_together(own_pairs, tmp_path, no_model):
    def corrupt_rows(rows):
        rows[0]["chosen"] = "absent.mp4"
        del rows[2]["sem_chosen"]
        rows[3]["sem_rejected"] = math.nan
        rows[5]["prompt"] = " "

    edit_manifest(own_pairs, corrupt_rows)
    causes = "row 1: no such.*absent.*row 3.*pce_min.py score.*row 4.*finite.*row 6: prompt"
    with pytest.raises(SystemExit, match=f"(?s)pairs.jsonl.*{causes}"):
        run_training(own_pairs, tmp_path / "run")


def test_corrupt_videos_are_listed_together(own_pairs, tmp_path, no_model):
    (own_pairs.parent / "1-true.mp4").write_bytes(b"")
    (own_pairs.parent / "4-reversed.mp4").write_bytes(b"not a video" * 99)
    with pytest.raises(SystemExit, match=r"(?s)row 2: .*1-true.mp4.*row 5: .*4-reversed.mp4"):
        run_training(own_pairs, tmp_path / "run")


@pytest.mark.parametrize(
    "change, options, message",
    [
        ({"sem_chosen": 27, "sem_rejected": 25}, "", "not cosines"),
        ({"sem_chosen": 0.1}, "", "no pair with ΔS ≥ 0"),
        ({}, "--height 50", "--height=50 .* is 48"),
        ({}, "--frames 16", "--frames=16 .* is 17"),
        ({}, "--tau 0", "--tau=0.0 must be positive"),
        ({}, "--sft-weight -1", "--sft-weight=-1.0 must not be negative"),
        ({}, "--sft-weight 0.2 --objective sft", "--sft-weight is for pairs"),
        ({}, "--warmup-steps -1", "--warmup-steps=-1 must not be negative"),
        ({}, "--beta nan", "--beta=nan must be positive"),
        ({}, "--init-lora absent.safetensors", "no such LoRA"),
    ],
)
def test_invalid_settings_are_rejected(own_pairs, tmp_path, no_model, change, options, message):
    edit_manifest(own_pairs, lambda rows: [row.update(change) for row in rows])
    with pytest.raises(SystemExit, match=message):
        run_training(own_pairs, tmp_path / "run", *options.split())


def test_non_finite_gradient_is_not_applied(pairs, tmp_path, monkeypatch):
    objective, policies = psdpo_min.objective, []

    def add_nan_gradient(cfg, learner, batch):
        metrics = objective(cfg, learner, batch)
        policies.append(learner.policy)
        if len(policies) == 3:
            metrics["loss"].register_hook(lambda gradient: gradient * math.nan)
        return metrics

    monkeypatch.setattr(psdpo_min, "objective", add_nan_gradient)
    with pytest.raises(SystemExit, match=r"step 3 \(pairs.jsonl, row \d.*non-finite"):
        run_training(pairs, tmp_path, "--save-every", 1)
    assert all(weight.isfinite().all() for weight in policies[0].weights.values())
    assert len(list(tmp_path.glob("lora-*"))) == 2


def test_out_of_memory_error_names_options(pairs, tmp_path, monkeypatch):
    monkeypatch.setattr(psdpo_min, "objective", lambda *_: torch.empty(2**50))
    with pytest.raises(SystemExit, match=r"out of memory.*--recompute"):
        run_training(pairs, tmp_path)
