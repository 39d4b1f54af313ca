"""Test reading and writing LoRA files, against stock diffusers and PEFT as the reference."""

import contextlib
import json
from pathlib import Path

import pytest
import torch
from conftest import MINIWAN, ROOT, get_column, load_run_lora, run_training
from diffusers import WanPipeline
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers
from peft import LoraConfig, get_peft_model
from peft.utils import get_peft_model_state_dict
from safetensors import safe_open
from safetensors.torch import load, save_file

import psdpo_min
from psdpo_kit import wan
from psdpo_kit.core import provenance, storage
from psdpo_kit.core.errors import UserError
from psdpo_kit.train.model import extract_lora
from psdpo_kit.wan import lora
from psdpo_min import Policy

torch.manual_seed(0)
NOISY, SIGMA, TEXT = torch.randn(1, 1, 8, 5, 4, 4), torch.tensor([0.7]), torch.randn(1, 5, 32)


def compute_stock_output(pretrained, path=None):
    pipeline = WanPipeline.from_pretrained(pretrained.directory)
    if path:
        pipeline.load_lora_weights(path)
    return pipeline.transformer(NOISY[0], 1000 * SIGMA, wan.pad_text(TEXT)).sample[None]


def write_foreign_lora(pretrained, style, path):
    """Write a LoRA in another trainer's layout, with a scale other than 1."""
    transformer = pretrained.load_component("transformer", torch.float32)
    targets = [*psdpo_min.LORA_TARGETS, *["proj_out", "linear_1", "time_proj"] * (style == "peft")]
    config = LoraConfig(
        r=4, lora_alpha=2, target_modules=targets, init_lora_weights=False, use_rslora=False
    )
    transformer.add_adapter(config)
    state = get_peft_model_state_dict(transformer)
    if style == "peft":
        options = {"weight_name": path.name, "transformer_lora_adapter_metadata": config.to_dict()}
        return WanPipeline.save_lora_weights(path.parent, state, **options)
    renamed = {}
    for key, value in load(lora.serialize_lora(state)).items():
        layer, _, kind = key.partition(".lora_")
        if style == "musubi":
            layer = "lora_unet_" + layer.removeprefix("diffusion_model.").replace(".", "_")
        renamed[f"{layer}.lora_{'down' if kind[0] == 'A' else 'up'}.weight"] = value.bfloat16()
        renamed[f"{layer}.alpha"] = torch.tensor(1.0)
        if style == "with biases" and kind[0] == "B":
            renamed[f"{layer}.diff_b"] = torch.randn(len(value)) / 10
    save_file(renamed, path)


@pytest.mark.parametrize("style", ["peft", "comfy", "musubi", "with biases"])
def test_init_lora_is_reference_and_part_of_export(pretrained, tmp_path, style):
    write_foreign_lora(pretrained, style, path := tmp_path / "foreign.safetensors")
    init = lora.load_lora(path, pretrained)
    policy = Policy(
        psdpo_min.Config(rank=2), pretrained.load_component("transformer", torch.float32), init
    )
    for weight in policy.weights.values():
        weight.data.normal_(std=0.05)
    with policy.as_reference():
        reference = policy(NOISY, SIGMA, TEXT)
    trained = policy(NOISY, SIGMA, TEXT)
    (exported := tmp_path / "exported.safetensors").write_bytes(
        lora.serialize_lora(extract_lora(policy.layers, init))
    )

    torch.testing.assert_close(reference, compute_stock_output(pretrained, path), atol=1e-4, rtol=0)
    torch.testing.assert_close(
        trained, compute_stock_output(pretrained, exported), atol=1e-4, rtol=0
    )
    assert (
        (trained - reference).abs().max()
        > 0.01
        < (reference - compute_stock_output(pretrained)).abs().max()
    )
    trainable = [name for name, x in policy.transformer.named_parameters() if x.requires_grad]
    assert len(trainable) == 80 and all(".policy." in name for name in trainable)


def test_sft_then_psdpo_exports_both_adapters_with_wan_names(pairs, tmp_path):
    def train(name, *options):
        return run_training(pairs, tmp_path / name, *MINIWAN, *options)

    sft_log = train("sft", "--objective", "sft", "--steps", "None", "--lr", 1e-2)
    assert get_column(sft_log, "step") == [1, 2]  # One epoch.
    log = train("run", "--init-lora", tmp_path / "sft/lora.safetensors", "--rank", 2)
    assert log[0]["margin"] == 0
    assert log[0]["ref_error_chosen"] != train("base")[0]["ref_error_chosen"]
    sft, both = load_run_lora(tmp_path / "sft"), load_run_lora(tmp_path / "run")
    layers = [f"{a}_attn.{p}" for a in ("self", "cross") for p in "qkvo"] + ["ffn.0", "ffn.2"]
    names = {
        f"diffusion_model.blocks.{i}.{x}.lora_{m}.weight"
        for i in range(4)
        for x in layers
        for m in "AB"
    }
    assert set(both) == names
    for name, value in both.items():
        value, start = (x.T if "lora_B" in name else x for x in (value, sft[name]))
        assert len(value) == 10 and torch.equal(value[:8], start) and value[8:].any()


