"""What a command says that it will cost, and what it does when the GPU is too small."""

import re

import pytest
import torch
from conftest import MINIWAN, build_train_args, run_command, run_training
from torch.utils.flop_counter import FlopCounterMode

import eval_min
import pce_min
import psdpo_min
from experiments.architectures import ARCHITECTURES, VAES, write_empty_checkpoint
from psdpo_kit import cost, wan
from psdpo_kit.core import devices, manifest, storage
from psdpo_kit.core.video import ClipSpec
from psdpo_kit.wan import sampling


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    return {name: write_empty_checkpoint(name, directory / name) for name in ("1.3B", "5B", "14B")}


@pytest.fixture
def gpu(monkeypatch):
    """Pretend that there is a GPU with the given capacity in bytes, or none."""
    return lambda capacity: monkeypatch.setattr(devices, "get_gpu_memory", lambda: capacity)


def read_cost_line(capsys):
    (line,) = re.findall("Cost: .*", capsys.readouterr().out)
    return line


def parse_quantity(line, unit):
    return float(re.search(rf"([\d,.]+) {unit}", line)[1].replace(",", ""))


def test_pair_flop_matches_hand_calculation():
    small, large = ARCHITECTURES["1.3B"].config, ARCHITECTURES["5B"].config
    assert cost.count_forward_flop(small, 32_760) == pytest.approx(283e12, rel=2e-3)
    assert cost.count_row_flop(small, 32_760, ["none"] * 30, 2) == pytest.approx(2300e12, rel=1e-3)
    assert cost.count_row_flop(small, 32_760, ["all"] * 30, 2) == pytest.approx(2865e12, rel=1e-3)
    assert cost.count_row_flop(large, 27_280, ["none"] * 30, 2) == pytest.approx(3937e12, rel=1e-3)


@pytest.mark.parametrize("name", ["1.3B", "5B"])
def test_vae_flop_matches_pytorch_counter(models, name):
    from diffusers import AutoencoderKLWan

    pretrained = wan.PretrainedWan(str(models[name]))
    counts = []
    with torch.device("meta"), torch.no_grad():
        vae = AutoencoderKLWan(**VAES[pretrained.stride])
        for frames in 5, 9:  # The first frame is cheaper, so compare what four more frames add.
            with FlopCounterMode(display=False) as encoding:
                latents = vae.encode(torch.empty(1, 3, frames, 480, 832)).latent_dist.mode()
            with FlopCounterMode(display=False) as decoding:
                vae.decode(latents)
            counts.append([encoding.get_total_flops(), decoding.get_total_flops()])
    for decode in False, True:
        counted = counts[1][decode] - counts[0][decode]
        assert cost.count_vae_flop(pretrained, ClipSpec(4, 480, 832, 16), decode) == pytest.approx(
            counted, rel=0.05
        )


def test_dry_run_needs_no_weights_and_writes_nothing(models, tmp_path, monkeypatch, gpu, capsys):
    def download(name, revision, allow_patterns):
        assert "*.safetensors" not in allow_patterns
        return models["1.3B"]

    gpu(None)
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.chdir(tmp_path)
    scores = {"sem_chosen": 0.2, "sem_rejected": 0.1}
    rows = [{"prompt": f"{n}", "chosen": f"{n}a", "rejected": f"{n}b"} | scores for n in range(100)]
    manifest.write_manifest(tmp_path / "pairs.jsonl", rows)

    run_command(psdpo_min, "--data", "pairs.jsonl", "--fast", "--dry-run")
    line = read_cost_line(capsys)
    assert parse_quantity(line, "TFLOP") == pytest.approx(12_000 * 2420 + 200 * 162, rel=0.02)
    hours = parse_quantity(line, "TFLOP") * 1e12 / cost.RATES["train"] / 3600
    assert parse_quantity(line, "hours") == pytest.approx(hours, rel=0.01)
    assert "one H100" in line and "16 GB GPU" in line
    assert "29 GB for the model" in line
    assert parse_quantity(line, "GB,") == pytest.approx(200 * 0.0084 + 16 * 0.175, rel=0.03)
    for script, videos in (pce_min, 200), (eval_min, 100):
        run_command(script, "generate", "--prompts", "pairs.jsonl", "--out", "out", "--dry-run")
        assert parse_quantity(read_cost_line(capsys), "TFLOP") == pytest.approx(
            videos * 28_574, rel=0.01
        )
    assert [path.name for path in tmp_path.iterdir()] == ["pairs.jsonl"]


