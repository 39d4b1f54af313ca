"""An edit to a copy of the script takes effect, with and without --fast, or is refused."""

import functools
import importlib.metadata
import math
import re
import signal
import subprocess
import sys

import pytest
import torch
from conftest import (
    ROOT,
    TINY,
    build_train_args,
    flatten_lora_b,
    get_column,
    load_edited_script,
    load_run_lora,
    run_command,
    run_training,
)
from safetensors.torch import save_file
from torch.optim.optimizer import register_optimizer_step_post_hook

import fast
import psdpo_kit.train as kit
import psdpo_min
from psdpo_kit.core import storage
from psdpo_kit.train.config import is_unedited
from psdpo_kit.train.model import extract_lora

# With this rate and β, the tiny model reaches margins at which different losses are told apart.
STEPS = "--steps", 4, "--switch-step", 0, "--lr", 0.01, "--beta", 1000


def read_documented_edits():
    """Read docs/editing.md's diffs as (old, new) pairs, by the heading above each."""
    results = {}
    for section in re.split(r"^#+ ", (ROOT / "docs/editing.md").read_text(), flags=re.M):
        for diff in re.findall(r"```diff\n(.*?)```", section, re.S):
            for hunk in diff.split("@@\n"):
                lines = hunk.splitlines(keepends=True)
                old, new = ("".join(x[1:] or x for x in lines if x[0] != c) for c in "+-")
                results.setdefault(section.split("\n")[0], []).append((old, new))
    return results


EDITS = read_documented_edits()


@pytest.fixture(scope="module")
def stock(pairs, tmp_path_factory):
    run_training(pairs, out := tmp_path_factory.mktemp("stock"), *STEPS)
    return load_run_lora(out)


def record_gradients(script, pairs, out, *options, stop_after=None):
    """Train, and return the gradient of every step."""
    gradients = []

    def record_step(optimizer, *_):
        gradients.append(torch.cat([x.grad.flatten() for x in optimizer.param_groups[0]["params"]]))
        if len(gradients) == stop_after:
            signal.raise_signal(signal.SIGINT)

    with register_optimizer_step_post_hook(record_step):
        run_training(pairs, out, *STEPS, *options, script=script)
    return gradients


def test_docs_have_six_edits():
    assert len(EDITS) == 6


@pytest.mark.parametrize("name", EDITS)
def test_documented_edit_applies_and_resumes(pairs, stock, tmp_path, traced_only, capsys, name):
    script = load_edited_script(tmp_path / "elsewhere", *EDITS[name])
    run = functools.partial(record_gradients, script, pairs)
    plain = run(tmp_path / "plain")
    actual, expected = flatten_lora_b(load_run_lora(tmp_path / "plain")), flatten_lora_b(stock)
    assert actual.shape != expected.shape or (actual - expected).norm() > 0.03 * expected.norm()

    compiled = run(tmp_path / "fast", "--fast")
    assert "using the Triton kernel." in capsys.readouterr().out
    for actual, expected in zip(compiled, plain, strict=True):
        # fp32 rounding, magnified by β and carried through the earlier steps.
        assert (actual - expected).norm() < 2e-3 * expected.norm()

    for directory, options in ("plain", ()), ("fast", ("--fast",)):
        with pytest.raises(SystemExit, match="Stopped"):
            run(resumed := tmp_path / f"{directory}-resumed", *options, stop_after=2)
        assert len(run(resumed, *options)) == 2
        actual, expected = (
            flatten_lora_b(load_run_lora(x)) for x in (resumed, tmp_path / directory)
        )
        # A GPU's attention sums its gradients in no fixed order. A CPU repeats to the bit.
        assert (actual - expected).norm() <= 0.01 * torch.cuda.is_available() * expected.norm()


def test_copy_runs_in_another_directory(pairs, tmp_path):
    try:
        importlib.metadata.version("psdpo")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("the project is not installed, as `make` would have done")
    load_edited_script(tmp_path, *EDITS["Cosine decay"])
    command = [sys.executable, "edited.py", *build_train_args(pairs, "run", "--steps", 1)]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert (tmp_path / "run/lora.safetensors").exists()


