"""--fast gives the plain path's gradients, and trains alike."""

import dataclasses
import math
import sysconfig

import numpy as np
import pytest
import torch
from conftest import MINIWAN, build_sampler, flatten_lora_b, get_column, load_run_lora, run_training

import psdpo_min
from experiments.architectures import ARCHITECTURES, build_random_pair
from fast import block, checks, cpu, reference
from fast import transformer as fast_transformer
from fast.sampling import accelerate_sampler
from miniwan import world
from psdpo_kit import wan
from psdpo_kit.core import storage, video
from psdpo_kit.core.errors import UserError
from psdpo_kit.train import collate, parse_config, to_device
from psdpo_kit.train.model import extract_lora
from psdpo_kit.wan import cache, sampling
from psdpo_min import Policy

CFG = psdpo_min.Config(rank=8, beta=100, lr=0, batch_size=2, recompute="none")


def build_learner(
    pretrained, directory, dtype=torch.float32, init=None, randomize=True, **settings
):
    cfg, transformer = (
        dataclasses.replace(CFG, **settings),
        pretrained.load_component("transformer", dtype),
    )
    learner = psdpo_min.make_learner(
        cfg, transformer, init or {}, (cache.TensorCache(directory), "test")
    )
    generator = torch.Generator().manual_seed(0)
    for weight in learner.policy.weights.values() if randomize else ():
        weight.data.copy_(torch.randn(weight.shape, generator=generator) / 50)
    return cfg, learner


def build_pairs(clip=(17, 32, 32), text_rows=(5, 9), seed=0):
    shape = ARCHITECTURES["miniwan"], video.ClipSpec(*clip, 8)
    return collate(build_random_pair(*shape, rows, seed + i) for i, rows in enumerate(text_rows))


def run_step(setup, batches):
    metrics = psdpo_min.train_step(*setup, batches, 1)
    return metrics, torch.cat(
        [
            weight.grad.flatten()
            for weight in setup[1].policy.weights.values()
            if weight.requires_grad
        ]
    )


def assert_same_step(fast, plain, batches):
    """fp32 rounding of about 1e-6 in the errors, magnified by β = 100."""
    (actual, actual_gradient), (expected, gradient) = (
        run_step(fast, batches),
        run_step(plain, batches),
    )
    assert actual == pytest.approx(expected, rel=5e-4, abs=2e-4)
    assert (actual_gradient - gradient).norm() < 5e-4 * gradient.norm()


def test_gradient_matches_at_any_size_without_recompiling(pretrained, tmp_path):
    fast, plain = (
        build_learner(pretrained, tmp_path, fast=True),
        build_learner(pretrained, tmp_path),
    )
    torch.compiler.reset()
    with fast[1].policy.as_reference():
        fast[1].flow_errors(fast[1].policy, to_device(*build_pairs()))
    with torch.compiler.set_stance("fail_on_recompile"):  # the policy shares the reference's graph
        assert_same_step(fast, plain, build_pairs())
        assert_same_step(fast, plain, build_pairs((9, 48, 32), (30, 2, 11)))
        assert_same_step(fast, plain, build_pairs((5, 32, 64), (512, 511)))


@pytest.mark.parametrize("level", ["none", "pointwise", "linear", "all"])
def test_gradient_matches_with_split_pairs(
    pretrained, tmp_path, monkeypatch, partitioned_only, level
):
    init = extract_lora(build_learner(pretrained, tmp_path)[1].policy.layers, {})
    shared = {"init": init, "sft_weight": 0.2 * (level != "none")}
    fast = build_learner(pretrained, tmp_path, fast=True, recompute=level, **shared)
    passes, call = [], Policy.__call__
    monkeypatch.setattr("psdpo_kit.cost.TOKENS_PER_PASS", 20)
    monkeypatch.setattr(Policy, "__call__", lambda *a: passes.append(a[1].shape[:2]) or call(*a))
    batches = build_pairs(text_rows=[5]) + build_pairs(
        text_rows=[7], seed=1
    )  # gradients accumulate
    assert_same_step(fast, build_learner(pretrained, tmp_path, **shared), batches)
    assert set(passes[:-4]) == {(1, 1)}