def test_real_run_prints_dry_run_cost_and_resumed_run_the_remainder(pairs, tmp_path, capsys):
    psdpo_min.main(build_train_args(pairs, tmp_path, *MINIWAN, "--dry-run"))
    line = read_cost_line(capsys)
    run_training(pairs, tmp_path, *MINIWAN)
    assert read_cost_line(capsys) == line
    remaining = []
    for steps in 1006, 2006:
        psdpo_min.main(build_train_args(pairs, tmp_path, *MINIWAN, "--dry-run", "--steps", steps))
        remaining.append(parse_quantity(read_cost_line(capsys), "TFLOP"))
    assert remaining[1] == pytest.approx(2 * remaining[0], rel=0.01)


@pytest.mark.parametrize(
    "name, card, options, fix",
    [
        ("5B", 24, "", "with --fast or on a 48 GB GPU"),
        ("1.3B", 24, "--fast --recompute none", "with --recompute auto or on a 96 GB GPU"),
        ("14B", 24, "--fast", "fit on an 80 GB GPU"),
        ("5B", 16, "--fast", r"with --frames \d+ or on a 24 GB GPU"),
    ],
)
def test_memory_error_names_options_that_fit(
    models, pairs, tmp_path, gpu, name, card, options, fix
):
    gpu(cost.get_nominal_gpu(card).capacity)
    with pytest.raises(SystemExit, match=fix):
        run_command(
            psdpo_min, "--data", pairs, "--model", models[name], "--dry-run", *options.split()
        )


def test_memory_check_uses_actual_video_length(models, pairs, tmp_path, gpu, no_model, monkeypatch):
    """These videos last two seconds, which fit where the model's own five would not."""
    monkeypatch.setattr("psdpo_kit.core.hub.hash_weights", str)  # These are 20 GB of zeros.
    options = "--data", pairs, "--model", models["5B"], "--out", tmp_path, "--steps", 1
    gpu(cost.get_nominal_gpu(16).capacity)
    with pytest.raises(SystemExit, match="GiB of GPU memory"):
        run_command(psdpo_min, *options)
    gpu(cost.get_nominal_gpu(24).capacity)
    with pytest.raises(pytest.fail.Exception, match="a model was loaded"):
        run_command(psdpo_min, *options)


def test_generation_resumes_on_another_gpu(tmp_path, gpu, monkeypatch, capsys):
    tiles, sampler = [], sampling.Sampler.__init__
    monkeypatch.setattr(
        sampling.Sampler,
        "__init__",
        lambda *args: tiles.append(args[3]["tiled_vae"]) or sampler(*args),
    )
    (prompts := tmp_path / "prompts.txt").write_text("a ball")
    options = "--model", "miniwan", "--frames", 1, "--height", 272, "--width", 512
    options += "--sampling-steps", 1, "--prompts", prompts, "--out", tmp_path / "out"
    for capacity in 80 * cost.GIB, cost.GIB, 80 * cost.GIB:
        gpu(capacity)
        run_command(pce_min, "generate", *options)
        next(tmp_path.glob("out/videos/*.mp4")).unlink()
    assert tiles == [False, True, True]
    assert "The remaining videos are decoded in tiles." in capsys.readouterr().out
    assert storage.read_json(tmp_path / "out/generation.json")["tiled_vae"]
    gpu(cost.HEADROOM)
    with pytest.raises(SystemExit, match="would fit on a 16 GB GPU"):
        run_command(pce_min, "generate", *options)


def test_sampling_batch_shrinks_to_fit(models, gpu, monkeypatch):
    monkeypatch.setitem(sampling.TOKENS_PER_PASS, "cpu", sampling.TOKENS_PER_PASS["cuda"])
    pretrained = wan.PretrainedWan(str(models["14B"]))
    config = sampling.GenerationConfig(height=240, width=416, fast=True)
    settings = sampling.resolve_sampling_config(config, pretrained, {})
    batch_sizes = []
    for gib in 80, 32, 31:
        gpu(gib * cost.GIB)
        batch_sizes.append(cost.GenerationPlanner(pretrained, settings, 0).batch_size)
    assert batch_sizes == [4, 2, 1]