def test_frozen_copy_trains_and_resumes_with_this_kit(pairs, held_out, tmp_path, traced_only):
    """tests/frozen/ is the trainer of release 0.3.0. Users hold such copies, so never update it."""
    script = load_edited_script(tmp_path, script="tests/frozen/psdpo_min_0_3_0.py")
    storage.write_file(prompts := tmp_path / "prompts.txt", "a ball")
    options = *STEPS, "--val-data", held_out
    expected = run_training(pairs, tmp_path / "current", *options)
    out = tmp_path / "frozen"
    run_training(pairs, out, *options, "--steps", 2, "--sample-prompts", prompts, script=script)
    actual = run_training(pairs, out, *options, "--steps", 4, "--fast", script=script)
    assert get_column(actual, "loss") == pytest.approx(get_column(expected, "loss"), rel=2e-3)
    assert get_column(storage.read_log(out / "validation.jsonl"), "step") == [2, 2, 4, 4]
    run_command(script, *TINY, "--merge-lora", out / "lora.safetensors")
    assert (out / "merged-lora-fp16.safetensors").exists()


def test_script_uses_only_documented_kit_names():
    source = (ROOT / "psdpo_min.py").read_text()
    assert re.findall(r"psdpo_kit\S*", source) == ["psdpo_kit.train"]
    assert set(re.findall(r"\bkit\.(\w+)", source)) <= set(kit.__all__)
    assert set(kit.__all__) <= set(re.findall(r"`(\w+)", (ROOT / "docs/editing.md").read_text()))


# What --fast decides ------------------------------------------------------------------------------


def test_recorded_hashes_match_script():
    """If this fails, bring fast/ in line with the edit before you record the new hash."""
    digests = psdpo_min.SCRIPT.hash_definitions()
    assert {name: digests[name] for name in fast.TESTED_HASHES} == fast.TESTED_HASHES
    assert is_unedited(psdpo_min.SCRIPT), "update RELEASED_CODE_HASH"


@pytest.mark.parametrize(
    "old, new, edited",
    [
        ("-weight * F.log", "(weight == 1) * error[:, 0] - weight * F.log", ["psdpo_loss"]),
        ("squared.flatten(2)", "squared[:, :, :, :99].flatten(2)", ["velocity_error"]),
        ('"policy", 0)', '"policy", 0.5)', ["Policy"]),
        ("ref_error - error  # (B, 2)", "(\n        ref_error - error\n    )", []),
        ("# The model ---", "from math import exp as psdpo_loss\n# ---", ["psdpo_loss"]),
        ("# One step ---", "if True:\n    Policy.__call__ = print\n# ---", ["Policy"]),
        ("Return Eq. 4 for each pair", "Compute the loss", []),
    ],
)
def test_edit_is_detected_from_source(tmp_path, old, new, edited):
    script = load_edited_script(tmp_path, (old, new))
    (tmp_path / "edited.py").write_text((ROOT / "psdpo_min.py").read_text())  # Too late to count.
    assert fast.list_edited(script.SCRIPT, *fast.TESTED_HASHES) == edited


@pytest.mark.parametrize("backend", ["--no-fast", "--fast"])
def test_reassigned_loss_is_used(pairs, tmp_path, monkeypatch, traced_only, backend):
    original = psdpo_min.psdpo_loss

    @functools.wraps(original)
    def add_winner_error(error, *rest):
        loss, margin = original(error, *rest)
        return loss + error[:, 0], margin

    with monkeypatch.context() as patch:
        patch.setattr(psdpo_min, "psdpo_loss", add_winner_error)
        first = run_training(pairs, tmp_path, "--steps", 3, backend)[0]
    assert first["loss"] == pytest.approx(math.log(2) + first["error_chosen"])
    with pytest.raises(SystemExit, match=r"the code has changed.*: psdpo_loss\."):
        run_training(pairs, tmp_path)


@pytest.mark.parametrize(
    "old, new",
    [
        ("lora_alpha=cfg.rank", "lora_alpha=3 * cfg.rank"),
        ('LORA_TARGETS = "to_q"', 'LORA_TARGETS = "linear_1", "time_proj", "to_q"'),
        ('"policy", 0):', '"policy", 0), kit.scale_lora(self.layers, "init", 0):'),
        (
            '    if cfg.objective == "sft":',
            '    batch.noise.mul_(2)\n    if cfg.objective == "sft":',
        ),
        ("    omega = timestep", "    weight = weight * error[:, 0]\n    omega = timestep"),
    ],
)
def test_fast_follows_other_edits(pairs, stock, tmp_path, traced_only, old, new):
    save_file(stock, init := tmp_path / "init.safetensors")
    script = load_edited_script(tmp_path, (old, new))
    compiled, plain = (
        run_training(pairs, tmp_path / backend, *STEPS, "--init-lora", init, backend, script=script)
        for backend in ("--fast", "--no-fast")
    )
    for name in "ref_error_chosen", "grad_norm":
        assert get_column(compiled, name) == pytest.approx(get_column(plain, name), rel=2e-3)


