"""Sampling: its options, its fast path, its stored directories, and samples during training."""

import copy
import shutil

import numpy as np
import pytest
import torch
from conftest import (
    MINIWAN,
    ROOT,
    SMALL,
    build_sampler,
    drop_timings,
    flatten_lora_b,
    load_run_lora,
    run_command,
    run_training,
)
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline

import eval_min
import pce_min
from experiments.architectures import build_random_lora
from fast import vae as fast_vae
from fast.sampling import merge_loras
from miniwan import world
from psdpo_kit import wan
from psdpo_kit.core import manifest, provenance, storage, video
from psdpo_kit.core.errors import UserError
from psdpo_kit.train import metrics
from psdpo_kit.wan import cache, generation, lora, sampling

PROMPT = world.TRAIN_PROMPTS[0]


def generate_candidates(directory, *options):
    """Generate one prompt's videos, and return their paths."""
    storage.write_file(prompts := directory / "prompts.txt", PROMPT)
    run_command(pce_min, "generate", "--prompts", prompts, "--out", directory, *options)
    (row,) = manifest.read_manifest(directory / "candidates.jsonl", manifest.CANDIDATES)
    return row.videos


def test_shift_matches_scheduler(pretrained):
    pipeline = WanPipeline.from_pretrained(pretrained.directory)
    pipeline.scheduler = UniPCMultistepScheduler.from_config(
        pipeline.scheduler.config, flow_shift=1
    )
    options = {"num_inference_steps": 3, "guidance_scale": 4, "height": 32, "width": 32}
    generator = torch.Generator().manual_seed(1)
    stock = 255 * pipeline(PROMPT, generator=generator, num_frames=17, **options).frames
    text, negative = pretrained.load_text_encoder(torch.float32)([PROMPT, ""])
    differences = []
    for shift in 1.0, None:
        config = sampling.GenerationConfig(sampling_steps=3, shift=shift, height=32, width=32)
        actual = build_sampler(
            pretrained, sampling.resolve_sampling_config(config, pretrained, {})
        )([text], negative, [1])
        differences.append(np.abs(actual - stock).max())
    assert differences[0] < 0.6 and differences[1] > 20


def test_trainer_shift_moves_noise_levels(pretrained, pairs, tmp_path):
    logs = (
        run_training(pairs, tmp_path / str(shift), *MINIWAN, "--steps", 1, "--shift", shift)
        for shift in (None, pretrained.shift, 1)
    )
    default, same, other = map(drop_timings, logs)
    assert default == same != other
    with pytest.raises(SystemExit, match=r"--shift was None and is now 2\.0"):
        run_training(pairs, tmp_path / "None", *MINIWAN, "--shift", 2)


def test_negative_prompt_is_wans_unless_directory_began_without(tmp_path):
    model = shutil.copytree(ROOT / "tests/format_1/model", tmp_path / "model")
    (model / "psdpo.json").unlink()
    options = "--model", model, *SMALL, "--frames", 1, "--sampling-steps", 1

    def get_negative_prompt(name, *more):
        generate_candidates(tmp_path / name, *options, *more)[0].unlink()
        return generation.read_generation_record(tmp_path / name)["negative_prompt"]

    assert (
        get_negative_prompt("new")
        == get_negative_prompt("new")
        == sampling.WAN_NEGATIVE["negative_prompt"]
    )
    assert (
        get_negative_prompt("begun", "--negative-prompt", "") == get_negative_prompt("begun") == ""
    )


@pytest.mark.parametrize("backend", ["--no-fast", "--fast"])
def test_training_samples_show_each_lora_and_do_not_change_it(pairs, tmp_path, backend, capsys):
    storage.write_file(prompts := tmp_path / "prompts.txt", "\n".join(world.TEST_PROMPTS[:2]))
    options = *MINIWAN, "--steps", 4, "--batch-size", 2, "--save-every", 2, "--lr", 0.01, backend
    run_training(pairs, tmp_path / "without", *options)
    out = tmp_path / "with"
    run_training(pairs, out, *options, "--sample-prompts", prompts, "--tracker", "tensorboard")
    # Attention's backward pass on a GPU sums in no fixed order, and AdamW magnifies that.
    tolerance = 1e-2 if torch.cuda.is_available() else 0
    actual, expected = (flatten_lora_b(load_run_lora(x)) for x in (out, tmp_path / "without"))
    assert (actual - expected).norm() <= tolerance * expected.norm()

    directories = sorted(out.glob("samples/*"))
    assert [x.name for x in directories] == ["step-000000", "step-000002", "step-000004"]
    options = *MINIWAN, "--lora", out / "lora-000002.safetensors", "--out", tmp_path / "g"
    run_command(pce_min, "generate", "--prompts", prompts, *options)
    name = next(directories[0].glob("videos/*")).name
    clip = video.ClipSpec(17, 64, 64, 8)
    later = video.read_video(tmp_path / "g/videos" / name, clip).astype(int)
    differences = [
        np.abs(video.read_video(f / "videos" / name, clip) - later).mean() for f in directories
    ]
    assert differences[1] < 0.3 * min(differences[0], differences[2])

    run_command(
        eval_min, "compare", directories[0], directories[2], "--out", tmp_path / "report.html"
    )
    assert name in (tmp_path / "report.html").read_text()
    assert sum(path.stat().st_size for path in out.glob("tensorboard/*")) > 50_000