def compute_output(transformer):
    return transformer(NOISY[0], 1000 * SIGMA, wan.pad_text(TEXT)).sample


def load_with_adapter(pretrained, adapter):
    lora.attach_lora(
        transformer := pretrained.load_component("transformer", torch.float32), adapter
    )
    return transformer


@pytest.fixture(scope="module")
def meta_transformer(pretrained):
    return pretrained.build_meta_transformer()


Q, WAN_Q = "blocks.0.attn1.to_q", "blocks.0.self_attn.q"
DOWN, UP = torch.randn(2, 128), torch.randn(128, 2)


def build_factors(layer=Q, down="lora_A.weight", up="lora_B.weight", **others):
    tensors = {down: DOWN, up: UP} | {name: torch.as_tensor(x) for name, x in others.items()}
    return {f"{layer}.{name}": tensor.clone() for name, tensor in tensors.items()}


def build_kohya_factors(layer, **others):
    return build_factors(layer, "lora_down.weight", "lora_up.weight", **others)


def build_header(name="lora_adapter_metadata", prefix="", **fields):
    config = {"r": 2, "lora_alpha": 4} | fields
    return {name: json.dumps({prefix + key: value for key, value in config.items()})}


@pytest.mark.parametrize(
    "tensors, metadata, scale",
    [
        (build_factors(f"transformer.{Q}"), build_header("lora_config"), 2),  # finetrainers
        (build_factors(f"transformer.{Q}"), build_header(prefix="transformer."), 2),
        (build_factors(Q), build_header(), 2),  # save_lora_adapter
        (
            build_factors(f"transformer.{Q}", "lora_A.default.weight", "lora_B.default.weight"),
            None,
            1,
        ),
        (
            build_factors(f"pipe.dit.{WAN_Q}", "lora_A.my-style.weight", "lora_B.my-style.weight"),
            None,
            1,
        ),
        (
            build_factors(f"diffusion_model.{Q}", alpha=4.0),
            build_header(),
            2,
        ),  # SimpleTuner gives alpha twice.
        (build_factors(f"transformer.{Q}", "lora.down.weight", "lora.up.weight"), None, 1),
        (build_factors("_orig_mod.blocks.0._checkpoint_wrapped_module.attn1.to_q"), None, 1),
        (build_factors(f"model.diffusion_model.{WAN_Q}", "lora_A", "lora_B", alpha=[6]), None, 3),
        (build_kohya_factors(WAN_Q, alpha=1.0), None, 0.5),
        (build_kohya_factors("lora_unet_blocks_0_self_attn_q", alpha=1), None, 0.5),  # musubi-tuner
        (build_kohya_factors("lora_unet__blocks_0_self_attn_q"), {"ss_network_alpha": "1"}, 1),
        (build_kohya_factors("lycoris_blocks_0_attn1_to_q", alpha=3.0), None, 1.5),
        (
            build_factors(WAN_Q),
            build_header(r=8, rank_pattern={"q": 2}, alpha_pattern={"^blocks.0.*": 1}),
            0.5,
        ),
        (
            build_factors(f"base_model.model.dit.{Q}"),
            build_header(alpha_pattern={f"^dit.{Q}": 1}),
            0.5,
        ),
        (build_factors(Q), build_header(use_rslora=True), 4 / 2**0.5),
        (build_factors(Q) | {"blocks.0.self_attn.norm_q.diff": torch.zeros(128)}, None, 1),
    ],
)
def test_all_layouts_give_same_update(meta_transformer, tmp_path, tensors, metadata, scale):
    save_file(tensors, path := tmp_path / "lora.safetensors", metadata)
    expected = {f"{Q}.lora_A.weight": DOWN, f"{Q}.lora_B.weight": UP * scale}
    torch.testing.assert_close(lora.read_lora(path, meta_transformer), expected)