@pytest.mark.parametrize("backend", ["--no-fast", "--fast"])
def test_bf16_initial_margin_is_zero_with_targets_outside_blocks(
    pairs, tmp_path, traced_only, backend
):
    edit = 'LORA_TARGETS = "to_q"', 'LORA_TARGETS = "proj_out", "linear_2", "to_q"'
    options = "--steps", 2, "--batch-size", 1, "--precision", "bf16", backend
    first, second = run_training(
        pairs, tmp_path / "run", *options, script=load_edited_script(tmp_path, edit)
    )
    assert first["margin"] == 0 != second["margin"]


def test_export_includes_lora_scale(pretrained, tmp_path):
    script = load_edited_script(tmp_path, ("lora_alpha=cfg.rank", "lora_alpha=3 * cfg.rank"))
    scaled = script.Policy(
        script.Config(), pretrained.load_component("transformer", torch.float32), {}
    )
    for weight in scaled.weights.values():
        weight.data.normal_(std=0.02)
    transformer = pretrained.load_component("transformer", torch.float32)
    loaded = psdpo_min.Policy(psdpo_min.Config(), transformer, extract_lora(scaled.layers, {}))
    inputs = torch.randn(1, 1, 8, 2, 4, 4), torch.tensor([0.5]), torch.randn(1, 3, 32)
    inputs = [x.to(transformer.device) for x in inputs]
    torch.testing.assert_close(loaded(*inputs), scaled(*inputs), atol=1e-4, rtol=0)


def edit_first_block(code):
    """Return an edit that runs this code when the policy is made."""
    line = "self.dtype = transformer.dtype"
    return line, f"{line}; transformer.blocks[0].{code}"


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("lora_alpha=cfg.rank", "use_dora=True", "lora_magnitude_vector"),
        ("lora_alpha=cfg.rank", "lora_dropout=0.1", "lora_dropout"),
        ('LORA_TARGETS = "to_q"', 'LORA_TARGETS = "to_qq"', "'to_qq' matches no layer"),
        ('LORA_TARGETS = "to_q"', 'LORA_TARGETS = "patch_embedding"', "not the A or B matrix"),
        ("AdamW(weights,", "AdamW([*weights, torch.ones(1)],", "not the LoRA's"),
        (*edit_first_block("ffn.register_forward_hook(lambda *call: 2 * call[2])"), "0.ffn is"),
        (*edit_first_block("norm3 = torch.nn.RMSNorm(128)"), "0.norm3 is replaced"),
        (*edit_first_block("forward = lambda x, *rest: x"), "blocks.0 is replaced"),
        ("sem_chosen - sem_rejected}", 'row.number("absent")}', "row 8: absent is missing"),
    ],
)
def test_unsupported_edit_is_rejected(pairs, tmp_path, old, new, message):
    with pytest.raises(SystemExit, match=message):
        run_training(
            pairs, tmp_path / "run", "--fast", script=load_edited_script(tmp_path, (old, new))
        )


# Resuming -----------------------------------------------------------------------------------------


def test_changed_code_needs_allow_code_change(pairs, tmp_path, capsys):
    out = tmp_path / "run"
    run_training(pairs, out, "--steps", 2)
    saved = out / storage.read_json(out / "config.json")["script"]
    assert saved.read_text() == (ROOT / "psdpo_min.py").read_text()
    commented = load_edited_script(
        tmp_path, ("error  # (B, 2)", "error  # Chosen, and then rejected.")
    )
    assert len(run_training(pairs, out, "--steps", 3, script=commented)) == 3

    doubled = load_edited_script(tmp_path, ("return -weight *", "return -2 * weight *"))
    for steps in 3, 4:  # A finished run must not pass for the edit's result either.
        with pytest.raises(SystemExit, match=r"code has changed.*psdpo_loss.*--allow-code-change"):
            run_training(pairs, out, "--steps", steps, script=doubled)
    assert len(run_training(pairs, out, "--steps", 4, "--allow-code-change", script=doubled)) == 4
    assert len(run_training(pairs, out, "--steps", 5, script=doubled)) == 5
    assert len(list(out.glob("script-*.py"))) == 3 and saved.exists()

    narrowed = load_edited_script(tmp_path, ('LORA_TARGETS = "to_q", ', "LORA_TARGETS = "))
    with pytest.raises(SystemExit, match=r"other layers or ranks, such as .*to_q"):
        run_training(pairs, out, "--allow-code-change", script=narrowed)
    other = load_edited_script(tmp_path, *EDITS["Another optimiser"])
    assert len(run_training(pairs, out, "--allow-code-change", script=other)) == 6
    assert "AdamW's state is not used" in capsys.readouterr().out