def resolve_small(pretrained, **options):
    config = sampling.GenerationConfig(height=32, width=32, **options)
    return sampling.resolve_sampling_config(config, pretrained, {})


def test_guidance_reuse_applies_last_difference_and_saves_passes(pretrained):
    text, negative = pretrained.load_text_encoder(torch.float32)([PROMPT, ""])
    sampler = build_sampler(
        pretrained, resolve_small(pretrained, sampling_steps=4, guidance_reuse=0.5)
    )
    outputs, velocities, step = [], [], sampler.scheduler.step
    sampler.transformers["transformer"].register_forward_hook(
        lambda *a: outputs.append(a[2].sample)
    )
    sampler.scheduler.step = lambda velocity, *a: velocities.append(velocity) or step(velocity, *a)
    sampler([text], negative, [0])
    assert [len(output) for output in outputs] == [2, 2, 1, 1]  # Both branches share a pass.
    difference = outputs[1][:1] - outputs[1][1:]
    for output, velocity in zip(outputs[2:], velocities[2:], strict=True):
        torch.testing.assert_close(velocity, output + (4 - 1) * difference)


def test_guidance_reuse_is_recorded_and_cannot_change(tmp_path):
    options = "--model", "miniwan", *SMALL, "--sampling-steps", 2
    generate_candidates(tmp_path, *options, "--guidance-reuse", 0.5)
    assert storage.read_json(tmp_path / "generation.json")["guidance_reuse"] == 0.5
    with pytest.raises(SystemExit, match=r"--guidance-reuse was 0\.5 and is now 0\.0"):
        generate_candidates(tmp_path, *options)


@pytest.mark.parametrize("option", ["--count", "--candidates"])
def test_video_count_over_limit_is_refused(tmp_path, option):
    with pytest.raises(SystemExit, match="1,000,000"):
        generate_candidates(tmp_path, "--model", "miniwan", option, 10**9)


def test_larger_prompt_count_begins_with_smaller_one():
    few, many = (generation.draw_prompts(list("abcde"), count, 0) for count in (3, 10))
    assert many[:3] == few and sorted(many) == sorted(2 * "abcde")
    assert generation.draw_prompts(list("abcde"), 10, 1) != many


def test_invalid_size_error_names_valid_value(pretrained):
    with pytest.raises(UserError, match=r"--height=50 must be a multiple of 16.*value is 48"):
        pretrained.resolve_clip(sampling.GenerationConfig(height=50))
    large = copy.copy(pretrained)
    large.stride, large.native_clip = 16, wan.NATIVE_CLIPS[16]
    with pytest.raises(UserError, match="made for 704x1280"):
        large.resolve_clip(sampling.GenerationConfig(height=240))


def test_merged_lora_survives_bf16_where_nearest_rounding_erases_it(pretrained):
    def flatten_weights(model):
        layers = (x for name, x in model.blocks.named_modules() if name.endswith("to_q"))
        return torch.cat([layer.weight.float().flatten().cpu() for layer in layers])

    base = flatten_weights(pretrained.load_component("transformer", torch.bfloat16))
    merged = {}
    for dtype in torch.float32, torch.bfloat16:
        model = pretrained.load_component("transformer", torch.bfloat16).to(dtype)
        lora.attach_lora(model, build_random_lora(model, rank=8, scale=1 / 300))
        merge_loras(model)
        assert not any("lora" in name for name, _ in model.named_parameters())
        merged[dtype] = flatten_weights(model)
    update = merged[torch.float32] - base

    def measure_retention(weights):
        return ((weights - base) @ update / update.square().sum()).item()

    assert measure_retention(merged[torch.float32].bfloat16().float()) < 0.6
    # The projection of the rounding noise has a standard deviation of about 0.01.
    assert measure_retention(merged[torch.bfloat16]) == pytest.approx(1, abs=0.04)


