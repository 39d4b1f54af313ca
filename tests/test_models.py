"""Single-file transformers, models with two experts, and how a wrong --model is refused."""

import json
import shutil

import numpy as np
import pytest
import torch
from conftest import MINIWAN, SMALL, drop_timings, run_command, run_training
from diffusers import WanPipeline
from safetensors.torch import save_file

import eval_min
import pce_min
import psdpo_min
from experiments.architectures import build_random_lora
from fast.sampling import accelerate_sampler
from psdpo_kit import wan
from psdpo_kit.core import storage, video
from psdpo_kit.core.errors import UserError
from psdpo_kit.wan import generation, lora, sampling

PROMPT = "a small red ball"
WAN_NAMES = {
    "attn1.": "self_attn.", "attn2.": "cross_attn.", "to_out.0": "o", ".to_": ".",
    "ffn.net.0.proj": "ffn.0", "ffn.net.2": "ffn.2", ".norm2.": ".norm3.",
    "condition_embedder.text_embedder.linear_1": "text_embedding.0",
    "condition_embedder.text_embedder.linear_2": "text_embedding.2",
    "condition_embedder.time_embedder.linear_1": "time_embedding.0",
    "condition_embedder.time_embedder.linear_2": "time_embedding.2",
    "condition_embedder.time_proj": "time_projection.1", "proj_out": "head.head",
    ".scale_shift_table": ".modulation", "scale_shift_table": "head.modulation",
}  # fmt: skip


def rename_to_wan(weights, prefix=""):
    renamed = {}
    for name, weight in weights.items():
        for old, new in WAN_NAMES.items():
            name = name.replace(old, new)
        renamed[prefix + name] = weight
    return renamed


@pytest.fixture(scope="module")
def other_weights(pretrained):
    weights = pretrained.load_component("transformer", torch.float32).state_dict()
    return {name: 0.9 * weight for name, weight in weights.items()}


@pytest.fixture(scope="module")
def two_experts(pretrained, other_weights, tmp_path_factory):
    directory = shutil.copytree(pretrained.directory, tmp_path_factory.mktemp("two") / "model")
    shutil.copytree(directory / "transformer", directory / "transformer_2")
    save_file(other_weights, directory / "transformer_2/diffusion_pytorch_model.safetensors")
    index = storage.read_json(directory / "model_index.json")
    index |= {"transformer_2": index["transformer"], "boundary_ratio": 0.875}
    storage.write_json(directory / "model_index.json", index)
    return directory


@pytest.mark.parametrize("prefix", [None, "", "diffusion_model.", "model.diffusion_model."])
def test_single_file_loads_like_directory(two_experts, other_weights, tmp_path, prefix):
    weights = other_weights if prefix is None else rename_to_wan(other_weights, prefix)
    if prefix == "model.diffusion_model.":  # An all-in-one checkpoint.
        weights |= {"vae.conv1.weight": torch.ones(1), "text_encoders.scale": torch.ones(1)}
    save_file(weights, path := tmp_path / "single.safetensors")
    actual = wan.PretrainedWan("miniwan", path).load_component("transformer", torch.bfloat16)
    directory = wan.PretrainedWan(str(two_experts), expert="low").load_component(
        "transformer", torch.bfloat16
    )
    torch.testing.assert_close(actual.state_dict(), directory.state_dict(), atol=0, rtol=0)
    assert [x.dtype for x in actual.buffers()] == [x.dtype for x in directory.buffers()]
    assert not actual.training and not any(x.requires_grad for x in actual.parameters())


