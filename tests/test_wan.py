"""Wan's conventions, each checked against diffusers' own pipeline."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import build_sampler, run_training
from diffusers import AutoencoderKLWan, WanImageToVideoPipeline, WanPipeline
from PIL import Image

import psdpo_min
from experiments.architectures import (
    ARCHITECTURES,
    build_random_transformer,
    write_empty_checkpoint,
)
from miniwan import world
from psdpo_kit import cost, wan
from psdpo_kit.core import hub, manifest, provenance, storage, video
from psdpo_kit.core.errors import UserError
from psdpo_kit.core.video import ClipSpec
from psdpo_kit.wan import cache, sampling
from psdpo_min import Policy

SIZE = {"height": 32, "width": 32, "num_frames": 17}
CLIP = ClipSpec(17, 32, 32, 8)


@pytest.fixture(scope="module")
def pipeline(pretrained):
    return WanPipeline.from_pretrained(pretrained.directory)


@pytest.fixture(scope="module")
def video_path(pairs):
    return manifest.read_manifest(pairs, manifest.PAIRS)[0].videos[0]


@pytest.fixture(scope="module")
def latents(pretrained, video_path, tmp_path_factory):
    """The cached latents of that video, (1, C, T, H, W)."""
    store = cache.TensorCache(tmp_path_factory.mktemp("cache"))
    source = cache.VideoSource(video_path, provenance.hash_file(video_path), CLIP)
    return store[store.encode_videos(pretrained, [source])[source]][None]


def record_transformer_calls(pipeline, prompt, **options):
    calls = []
    hook = pipeline.transformer.register_forward_hook(
        lambda _, args, inputs, output: calls.append(SimpleNamespace(**inputs, output=output[0])),
        with_kwargs=True,
    )
    result = pipeline(prompt, guidance_scale=1, output_type="latent", **SIZE, **options).frames
    hook.remove()
    return calls, result


@pytest.mark.parametrize(
    "prompt", ["a small red ball", "  a &amp;amp;\n ＲＥＤ  ball", "red " * 600]
)
def test_text_embeddings_match_pipeline(pretrained, pipeline, prompt):
    (call,), _ = record_transformer_calls(pipeline, prompt, num_inference_steps=1)
    actual = pretrained.load_text_encoder(torch.float32)([prompt])[0]
    torch.testing.assert_close(wan.pad_text(actual)[None], call.encoder_hidden_states)


def test_latents_match_pipeline(pipeline, video_path, latents):
    """The image pipeline is the one that encodes: a first frame, then grey."""
    frames = video.read_video(video_path, CLIP)
    encoder = WanImageToVideoPipeline(**pipeline.components)
    image = encoder.video_processor.preprocess(Image.fromarray(frames[0]))
    condition = encoder.prepare_latents(image, 1, 8, dtype=torch.float32, **SIZE)[1][:, 4:]
    torch.testing.assert_close(latents[:, :, 0], condition[:, :, 0], atol=1e-4, rtol=0)


def test_pipeline_decodes_latents_to_vae_round_trip(pipeline, video_path, latents):
    def replace_latents(_, step, timestep, tensors):
        return {"latents": latents}

    decoded = pipeline(
        "", num_inference_steps=1, callback_on_step_end=replace_latents, **SIZE
    ).frames[0]
    frames = [*map(Image.fromarray, video.read_video(video_path, CLIP))]
    processor = pipeline.video_processor
    direct = pipeline.vae(processor.preprocess_video(frames)).sample.detach()
    assert np.abs(decoded - processor.postprocess_video(direct)[0]).max() < 1e-4


def test_noise_timestep_and_target_match_pipeline(pretrained, pipeline):
    """One sampling step lands on z with velocity = noise - z, so z must have no error here."""
    pipeline.scheduler.set_timesteps(1)
    sigma = pipeline.scheduler.sigmas[:1]
    (call,), z = record_transformer_calls(pipeline, world.TEST_PROMPTS[0], num_inference_steps=1)
    noise = (call.hidden_states - (1 - sigma) * z) / sigma
    batch = psdpo_min.Batch(
        z[:, None], call.encoder_hidden_states, noise[:, None], sigma, torch.zeros(1)
    )
    policy = Policy(psdpo_min.Config(), pretrained.load_component("transformer", torch.float32), {})
    assert psdpo_min.flow_errors(policy, batch).item() < 1e-4  # the pipeline truncates its timestep


def test_noise_levels_match_scheduler(pretrained, pipeline):
    pipeline.scheduler.set_timesteps(4)
    actual = psdpo_min.noise_level(torch.tensor([1, 0.75, 0.5, 0.25, 0]), pretrained.shift)
    torch.testing.assert_close(actual, pipeline.scheduler.sigmas, atol=2e-3, rtol=0)


def test_sampler_matches_pipeline(pretrained, pipeline):
    prompt, settings = (
        world.TEST_PROMPTS[0],
        sampling.resolve_sampling_config(
            sampling.GenerationConfig(height=32, width=32), pretrained, {}
        ),
    )
    text, negative = pretrained.load_text_encoder(torch.float32)([prompt, ""])
    actual = build_sampler(pretrained, settings)([text], negative, [7])
    options = {"num_inference_steps": 10, "guidance_scale": 4, **SIZE}
    stock = pipeline(prompt, generator=torch.Generator().manual_seed(7), **options).frames
    assert np.abs(actual - 255 * stock).max() < 0.6


@pytest.mark.parametrize("name, per_rank", [("1.3B", 1_367_040), ("5B", 2_519_040)])
def test_real_architectures_have_300_lora_layers(name, per_rank, monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_: lambda f: f)  # The meta device has none.
    with torch.device("meta") as meta:
        transformer = build_random_transformer(ARCHITECTURES[name].config, torch.bfloat16, meta)
        policy = Policy(psdpo_min.Config(rank=4), transformer, {})
    assert len(policy.weights) == 2 * 300
    assert sum(weight.numel() for weight in policy.weights.values()) == 4 * per_rank
    assert {weight.dtype for weight in policy.weights.values()} == {torch.float32}


# The clips are those of the Wan-Video repositories' wan/configs. The numbers of weights are those
# of the models that diffusers' scripts/convert_wan_to_diffusers.py builds.
@pytest.mark.parametrize(
    "name, clip, tokens, weights, vae_weights",
    [
        ("1.3B", (81, 480, 832, 16), 32_760, 1_418_996_800, 126_892_531),
        ("5B", (121, 704, 1280, 24), 27_280, 4_999_787_712, 704_688_668),
        ("14B", (81, 480, 832, 16), 32_760, 14_288_491_584, 126_892_531),
    ],
)
def test_real_configs_give_known_sizes(tmp_path, name, clip, tokens, weights, vae_weights):
    write_empty_checkpoint(name, tmp_path)
    index = storage.read_json(tmp_path / "model_index.json")
    # The 5B's index has these, though it has a single expert.
    extra = {"transformer_2": [None, None], "boundary_ratio": None, "expand_timesteps": True}
    storage.write_json(tmp_path / "model_index.json", index | extra)
    model = wan.PretrainedWan(str(tmp_path))
    assert (model.resolve_clip(psdpo_min.Config()), model.count_tokens(model.native_clip)) == (
        clip,
        tokens,
    )
    assert model.build_meta_transformer().num_parameters() == weights
    assert cost.count_transformer_parameters(model.config) == pytest.approx(weights, rel=0.002)
    assert cost.count_vae_parameters(model) == pytest.approx(vae_weights, rel=0.03)
    assert cost.count_text_encoder_parameters(model) == pytest.approx(5_680_910_336, rel=0.001)


def test_model_with_5b_layout_trains_and_samples(pretrained, pairs, tmp_path):
    """A residual VAE of stride 16, and a pipeline that gives each token its own timestep."""
    parts = WanPipeline.from_pretrained(pretrained.directory).components
    parts["vae"] = AutoencoderKLWan(
        base_dim=8, z_dim=8, num_res_blocks=1, is_residual=True, in_channels=12, out_channels=12,
        patch_size=2, scale_factor_spatial=16, latents_mean=[0.1] * 8, latents_std=[0.5] * 8,
    )  # fmt: skip
    stock = WanPipeline(**parts, expand_timesteps=True)
    stock.save_pretrained(model := tmp_path / "model")
    size = "--model", model, "--height", 64, "--width", 32, "--frames", 9, "--precision", "fp32"
    assert len(run_training(pairs, tmp_path / "run", *size, "--steps", 2)) == 2
    assert storage.read_json(tmp_path / "run/config.json")["fps"] == 24

    large, config = (
        wan.PretrainedWan(str(model)),
        sampling.GenerationConfig(sampling_steps=2, precision="fp32"),
    )
    settings = sampling.resolve_sampling_config(config, large, {}) | {
        "frames": 17,
        "height": 32,
        "width": 32,
    }
    text, negative = large.load_text_encoder(torch.float32)(["a ball", ""])
    actual = build_sampler(large, settings)([text], negative, [1])
    expected = stock(
        "a ball", num_inference_steps=2, generator=torch.Generator().manual_seed(1), **SIZE
    )
    assert np.abs(actual - 255 * expected.frames).max() < 0.6
    wide = settings | {"frames": 1, "width": 320, "tiled_vae": True}
    assert build_sampler(large, wide)([text], negative, [1]).shape == (1, 1, 32, 320, 3)


@pytest.mark.parametrize(
    "file, change, message",
    [
        ("model_index.json", {"boundary_ratio": 0.875}, "two experts"),
        (
            "model_index.json",
            {"transformer_2": ["diffusers", "WanTransformer3DModel"]},
            "two experts",
        ),
        ("model_index.json", {"transformer": ["diffusers", "WanVACETransformer3DModel"]}, "VACE"),
        ("model_index.json", None, "-Diffusers"),
        ("transformer/config.json", {"in_channels": 36}, "image-to-video"),
        ("transformer/config.json", {"image_dim": 1280}, "image-to-video"),
        ("vae/config.json", {"z_dim": 48}, "another model"),
    ],
)
def test_unsupported_model_is_refused_from_configs(pretrained, tmp_path, file, change, message):
    shutil.copytree(
        pretrained.directory, tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors")
    )
    path = tmp_path / "m" / file
    path.write_text(json.dumps(storage.read_json(path) | change)) if change else path.unlink()
    with pytest.raises(UserError, match=message):
        wan.PretrainedWan(str(tmp_path / "m"))


@pytest.mark.parametrize(
    "defaults",
    [
        {"training": {"out": "/"}},
        {"training": {"tracker": "wandb"}},
        {"sampling": {"lora": "x"}},
        {"clip": {"fps": "8"}},
        {"other": {"lr": 1}},
        {"training": 1},
    ],
)
def test_model_defaults_allow_only_hyperparameters(pretrained, tmp_path, defaults):
    shutil.copytree(
        pretrained.directory, tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors")
    )
    storage.write_json(tmp_path / "m/psdpo.json", defaults)
    with pytest.raises(UserError, match=r"psdpo\.json (may set only hyperparameters|should hold)"):
        psdpo_min.Config(model=tmp_path / "m")


def test_hub_model_downloads_configs_then_weights_of_same_revision(pretrained, monkeypatch):
    downloads = []

    def download(name, revision, allow_patterns):
        downloads.append((name, revision, "transformer/*.safetensors" in allow_patterns))
        return pretrained.directory

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    remote = wan.PretrainedWan("owner/model")
    assert downloads == [("owner/model", None, False)]
    assert remote.digests == pretrained.digests
    assert downloads[1:] == [("owner/model", pretrained.directory.name, True)]


def test_model_digest_changes_with_one_tensor(pretrained, tmp_path):
    transformer = pretrained.load_component("transformer", torch.float32)
    transformer.save_pretrained(tmp_path)
    before = hub.hash_model_directory(tmp_path)
    transformer.blocks[2].attn2.to_v.weight.mul_(1.001)
    transformer.save_pretrained(tmp_path)
    assert hub.hash_model_directory(tmp_path) != before