@pytest.mark.parametrize("is_residual", [False, True])
@torch.no_grad()
def test_fast_vae_matches_diffusers(monkeypatch, is_residual):
    monkeypatch.setattr(fast_vae, "MIN_CHANNELS", 0)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)  # gpu-check compiles it.
    torch.manual_seed(0)
    plain = AutoencoderKLWan(base_dim=8, z_dim=4, num_res_blocks=1, is_residual=is_residual)
    for weight in plain.parameters():
        weight.add_(torch.randn_like(weight) / 20)  # No norm's gain stays 1.
    fast_vae.accelerate_vae(fast := copy.deepcopy(plain))
    pixels = torch.randn(2, 3, 13, 24, 40)
    latents = plain.encode(pixels).latent_dist.mode()
    torch.testing.assert_close(fast.encode(pixels).latent_dist.mode(), latents, atol=1e-4, rtol=0)
    for vae in (plain, fast) if is_residual else ():
        vae.enable_tiling(16, 16, 8, 8)
    expected = plain.decode(latents).sample
    torch.testing.assert_close(fast.decode(latents).sample, expected, atol=1e-4, rtol=0)


def test_format_2_videos_and_latents_are_reused(tmp_path, monkeypatch, capsys):
    """Release 0.2.0 wrote these files: two videos, and their cached latents."""
    shutil.copytree(ROOT / "tests/format_2/generation", tmp_path, dirs_exist_ok=True)
    model = ROOT / "tests/format_1/model"
    stored = {path: path.read_bytes() for path in tmp_path.glob("videos/*.mp4")}
    generate_candidates(
        tmp_path, "--model", model, "--frames", 5, "--sampling-steps", 2, "--candidates", 3
    )
    assert len(list(tmp_path.glob("videos/*.mp4"))) == 3 and len(stored) == 2
    assert stored == {path: path.read_bytes() for path in stored}

    monkeypatch.setattr(wan.PretrainedWan, "load_component", lambda *_: pytest.fail("re-encoded"))
    pretrained = wan.PretrainedWan(str(model))
    clip = pretrained.native_clip._replace(frames=5, fps=8.0)
    sources = [cache.VideoSource(path, provenance.hash_file(path), clip) for path in stored]
    cache.TensorCache(tmp_path / cache.CACHE_NAME).encode_videos(pretrained, sources)
    assert "Reusing 2 of 2 encoded videos" in capsys.readouterr().out


def test_encoder_version_golden(pretrained):
    """If this fails, stored latents or embeddings are stale: raise cache.ENCODER_VERSION."""
    frames = torch.arange(5 * 16 * 16 * 3).mul(7).remainder(256).byte().view(1, 5, 16, 16, 3)
    latents = pretrained.load_video_encoder()(frames)
    (text,) = pretrained.load_text_encoder(torch.float32)(["a small red ball"])
    summary = [float(x) for t in (latents, text) for x in (t.std(), t.flatten()[::3].mean())]
    assert (cache.ENCODER_VERSION, summary) == (
        1,
        pytest.approx([1.8472, -0.6473, 1.0007, -0.145], abs=2e-3),
    )


def test_processes_agree_on_smallest_batch_and_on_tiling(tmp_path, monkeypatch):
    """Another process, whose GPU has less free memory, answers each gather with 1, or True."""
    batch_sizes, denoise = [], sampling.Sampler.denoise
    monkeypatch.setattr(
        sampling.Sampler, "denoise", lambda *a: batch_sizes.append(len(a[1])) or denoise(*a)
    )
    monkeypatch.setattr(generation.distributed, "all_gather_items", lambda items: [*items, 1])
    generate_candidates(tmp_path, "--model", "miniwan", *SMALL, "--sampling-steps", 1)
    assert batch_sizes == [1, 1] and generation.read_generation_record(tmp_path)["tiled_vae"]


def test_interrupted_samples_of_last_step_are_generated(pairs, tmp_path, monkeypatch, capsys):
    storage.write_file(prompts := tmp_path / "prompts.txt", PROMPT)
    options = "--steps", 1, "--sample-prompts", prompts
    write_samples = metrics.write_samples

    def interrupt_last_step(run, step, *args):
        if step:
            raise KeyboardInterrupt
        return write_samples(run, step, *args)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="Stopped"):
        patch.setattr(metrics, "write_samples", interrupt_last_step)
        run_training(pairs, tmp_path / "run", *options)
    for is_finished in False, True:
        assert len(run_training(pairs, tmp_path / "run", *options)) == 1
        assert ("has finished" in capsys.readouterr().out) == is_finished
        assert len(list(tmp_path.glob("run/samples/step-000001/videos/*.mp4"))) == 1


def test_names_that_differ_in_case_need_a_case_sensitive_file_system(tmp_path):
    requests = [generation.GenerationRequest(x, 0, tmp_path / f"{x}.mp4") for x in "aA"]
    with storage.lock_directory(tmp_path):
        (tmp_path / storage.LOCK_NAME.upper()).touch()  # As such a file system would report.
        with pytest.raises(UserError, match="differ only in case"):
            generation.read_resume_settings(tmp_path, requests)