def test_peft_directory_matches_peft(pretrained, tmp_path):
    config = LoraConfig(
        r=4,
        lora_alpha=2,
        target_modules=["blocks.1.attn1.to_q", "to_out.0", "proj_out", "patch_embedding"],
        rank_pattern={"attn2.to_out.0": 2, "^proj_out": 1},
        alpha_pattern={"blocks.[12].attn1.to_out.0": 0.5},
        use_rslora=True,
        lora_bias=True,
        init_lora_weights=False,
    )
    expected = get_peft_model(pretrained.load_component("transformer", torch.float32), config)
    expected.save_pretrained(tmp_path)
    weights, config_file = tmp_path / "adapter_model.safetensors", tmp_path / "adapter_config.json"
    adapter = lora.load_lora(tmp_path, pretrained)
    actual = load_with_adapter(pretrained, adapter)
    torch.testing.assert_close(compute_output(actual), compute_output(expected), atol=1e-4, rtol=0)
    torch.testing.assert_close(lora.load_lora(weights, pretrained), adapter)

    before = lora.hash_lora(tmp_path), lora.hash_lora(weights)
    config_file.write_text('{"r": 4, "lora_alpha": 3}')
    assert lora.hash_lora(tmp_path) != before[0] and lora.hash_lora(weights) != before[1]
    config_file.unlink()
    assert lora.hash_lora(weights) == provenance.hash_file(weights)
    with pytest.raises(UserError, match=r"lacks adapter_config\.json"):
        lora.load_lora(tmp_path, pretrained)


def test_full_differences_match_merged_weights(pretrained, tmp_path):
    merged = pretrained.load_component("transformer", torch.float32)
    query, head, value = merged.get_submodule(Q), merged.proj_out, merged.blocks[2].attn2.to_v
    changed = {
        f"{WAN_Q}.diff": query.weight,
        f"{WAN_Q}.diff_b": query.bias,
        "head.head.diff": head.weight,
        "blocks.2.cross_attn.v.diff_b": value.bias,
    }
    tensors = {name: torch.randn_like(weight) / 20 for name, weight in changed.items()}
    for name, weight in changed.items():
        weight += tensors[name]
    query.weight += UP @ DOWN / 32
    save_file(
        tensors | build_kohya_factors(WAN_Q, alpha=1 / 16),
        path := tmp_path / "distilled.safetensors",
    )
    adapter = lora.load_lora(path, pretrained)
    actual = load_with_adapter(pretrained, adapter)
    torch.testing.assert_close(compute_output(actual), compute_output(merged), atol=1e-4, rtol=0)

    path.write_bytes(lora.serialize_lora(adapter))
    torch.testing.assert_close(
        compute_stock_output(pretrained, path)[0], compute_output(merged), atol=1e-4, rtol=0
    )
    twice = lora.concatenate_loras(adapter, adapter)
    assert torch.equal(twice[f"{Q}.lora_B.bias"], 2 * tensors[f"{WAN_Q}.diff_b"])


ONES = torch.ones(128)


@pytest.mark.parametrize(
    "tensors, metadata, message",
    [
        ({}, None, "contains no Wan LoRA"),
        ({f"{Q}.lora_A.weight": DOWN}, None, "to_q.lora_A.weight comes without its layer's B"),
        (build_factors() | {"blocks.1.ffn.0.alpha": ONES[0]}, None, "ffn.0.alpha comes without"),
        (
            build_factors() | build_kohya_factors(WAN_Q),
            None,
            "q.lora_down.weight and .*to_q.lora_A.weight are two values",
        ),
        (build_factors(dora_scale=ONES), None, "to_q.dora_scale is part of a DoRA"),
        (
            build_factors(lora_magnitude_vector=ONES),
            None,
            "lora_magnitude_vector is part of a DoRA",
        ),
        ({"lycoris_blocks_0_attn1_to_q.lokr_w1": UP}, None, "lokr_w1 is part of a LoKr"),
        ({f"{WAN_Q}.hada_w1_a": UP}, None, "hada_w1_a is part of a LoHa"),
        (
            build_factors() | build_factors("blocks.0.cross_attn.k_img"),
            None,
            "k_img.lora_A.weight is for an image-to",
        ),
        (
            build_factors() | {"blocks.0.self_attn.norm_q.diff": ONES},
            None,
            "norm_q.diff changes a weight",
        ),
        (
            build_factors() | {"blocks.0.diff_m": torch.ones(1, 6, 128)},
            None,
            "0.diff_m changes a weight",
        ),
        (
            build_factors() | {"patch_embedding.diff_b": ONES},
            None,
            "embedding.diff_b changes a weight",
        ),
        (
            build_factors("blocks.9.attn1.to_q"),
            None,
            "9.attn1.to_q.lora_A.weight is for a layer that",
        ),
        (build_factors("vace_blocks.0.self_attn.q"), None, "vace_blocks.* is for a layer that"),
        (build_factors(weight=ONES), None, "to_q.weight is not a tensor of a LoRA"),
        (build_factors("blocks.0.ffn.2"), None, r"ffn.2.lora_A.weight has shape \[2, 128\], not"),
        (
            build_factors() | {f"{Q}.lora_B.weight": torch.ones(128, 3)},
            None,
            "lora_B.weight has shape",
        ),
        (
            build_factors() | {f"{Q}.lora_B.weight": UP.char()},
            None,
            "lora_B.weight has dtype torch.int8",
        ),
        (build_factors(diff_b=ONES * torch.nan), None, "diff_b contains NaN"),
        (build_factors(alpha=0.0), None, "alpha is 0"),
        (build_factors(alpha=2.0), build_header(), "alpha is 2.0, but the config says 4"),
        (build_factors(), build_header(r=4), "lora_A.weight has rank 2, but the config says 4"),
        (build_factors(), build_header(init_lora_weights="pissa"), "also changes the base model"),
        (build_factors(), build_header(lora_alpha="four"), "a number as lora_alpha"),
        (build_factors(), {"lora_config": "{"}, "not PEFT's JSON"),
    ],
)
def test_unusable_tensor_is_rejected_by_name(
    meta_transformer, tmp_path, tensors, metadata, message
):
    save_file(tensors, path := tmp_path / "bad.safetensors", metadata)
    with pytest.raises(UserError, match=message):
        lora.read_lora(path, meta_transformer)