def test_optimizer_edit_survives_interrupted_start(pairs, tmp_path, monkeypatch):
    run_training(pairs, out := tmp_path / "run", "--steps", 2)
    script = load_edited_script(tmp_path, ("fused=True", "fused=True, weight_decay=1 / cfg.lr"))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(kit.MetricLogger, "log_step", lambda *_: 1 / 0)
        run_training(pairs, out, "--steps", 3, "--allow-code-change", script=script)
    before = load_run_lora(out)
    run_training(pairs, out, "--steps", 3, "--allow-code-change", script=script)
    name = next(name for name in before if "lora_A" in name)
    assert load_run_lora(out)[name].norm() < 0.1 * before[name].norm()  # The decay has erased it.


def test_moving_reference_does_not_affect_other_runs(pairs, stock, tmp_path, traced_only):
    save_file(stock, init := tmp_path / "init.safetensors")
    moving = (
        "    outputs = []\n",
        "    outputs = []\n    for layer in learner.policy.layers.values():\n"
        "        layer.lora_B.init.weight.data.mul_(cfg.tau)\n",
    )
    script = load_edited_script(tmp_path, moving)
    options = *STEPS, "--init-lora", init, "--cache-dir", tmp_path / "cache"
    run_training(pairs, tmp_path / "first", *options, "--fast", "--tau", 2, script=script)
    for name, other in ("edited", script), ("stock", psdpo_min):
        compiled, plain = (
            run_training(pairs, tmp_path / name / backend, *options, backend, script=other)
            for backend in ("--fast", "--no-fast")
        )
        assert get_column(compiled, "ref_error_chosen") == pytest.approx(
            get_column(plain, "ref_error_chosen"), rel=1e-5
        )


def test_user_module_counts_as_code(pairs, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run(body):
        (tmp_path / "my_maths.py").write_text(f"GAMMA = {body}\n")
        monkeypatch.delitem(sys.modules, "my_maths", raising=False)
        script = load_edited_script(
            tmp_path, ("import fast\n", "import fast\nfrom my_maths import GAMMA\n")
        )
        run_training(pairs, tmp_path / "run", "--steps", 1, script=script)

    run("1")
    run("1  # A comment.")
    with pytest.raises(SystemExit, match="the module my_maths"):
        run("2")


def test_new_field_counts_as_data(own_pairs, tmp_path):
    script = load_edited_script(tmp_path, *EDITS["A per-pair field from the manifest"])
    run_training(own_pairs, tmp_path / "run", *STEPS, script=script)
    own_pairs.write_text(own_pairs.read_text().replace('"importance": 1.25', '"importance": 9'))
    with pytest.raises(SystemExit, match="--data differs"):
        run_training(own_pairs, tmp_path / "run", *STEPS, script=script)


# Errors -------------------------------------------------------------------------------------------


@pytest.mark.parametrize("mistake, error", [('open("absent")', OSError), ('int("x")', ValueError)])
@pytest.mark.parametrize("line", ["    gain = ref_error", "    latents, text, fields = data"])
def test_exception_in_edit_keeps_traceback(pairs, tmp_path, line, mistake, error):
    script = load_edited_script(tmp_path, (line, f"    {mistake}\n{line}"))
    with pytest.raises(error) as raised:
        run_training(pairs, tmp_path / "run", script=script)
    assert raised.traceback[-1].path.name == "edited.py"


def test_exception_in_labeller_keeps_traceback(pairs, tmp_path):
    edit = '= {"miniwan": OracleScorer}', '= {"miniwan": lambda: lambda *_: float("x")}'
    script = load_edited_script(tmp_path, edit, script="pce_min.py")
    options = "--out", tmp_path / "out.jsonl", "--scorer", "miniwan"
    with pytest.raises(ValueError, match="could not convert"):
        run_command(script, "score", "--data", pairs, *options)
    with pytest.raises(SystemExit, match=r"error: .*No such file"):
        run_command(script, "score", "--data", tmp_path / "absent.csv", *options)