def test_run_is_tied_to_single_file_contents(pretrained, other_weights, pairs, tmp_path):
    save_file(rename_to_wan(other_weights), path := tmp_path / "single.safetensors")
    model = shutil.copytree(pretrained.directory, tmp_path / "model")
    weights = model / "transformer/diffusion_pytorch_model.safetensors"
    weights.unlink()
    single = run_training(
        pairs, tmp_path / "a", "--steps", 1, "--model", model, "--transformer", path
    )
    save_file(other_weights, weights)
    assert drop_timings(single) == drop_timings(
        run_training(pairs, tmp_path / "b", "--steps", 1, "--model", model)
    )
    with pytest.raises(SystemExit, match="--model has different contents"):
        run_training(pairs, tmp_path / "a", *MINIWAN, "--steps", 2)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"blocks.0.self_attn.q.scale_weight": torch.ones(1)}, "scaled fp8"),
        ({"blocks.0.self_attn.q.lora_A.weight": torch.ones(1)}, "is a LoRA"),
        ({"blocks.0.cross_attn.k_img.weight": torch.ones(1)}, "it has blocks.0.attn2.add_k_proj"),
        ({"head.head.bias": torch.ones(1)}, r"proj_out.bias is \[1\], and not \[32\]"),
        ({"head.head.bias": None}, "it lacks proj_out.bias"),
    ],
)
def test_mismatched_single_file_is_refused(other_weights, tmp_path, change, message):
    weights = rename_to_wan(other_weights) | change
    save_file({k: v for k, v in weights.items() if v is not None}, tmp_path / "x.safetensors")
    with pytest.raises(UserError, match=message):
        wan.PretrainedWan("miniwan", tmp_path / "x.safetensors")


def test_gguf_file_is_refused_by_name(tmp_path):
    (path := tmp_path / "wan-Q4_K_M.gguf").write_bytes(b"GGUF" + bytes(20))
    with pytest.raises(UserError, match=r"is a GGUF file\. Use the bf16 or fp16"):
        wan.PretrainedWan("miniwan", path)


def test_two_expert_model_uses_wan_settings_unless_begun_with_earlier_ones(two_experts, tmp_path):
    model = shutil.copytree(two_experts, tmp_path / "model")
    (model / "psdpo.json").unlink()
    storage.write_file(prompts := tmp_path / "prompts.txt", PROMPT)
    options = "generate", "--prompts", prompts, "--model", model, *SMALL, "--frames", 1
    names = "sampling_steps", "shift", "guidance", "guidance_low"

    def generate():
        run_command(pce_min, *options, "--precision", "fp32", "--out", tmp_path / "out")
        next(tmp_path.glob("out/videos/*.mp4")).unlink()
        record = generation.read_generation_record(tmp_path / "out")
        return record, [record[name] for name in names]

    record, values = generate()
    assert values == [40, 12, 4, 3]
    del record["guidance_low"], record["guidance_reuse"]
    format_2 = {"format": 1, "sampling_steps": 50, "shift": None, "guidance": 5.0}
    storage.write_json(tmp_path / "out/generation.json", record | format_2)
    assert generate()[1] == generate()[1] == [50, None, 5, None]


def test_lora_for_another_base_model_is_refused(pretrained, tmp_path):
    state_dict = build_random_lora(pretrained.build_meta_transformer(), rank=1)
    header = {"base_model": "Wan-AI/Wan2.1-T2V-14B-Diffusers"}
    storage.write_file(
        path := tmp_path / "lora.safetensors", lora.serialize_lora(state_dict, header)
    )
    with pytest.raises(UserError, match=r"Wan2\.1-T2V-14B"):
        sampling.load_loras(sampling.GenerationConfig("miniwan", path), pretrained)


def test_file_or_mistyped_directory_is_not_downloaded(pairs, tmp_path):
    with pytest.raises(UserError, match=r"is a file\. Pass it as --transformer"):
        wan.PretrainedWan(str(pairs))
    for name in tmp_path / "absent", "./absent", "models/wan/absent":
        with pytest.raises(UserError, match=r"^no such directory: \S+absent\.$"):
            wan.PretrainedWan(str(name))
    with pytest.raises(UserError, match="The supported models are Wan-AI"):
        wan.PretrainedWan(str(tmp_path))