def test_bf16_initial_margin_is_zero_and_error_matches_plain(pretrained, tmp_path):
    level = build_learner(
        pretrained, tmp_path, torch.bfloat16, randomize=False, fast=True, beta=2000
    )
    assert run_step(level, build_pairs())[0]["margin"] == 0
    # β is small here, so that the comparison is of the gradient and not of the sigmoid's slope.
    exact = run_step(build_learner(pretrained, tmp_path, beta=1), build_pairs())[1]
    plain, fast = (
        (
            run_step(
                build_learner(pretrained, tmp_path, torch.bfloat16, beta=1, fast=fast),
                build_pairs(),
            )[1]
            - exact
        ).norm()
        for fast in (False, True)
    )
    assert fast < 1.25 * plain and fast < 0.1 * exact.norm()


def test_biased_key_replaces_text_padding(pretrained):
    w = block.collect_weights(
        pretrained.load_component("transformer", torch.float32).cpu().blocks[0]
    )
    text = wan.pad_text(torch.randn(2, 6, 128).repeat_interleave(2, 0))
    q = torch.randn(2, 9, 4, 32)
    compact = fast_transformer.compact_text(text)
    assert compact.shape == (2, 7, 128)
    k, v, _ = block.compute_text_keys(w, text[::2])
    torch.testing.assert_close(
        block.attend(w, q, *block.compute_text_keys(w, compact)), block.attend(w, q, k, v)
    )
    assert len(fast_transformer.compact_text(text[1:3])) == 2  # Different prompts stay apart.


def test_changed_diffusers_block_is_rejected(pretrained, monkeypatch):
    from diffusers.models.transformers.transformer_wan import WanTransformerBlock

    checks.check_block_equivalence(pretrained.config)
    forward = WanTransformerBlock.forward
    monkeypatch.setattr(
        WanTransformerBlock, "forward", lambda m, x, text, *rest: forward(m, x, 1.01 * text, *rest)
    )
    with pytest.raises(UserError, match="computes this model's block differently"):
        checks.check_block_equivalence(pretrained.config)


@pytest.mark.parametrize("queries, keys, scale", [(7, 7, 1), (2100, 700, 1), (300, 300, 6)])
def test_blocked_attention_matches_sdpa_accuracy(queries, keys, scale):
    torch.manual_seed(0)
    q, k, v, upstream = (
        torch.randn(2, 2, n, 32).bfloat16() for n in (queries, keys, keys, queries)
    )
    bias = torch.rand(1, 1, 1, keys)

    def run(kernel, dtype, bias):
        inputs = [x.to(dtype).requires_grad_() for x in (scale * q, k, v)]
        out = kernel(*inputs, bias)
        return [x.double() for x in (out, *torch.autograd.grad(out, inputs, upstream.to(dtype)))]

    sdpa = torch.nn.functional.scaled_dot_product_attention
    runs = run(cpu.attention, torch.bfloat16, bias), run(sdpa, torch.bfloat16, bias)
    for actual, expected, exact in zip(*runs, run(sdpa, torch.float64, bias.double()), strict=True):
        assert (actual - exact).norm() < 2 * (expected - exact).norm()


def test_reference_errors_are_reused_for_equal_inputs_only(
    pretrained, tmp_path, monkeypatch, traced_only
):
    references, call = [], fast_transformer.CompiledTrainingForward.__call__
    monkeypatch.setattr(
        fast_transformer.CompiledTrainingForward,
        "__call__",
        lambda *a, **k: references.append(not torch.is_grad_enabled()) or call(*a, **k),
    )

    def count_reference_passes(batches, **settings):
        """Count the passes, apart from that of the fixed batch."""
        references.clear()
        metrics, _ = run_step(build_learner(pretrained, tmp_path, fast=True, **settings), batches)
        return sum(references) - 1, metrics["ref_error_chosen"]

    (batch,) = build_pairs()
    passes, error = count_reference_passes([batch])
    assert passes == 1
    assert count_reference_passes([batch], beta=7, tau=1, rank=4) == (0, error)
    for name in "latents", "text", "noise", "sigma":
        assert (
            count_reference_passes([batch._replace(**{name: getattr(batch, name) * 0.99})])[0] == 1
        )
    # Even under the same identity, a reference that computes anything else has its own entries.
    assert (
        count_reference_passes(
            [batch], init=extract_lora(build_learner(pretrained, tmp_path)[1].policy.layers, {})
        )[0]
        == 1
    )