def test_pickle_is_rejected(meta_transformer, tmp_path):
    (path := tmp_path / "lora.pt").write_bytes(b"\x80\x04a pickle")
    with pytest.raises(UserError, match="not a safetensors LoRA"):
        lora.read_lora(path, meta_transformer)


def test_serialization_preserves_metadata_and_is_deterministic(tmp_path):
    metadata = {name: f'"{name}" 水\n' for name in "abcdef"}
    (content,) = {lora.serialize_lora(build_factors(), metadata) for _ in range(5)}
    (path := tmp_path / "lora.safetensors").write_bytes(content)
    with safe_open(path, "pt") as file:
        assert file.metadata() == metadata | {"psdpo_format": str(storage.FORMAT_VERSION)}
        assert torch.equal(file.get_tensor(f"diffusion_model.{WAN_Q}.lora_B.weight"), UP)


def test_wan_names_invert_diffusers_conversion(meta_transformer):
    wan_names = {lora.convert_to_wan_name(x): x for x in meta_transformer.state_dict()}
    assert {"head.modulation", "blocks.0.modulation", "blocks.0.norm3.weight"} < wan_names.keys()
    converted = convert_wan_transformer_to_diffusers(dict(wan_names))
    assert converted == {name: name for name in meta_transformer.state_dict()}


@pytest.mark.parametrize(
    "base_model, model, transformer, outcome",
    [
        ("Wan-AI/A", "wan-ai/a", None, "accept"),
        ("Wan-AI/A", "Wan-AI/B", None, "reject"),
        ("miniwan", "Wan-AI/A", None, "reject"),
        ("Wan-AI/A", "miniwan", None, "reject"),
        ("Wan-AI/A", "local/A", None, "accept"),
        ("local/A", "Wan-AI/A", None, "accept"),
        ("Wan-AI/B", "local/A", None, "warn"),
        ("local/A", "Wan-AI/B", None, "warn"),
        ("Wan-AI/A", "Wan-AI/A", Path("local/tuned.safetensors"), "warn"),
    ],
)
def test_base_model_is_checked(
    tmp_path, monkeypatch, capsys, base_model, model, transformer, outcome
):
    monkeypatch.chdir(tmp_path)
    Path("local/A").mkdir(parents=True)
    metadata = lora.build_metadata({"model": base_model, "expert": None, "transformer": None}, 1)
    storage.write_file(
        path := Path("a.safetensors"), lora.serialize_lora(build_factors(), metadata)
    )
    assert lora.read_base_model(path) == (None if base_model == "local/A" else base_model)
    error = pytest.raises(UserError, match=f"trained on {base_model}, but --model is {model}")
    with error if outcome == "reject" else contextlib.nullcontext():
        lora.check_base_model(path, model, transformer)
    assert ("Warning" in capsys.readouterr().out) == (outcome == "warn")
    save_file(build_factors(), path, metadata)  # Another trainer's base_model may mean anything.
    lora.check_base_model(path, model, transformer)
    assert not capsys.readouterr().out


def test_checkpoint_is_not_taken_for_a_lora(pretrained):
    with pytest.raises(UserError, match=r"is a checkpoint. Use the run's lora\.safetensors"):
        lora.load_lora(ROOT / "tests/format_1/run/checkpoint.safetensors", pretrained)