def test_experts_train_in_their_ranges_and_sample_like_diffusers(
    two_experts, pairs, tmp_path, monkeypatch
):
    with pytest.raises(SystemExit, match=r"two experts.*--expert high"):
        run_training(pairs, tmp_path / "neither", "--model", two_experts)
    sigmas, objective = [], psdpo_min.objective
    monkeypatch.setattr(
        psdpo_min, "objective", lambda *a: sigmas.append(a[2].sigma) or objective(*a)
    )
    stock = WanPipeline.from_pretrained(two_experts)
    stock.scheduler = stock.scheduler.from_config(stock.scheduler.config, flow_shift=12)
    loras = {}
    for expert, (low, high) in {"high": (0.875, 1), "low": (0, 0.875)}.items():
        options = "--model", two_experts, "--expert", expert, "--steps", 2, "--batch-size", 16
        run_training(pairs, tmp_path / expert, *options)
        drawn = torch.cat(sigmas[-2:])
        assert low <= drawn.min() < (low + high) / 2 < drawn.max() <= high
        loras[expert] = tmp_path / expert / "lora.safetensors"
        stock.load_lora_weights(loras[expert], expert, load_into_transformer_2=expert == "low")

    storage.write_file(prompts := tmp_path / "prompts.txt", PROMPT)
    options = "generate", "--prompts", prompts, "--model", two_experts, *SMALL, "--guidance-low", 2
    both = "--lora", loras["high"], "--lora-low", loras["low"]
    written, write = {}, video.write_video
    monkeypatch.setattr(video, "write_video", lambda *a: written.update([a[:2]]) or write(*a))
    run_command(pce_min, *options, *both, "--out", tmp_path / "c")
    request = generation.build_requests([PROMPT], 1, 0, tmp_path / "c/videos")[0]

    def measure_difference():
        settings = {"num_inference_steps": 10, "guidance_scale": 4, "guidance_scale_2": 2}
        generator = torch.Generator().manual_seed(request.seed)
        expected = stock(
            PROMPT, height=32, width=32, num_frames=17, generator=generator, **settings
        )
        return np.abs(written[request.path] - 255 * expected.frames[0]).max()

    assert measure_difference() < 0.6  # Written frames are rounded to whole levels.
    stock.transformer_2.disable_adapters()
    assert measure_difference() > 2
    with pytest.raises(SystemExit, match="--lora-low was given and is now omitted"):
        run_command(pce_min, *options, *both[:2], "--out", tmp_path / "c")
    with pytest.raises(SystemExit, match="for the low-noise expert, and not for the high-noise"):
        run_command(pce_min, *options, "--lora", loras["low"], "--out", tmp_path / "d")


def test_fast_sampling_accelerates_both_experts(two_experts, traced_only):
    two = wan.PretrainedWan(str(two_experts))
    settings = sampling.resolve_sampling_config(
        sampling.GenerationConfig(sampling_steps=3, height=32, width=32), two, {}
    )
    text, negative = two.load_text_encoder(torch.float32)([PROMPT, ""])
    samplers = [
        sampling.Sampler(two, sampling.load_transformers(two, {}, "fp32"), settings, accelerate)
        for accelerate in (None, accelerate_sampler)
    ]
    plain, fast = (sampler([text], negative, [1])[0].astype(int) for sampler in samplers)
    assert np.abs(plain - fast).max() <= 1
    assert samplers[1].transformers["transformer_2"].forward.texts


@pytest.mark.parametrize("script", [pce_min, eval_min])
def test_repeated_lora_option_is_refused(script):
    with pytest.raises(SystemExit, match="--lora is given more than once"):
        run_command(script, "generate", "--lora", "a", "--lora=b")
    with pytest.raises(SystemExit, match="--init-lora is given more than once"):
        run_command(psdpo_min, "--init-lora", "a", "--init_lora", "b")


def test_lora_header_has_settings_and_no_local_path(pretrained, pairs, tmp_path):
    run_training(pairs, tmp_path, "--model", pretrained.directory, "--steps", 2, "--save-every", 1)
    header = storage.read_tensor_metadata(tmp_path / "lora-000001.safetensors")
    assert (header["base_model"], header["step"]) == ("model", "1")
    assert json.loads(header["settings"])["beta"] == 100 and "/" not in str(header)