def test_passes_neither_hash_tensors_nor_write_the_cache(
    pretrained, tmp_path, monkeypatch, traced_only
):
    init = extract_lora(build_learner(pretrained, tmp_path)[1].policy.layers, {})
    cfg, learner = build_learner(pretrained, tmp_path, fast=True, init=init)
    run_step((cfg, learner), build_pairs())  # A shape's first batch measures the rounding.
    batch = learner.to_device(*build_pairs(seed=5))
    entries = set(tmp_path.rglob("*.safetensors"))
    with monkeypatch.context() as patch:
        patch.setattr(reference, "hash_tensors", lambda *_: pytest.fail("a tensor was hashed"))
        psdpo_min.objective(cfg, learner, batch)["loss"].sum().backward()
    assert set(tmp_path.rglob("*.safetensors")) == entries
    learner.optimizer.step()
    assert len(set(tmp_path.rglob("*.safetensors")) - entries) == 1


def test_reference_errors_are_keyed_on_rounding(tmp_path):
    (batch,), ones = build_pairs(), torch.ones(2, 2)
    for value in ones, ones.nextafter(2 * ones):
        store = cache.TensorCache(tmp_path)
        errors = reference.ReferenceErrorCache(lambda _, x=value: x, lambda x: x, store, "", [])
        assert torch.equal(errors.get_errors(errors.to_device(batch)), value)
        errors.flush()
    assert len(list(tmp_path.rglob("*.safetensors"))) == 2


def test_training_matches_plain_and_resumes_exactly(pairs, tmp_path):
    plain, fast = (
        run_training(pairs, tmp_path / "plain", *MINIWAN),
        run_training(pairs, tmp_path / "fast", *MINIWAN, "--fast"),
    )
    assert fast[0]["loss"] == pytest.approx(math.log(2))
    assert get_column(fast, "loss") == pytest.approx(get_column(plain, "loss"), rel=2e-3)
    actual, expected = (
        flatten_lora_b(load_run_lora(tmp_path / name)) for name in ("fast", "plain")
    )
    assert (actual - expected).norm() < 0.01 * expected.norm()
    run_training(pairs, tmp_path / "halves", *MINIWAN, "--fast", "--steps", 3, "--switch-step", 2)
    run_training(pairs, tmp_path / "halves", *MINIWAN, "--fast")
    resumed = flatten_lora_b(load_run_lora(tmp_path / "halves"))
    # A GPU's attention sums its gradients in no fixed order. A CPU repeats to the bit.
    assert (resumed - actual).norm() <= 0.01 * torch.cuda.is_available() * actual.norm()


@pytest.mark.parametrize("objective", ["sft", "psdpo"])
def test_validation_matches_plain(pairs, tmp_path, objective):
    logs = []
    for backend in "--fast", "--no-fast":
        options = (
            *MINIWAN,
            "--objective",
            objective,
            "--val-share",
            0.25,
            "--save-every",
            3,
            backend,
        )
        options += "--sft-weight", 0.2 * (objective != "sft")
        log = run_training(pairs, tmp_path / backend, *options)
        logs.append(log + storage.read_log(tmp_path / backend / "validation.jsonl"))
    assert len(logs[0]) > 6
    assert get_column(logs[0], "loss") == pytest.approx(get_column(logs[1], "loss"), rel=2e-3)


def test_missing_tools_are_reported_before_encoding(own_pairs, tmp_path, monkeypatch, no_model):
    get = sysconfig.get_config_var
    monkeypatch.setattr(
        sysconfig, "get_config_var", lambda name: tmp_path if name == "INCLUDEPY" else get(name)
    )
    with pytest.raises(SystemExit, match=r"needs Python\.h"):
        run_training(own_pairs, tmp_path, "--fast")
    for name in "CC", "CXX":
        monkeypatch.setenv(name, "no-such-compiler")
    with pytest.raises(SystemExit, match=r"needs a C.* compiler"):
        run_training(own_pairs, tmp_path, "--fast")
    assert not parse_config(psdpo_min.Config, [], psdpo_min.fast.has_compiler).fast


def test_samples_do_not_depend_on_batch(pretrained):
    settings = sampling.resolve_sampling_config(
        sampling.GenerationConfig(height=32, width=32), pretrained, {}
    )
    *texts, negative = pretrained.load_text_encoder(torch.float32)(
        [*world.TEST_PROMPTS[:3], "a ring", ""]
    )
    plain = build_sampler(pretrained, settings)(texts, negative, range(4)).astype(int)
    fast = build_sampler(pretrained, settings, accelerate_sampler)
    assert np.abs(fast(texts, negative, range(4)) - plain).max() <= 1
    assert np.abs(fast(texts[2:], negative, [2, 3]) - plain[2:]).max() <= 1
    assert np.abs(fast(texts[:2], negative, [2, 3]) - plain[2:]).max() > 100
