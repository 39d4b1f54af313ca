"""psdpo-recipe and `make lora`, on a tiny Wan with a reward function as the judge."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
from conftest import ROOT, flatten_lora_b, load_run_lora
from safetensors.torch import load_file

import recipe_min
from experiments.architectures import write_empty_checkpoint
from miniwan import world
from psdpo_kit import stages as kit
from psdpo_kit.core import manifest, storage

REWARDS = """
def brightness(frames, prompt):
    return float(frames.mean())

def darkness(frames, prompt):
    return -float(frames.mean())

def broken(frames, prompt):
    return "high"

brightness.version = darkness.version = broken.version = 1
"""
JUDGE = "--label.judge rewards.py:brightness --label.scorer miniwan"
TINY = f"--model model --size 32 32 --no-fast --device cpu --eval-prompts held-out.txt {JUDGE}"
BUDGET = "--prompts prompts.txt --count 2 --steps 2 --train.batch-size 1 --train.lr 1e-3"
SAMPLING = "--generate.sampling-steps 2 --evaluate.sampling-steps 2"


def write_inputs(directory):
    shutil.copytree(ROOT / "tests/format_1/model", directory / "model")
    storage.write_file(directory / "rewards.py", REWARDS)
    write_prompts(directory / "prompts.txt", world.TRAIN_PROMPTS[:8])
    write_prompts(directory / "held-out.txt", world.TEST_PROMPTS[:2])


def write_prompts(path, prompts):
    storage.write_file(path, "\n".join(prompts))


def build_args(options=""):
    return shlex.split(f"--out run {TINY} {BUDGET} {SAMPLING} {options}")


def run_recipe(options=""):
    recipe_min.main(build_args(options))


def plan_recipe(args):
    words, options = kit.split_options(args, recipe_min.GROUPS)
    cfg = recipe_min.tyro.cli(recipe_min.Config, args=words)
    recipe = recipe_min.build_recipe(replace(cfg, options=options, num_processes=1), {})
    return recipe, recipe_min.plan_stages(recipe)


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def expand_make_lora(*variables):
    """Return the arguments that `make lora` passes, as the shell would split them."""
    make = "make", "--dry-run", "--no-print-directory", "-C", ROOT, "lora", "USE=python"
    line = subprocess.check_output(
        [*make, *variables], text=True, env=os.environ | {"SIZE": "size"}
    )
    return shlex.split(line)[2:]


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    write_inputs(tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """The directory of an uninterrupted run on one process."""
    write_inputs(directory := tmp_path_factory.mktemp("recipe"))
    with contextlib.chdir(directory):
        run_recipe()
    return directory


@pytest.fixture
def finished(reference, tmp_path, monkeypatch):
    shutil.copytree(reference, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


# A whole run --------------------------------------------------------------------------------------


def test_run_chains_rounds_and_evaluates_held_out_prompts(finished):
    assert {len(x) for name, x in load_run_lora(Path("run")).items() if "lora_A" in name} == {2 * 8}
    training = storage.read_json(Path("run/config.json"))
    assert (training["beta"], training["sft_weight"], training["seed"]) == (333, 0.2, 1)
    generation = storage.read_json(Path("run/second/generation.json"))
    assert (generation["lora"], generation["guidance_reuse"]) == (training["init_lora"], 0)
    assert len(list(Path("run/preflight").rglob("*.mp4"))) == 8

    base, *rounds = runs = storage.read_json(Path("run/report.json"))["runs"]
    assert [run["conclusion"] for run in runs] == [None, *2 * ["not distinguishable"]]
    assert rounds[1]["metrics"].keys() == {"win rate", "semantic score", "motion", "diversity"}
    records = [storage.read_json(Path(run["name"], "generation.json")) for run in runs]
    assert [x["lora"] for x in records] == [None, training["init_lora"], "run/lora.safetensors"]
    assert {(x["seed"], x["guidance_reuse"]) for x in records} == {(0, 0)}
    assert {*manifest.read_prompts(Path(base["name"], "videos.jsonl"))} == {*world.TEST_PROMPTS[:2]}
    assert len(storage.read_json(Path("run/first/run/report.json"))["runs"]) == 2


def test_report_links_to_blind_page_whose_videos_load(finished, page):
    page.goto(Path("run/report.html").absolute().as_uri())
    assert "is also the evaluator" in page.inner_text("body")
    page.click("text=Vote on these videos")
    page.wait_for_url(lambda url: url.partition("#")[0].endswith("run/blind.html"))
    assert page.locator("video").count() == 2 * 2 * 2
    page.wait_for_function("document.querySelector('video').videoWidth == 32")
    assert "lora" not in page.inner_text("body")


def test_interrupt_in_every_stage_gives_same_result(reference, inputs, monkeypatch):
    """Each stage is stopped once, after the first item of its work."""
    describe, run_stage = kit.Progress.describe, kit.run_stage
    interrupted = set()

    def run_and_interrupt(stage, *args):
        def interrupt(progress, elapsed):
            if stage.name not in interrupted:
                interrupted.add(stage.name)
                raise KeyboardInterrupt
            return describe(progress, elapsed)

        with monkeypatch.context() as patch:
            patch.setattr(kit.Progress, "describe", interrupt)
            return run_stage(stage, *args)

    monkeypatch.setattr(kit, "run_stage", run_and_interrupt)
    stages = plan_recipe(build_args())[1]
    for _ in stages:
        with contextlib.suppress(SystemExit):
            run_recipe()
            break
    assert interrupted == {stage.name for stage in stages if stage.kind != "report"}
    for name in "report.json", "second/pairs.jsonl":
        assert Path("run", name).read_text() == (reference / "run" / name).read_text()
    actual, expected = (flatten_lora_b(load_run_lora(x / "run")) for x in (Path(), reference))
    assert actual.equal(expected) and actual.any()


def test_rerun_does_only_remaining_work(finished, capsys, request):
    run_recipe("--last-steps 3 --dry-run")
    printed = capsys.readouterr().out
    assert "Round 2: train for 3 steps" in printed and "Evaluation 2: generate" in printed
    assert "Round 1" not in printed and "Base model" not in printed
    run_recipe("--last-steps 3 --evaluate.judge rewards.py:darkness")
    report = storage.read_json(Path("run/report.json"))
    assert report["runs"][-1]["name"].endswith("round-2-step-3")
    assert recipe_min.OTHER_JUDGE_NOTE in report["notes"]
    assert "darkness" in " ".join(report["notes"])

    Path("run/lora.safetensors").unlink()
    request.getfixturevalue("no_model")
    run_recipe()
    assert "Preflight" not in capsys.readouterr().out.rpartition("Drawing from")[2]
    assert (
        Path("run/lora.safetensors").read_bytes()
        == Path("run/lora-000003.safetensors").read_bytes()
    )


def test_edited_trainer_sft_and_samples(inputs, pairs, capsys):
    edits = {
        "    tau: float": "    scale: float = 1.0\n    tau: float",
        "return cfg.lr * min(": "return cfg.scale * cfg.lr * min(",
    }
    text = (ROOT / "psdpo_min.py").read_text()
    for old, new in edits.items():
        assert text.count(old) == 1
        text = text.replace(old, new)
    storage.write_file(trainer := Path("my edits/psdpo_min.py").absolute(), text)
    options = f"--trainer '{trainer}' --train.scale 0.5 --train.objective=dpo --seed 2 --rounds 1"
    run_recipe(f"{options} --clips {pairs} --sft.batch-size 8 --train.sample-prompts held-out.txt")
    printed = capsys.readouterr().out
    assert printed.index("Remaining time, measured on") < printed.index("Stage 1 of 9. SFT on 8")
    assert {row["lr"] for row in storage.read_log(Path("run/metrics.jsonl"))} == {5e-4}
    training = storage.read_json(Path("run/config.json"))
    assert (training["objective"], training["seed"]) == ("dpo", 200)
    assert training["init_lora"] == "run/sft/lora.safetensors"
    assert len(list(Path("run/samples").rglob("*.mp4"))) == 2 * 2


def test_format_2_run_continues_with_its_settings(inputs):
    """`make lora MODEL=model COUNT=2 STEPS=2 SIZE="32 32"` of 0e66bac wrote the fixture."""
    shutil.copytree(ROOT / "tests/format_2/recipe/first", "run/first")
    shutil.copy(ROOT / "tests/format_1/prompts.txt", "prompts.txt")
    before = read_files("run/first/videos"), Path("run/first/pairs.jsonl").read_text()
    variables = "MODEL=model", "PROMPTS=prompts.txt", "OUT=run", "FAST=", "ARGS=--eval-count 1"
    args = expand_make_lora(*variables, f"JUDGE={JUDGE.replace('label.', '')}")
    for _ in range(2):  # The second time, the records have been migrated.
        recipe_min.main([*args, "--eval-prompts", "held-out.txt"])
    assert (read_files("run/first/videos"), Path("run/first/pairs.jsonl").read_text()) == before
    generation = storage.read_json(Path("run/second/generation.json"))
    assert (generation["sampling_steps"], generation["guidance_reuse"]) == (25, 0)
    assert storage.read_json(Path("run/config.json"))["beta"] == 1000
    assert Path("run/report.json").exists()
    actual = flatten_lora_b(load_run_lora(Path("run")))
    expected = flatten_lora_b(load_file(ROOT / "tests/format_2/recipe/final-lora.safetensors"))
    assert (actual - expected).norm() < 1e-3 * expected.norm()  # Another CPU rounds differently.


# Several processes --------------------------------------------------------------------------------


def test_more_processes_than_pairs_in_a_batch_give_same_lora(finished):
    train = next(stage for stage in plan_recipe(build_args())[1] if stage.kind == "train")
    stage = train._replace(options=train.options | {"out": "two"})
    work_seconds, total_seconds, peak_memory = kit.run_stage(stage, 2, False, None)
    assert 0 < work_seconds < total_seconds and peak_memory > 0
    actual, expected = (flatten_lora_b(load_run_lora(x)) for x in (stage.out, train.out))
    assert (actual - expected).norm() <= 1e-5 * expected.norm()


def test_worker_saves_and_exits_when_its_parent_is_killed(finished):
    options = {"model": "model", "data": "run/first/pairs.jsonl", "out": "long", "steps": 10**6}
    options |= {"batch_size": 1, "save_every": 10**6, "device": "cpu"}
    stage = f"Stage('train', 'train', Path({str(ROOT / 'psdpo_min.py')!r}), [], {options})"
    code = f"from psdpo_kit.stages import Path, Stage, run_stage; run_stage({stage}, 1, True, None)"
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen([sys.executable, "-c", code], env=env, stderr=subprocess.PIPE) as parent:
        while parent.poll() is None and len(storage.read_log(Path("long/metrics.jsonl"))) < 2:
            time.sleep(0.1)
        parent.send_signal(signal.SIGKILL)
        assert b"Stopped." in parent.communicate(timeout=120)[1]  # The worker holds this pipe.
    assert Path("long/checkpoint.safetensors").exists()


def test_train_estimate_gains_nothing_from_idle_processes(inputs):
    options = {"model": "model", "data": "pairs.jsonl", "batch_size": 4}
    speedups = [kit.parse_training(ROOT / "psdpo_min.py", options, n)[1] for n in (1, 2, 3, 4, 8)]
    assert speedups == [1, 2, 2, 4, 4]


# Early failures -----------------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--train.lr abc", "abc"),
        ("--train.tau 0", "must be positive"),
        ("--label.judge-ulr x", "--judge-ulr"),
        ("--evaluate.flow fast", "--flow"),
        ("--generate.guidance-reuse 2", "--guidance-reuse"),
        ("--train.steps 5", "the recipe sets --train.steps"),
        ("--generate.count 5", "the recipe sets --generate.count"),
        ("--trian.lr 1", "--trian.lr"),
        ("--last-size 50 32", "multiple of 16"),
        ("--train.val-data absent.jsonl", "absent.jsonl"),
        ("--train.sample-prompts absent.txt", "absent.txt"),
        ("--candidates 1", "at least 2"),
        ("--count 1000000000", "--count"),
        ("--trainer absent.py", "absent.py is not a Python file"),
        ("--eval-prompts prompts.txt", "are trained on"),
    ],
)
def test_invalid_option_is_refused_before_any_work(inputs, no_model, capsys, options, message):
    with pytest.raises(SystemExit) as error:
        run_recipe(options)
    assert error.value.code and message in f"{error.value}{capsys.readouterr().err}"
    assert not Path("run").exists()


def test_preflight_stops_at_a_broken_judge(inputs):
    with pytest.raises(SystemExit, match="broken"):
        run_recipe("--label.judge rewards.py:broken")
    assert len(list(Path("run").rglob("*.mp4"))) == 4 and not Path("run/first").exists()


def test_preflight_stops_at_a_failing_judge_server(inputs, server):
    server.quirk = lambda request: 500
    options = f"--label.judge served --label.judge-url {server.url} --label.flow none"
    with pytest.raises(SystemExit, match="500"):
        run_recipe(f"{options} --label.depth none")
    assert server.requests and not Path("run/first").exists()


def test_full_disk_is_refused(inputs, no_model, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(SystemExit, match="GB more"):
        run_recipe()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--keep-labels --prompts other.txt", "first has pairs of other --prompts"),
        ("--prompts fewer.txt", "second has pairs of other --prompts"),
        ("--count 3", "--count"),
        ("--seed 1", "--seed"),
        ("--steps 3", "Raise --last-steps"),
        ("--rounds 3", "other --rounds"),
        ("--label.judge rewards.py:darkness", "other --label"),
    ],
)
def test_inconsistent_rerun_is_refused_and_changes_nothing(finished, no_model, options, message):
    first, second = (
        set(manifest.read_prompts(Path(f"run/{name}/candidates.jsonl")))
        for name in ("first", "second")
    )
    only_second = min(second - first)
    write_prompts(Path("fewer.txt"), [x for x in world.TRAIN_PROMPTS[:8] if x != only_second])
    write_prompts(Path("other.txt"), world.TRAIN_PROMPTS[8:16])
    before = read_files("run")
    with pytest.raises(SystemExit, match=message):
        run_recipe(options)
    assert read_files("run") == before


def test_foreign_lora_in_out_is_refused_at_start(inputs, no_model):
    storage.write_file(Path("run/lora.safetensors"), "mine")
    with pytest.raises(SystemExit, match="holds a LoRA of another run"):
        run_recipe()


def test_keep_labels_skips_only_rounds_that_have_pairs(inputs):
    storage.write_file(Path("run/first/pairs.jsonl"), "{}\n")
    for flag, expected in ("", ["first", "second"]), ("--keep-labels", ["second"]):
        recipe, stages = plan_recipe(build_args(flag))
        stages = recipe_min.skip_kept_labels(recipe.cfg, stages, True)
        assert [x.out.parent.name for x in stages if x.kind == "label"] == expected


# Prompts, defaults and the cost -------------------------------------------------------------------


def test_shipped_prompts_are_distinct_and_long():
    train, evaluation = map(manifest.read_prompts, kit.SHIPPED_PROMPTS)
    assert (len({*train}), len({*evaluation}), len({*train, *evaluation})) == (510, 102, 612)
    assert all(60 <= len(prompt.split()) <= 100 for prompt in train + evaluation)


def test_held_out_prompts_are_never_trained_on(inputs, pairs, capsys):
    write_prompts(Path("prompts.txt"), given := 2 * world.TRAIN_PROMPTS[:28])
    options = f"--out run --model model --prompts prompts.txt --clips {pairs} --eval-count 6"
    options += " --size 32 32"
    recipe, _ = plan_recipe(options.split())
    held_out = {*recipe.eval_prompts}
    assert len(held_out) == 6 and len(held_out & {*given}) == (28 - 8) // 5
    assert not held_out & {*recipe.train_prompts, *manifest.read_prompts(pairs)}
    assert recipe.train_prompts == [prompt for prompt in given if prompt not in held_out]
    printed = capsys.readouterr().out
    assert "too few prompts for --count=1,250" in printed and "2 shipped ones" in printed
    assert plan_recipe([*options.split(), "--seed", "1"])[0].eval_prompts == recipe.eval_prompts


def test_miniwan_replaces_unknown_prompts(inputs, capsys):
    write_prompts(Path("prompts.txt"), ["A glass falls."])
    recipe, _ = plan_recipe(["--out", "run", "--model", "miniwan", "--prompts", "prompts.txt"])
    assert recipe.train_prompts == world.TRAIN_PROMPTS
    assert "knows only its prompts" in capsys.readouterr().out


def test_dry_run_of_wan_spends_a_fifth_on_native_size_evaluation(tmp_path, no_model, capsys):
    args = [
        "--out",
        str(tmp_path / "run"),
        "--model",
        str(write_empty_checkpoint("1.3B", tmp_path)),
    ]
    recipe, stages = plan_recipe(args)
    evaluation = sum(stage.seconds for stage in stages if stage.script == recipe_min.EVAL)
    assert evaluation / sum(stage.seconds for stage in stages) == pytest.approx(0.2, abs=0.02)
    recipe_min.main([*args, "--dry-run", "--num-processes", "8"])
    printed = capsys.readouterr().out
    assert "estimated for 8 x H100" in printed and "20 GB of downloads" in printed
    assert printed.count(f"evaluating on {len(recipe.eval_prompts)} others") == 2
    assert "5,000 videos of 240x416" in printed and "videos of 480x832" in printed
    assert not (tmp_path / "run").exists()


def test_5b_has_its_own_size_and_refuses_small_ones(tmp_path, no_model):
    args = [
        "--out",
        str(tmp_path / "run"),
        "--model",
        str(write_empty_checkpoint("5B", tmp_path, 1)),
    ]
    assert "704x1280" in plan_recipe(args)[1][0].name
    with pytest.raises(SystemExit, match="broken at 224x416"):
        recipe_min.main([*args, "--last-size", "224", "416"])


def test_projection_scales_estimate_by_fastest_measurement(tmp_path, monkeypatch):
    def build_stage(name, seconds):
        return kit.Stage(name, "generate", Path(), [], {"out": tmp_path / name}, seconds)

    measurements = {"cold": (90, 100, 5), "warm": (8, 28, 7)}  # Work, total and memory.
    monkeypatch.setattr(kit, "run_stage", lambda stage, *_: measurements.pop(stage.name))
    preflight = [build_stage("cold", 2), build_stage("warm", 4)]
    for _ in range(2):  # The second call reads the stored measurements.
        (stage,) = kit.calibrate_estimates([build_stage("all", 1000)], preflight, 1, False)
        assert (stage.seconds, stage.peak_memory) == (10 + 2 * 1000, 7)
    assert kit.Progress(600, 200, 100).describe(20) == "[run 53%, 4.7 minutes left]"


# make lora ----------------------------------------------------------------------------------------


def test_make_lora_passes_every_variable(inputs, pairs):
    shutil.copy("prompts.txt", name := "Ann's  $prompts.txt")
    variables = f"PROMPTS={name.replace('$', '$$')}", "OUT=my run", "MODEL=model", f"CLIPS={pairs}"
    variables += "COUNT=5", "CANDIDATES=3", "STEPS=6", "SECOND_STEPS=7", "SIZE=32 48", "BETA=9"
    variables += "SECOND_SIZE=64 80", "SAMPLING_STEPS=8", "BATCH_SIZE=2", "LR=1e-3", "SHIFT=4"
    variables += "SFT_WEIGHT=0", "SAVE_EVERY=3", "SAMPLES=held-out.txt", "KEEP_LABELS=1", "FAST="
    variables += "JUDGE=--judge 'my model' --flow=dis", "ARGS=--seed 1", "DRY_RUN=1"
    recipe, stages = plan_recipe(expand_make_lora(*variables))
    assert recipe.cfg.prompts == Path(name) and recipe.cfg.keep_labels and recipe.cfg.dry_run
    sft, first, second = (stage for stage in stages if stage.kind == "train")
    trainer = kit.parse_training(second.script, second.options, 1)[0]
    expected = {"beta": 9, "batch_size": 2, "lr": 1e-3, "shift": 4, "sft_weight": 0, "steps": 7}
    expected |= {"save_every": 3, "height": 64, "width": 80, "fast": False, "seed": 101}
    expected |= {"out": Path("my run"), "sample_prompts": Path("held-out.txt")}
    assert kit.select(vars(trainer), *expected) == expected
    assert (first.options["steps"], first.options["init_lora"]) == (6, sft.lora)
    assert stages[1].name == "Round 1: generate 15 videos of 32x48"
    assert stages[1].options["sampling_steps"] == ["8"]
    assert (stages[2].options["judge"], stages[2].options["flow"]) == (["my model"], ["dis"])


@pytest.mark.parametrize("value", ["", "0", "no", "false"])
def test_make_lora_reads_false_values_as_false(value):
    assert expand_make_lora(f"DRY_RUN={value}", f"KEEP_LABELS={value}") == ["--out", "runs/lora"]


def test_version_option(capsys):
    with pytest.raises(SystemExit) as error:
        recipe_min.main(["--version"])
    assert not error.value.code and capsys.readouterr().out.startswith("psdpo 0.")


def test_larger_count_draws_smaller_count_first():
    few, many = (kit.draw_prompts(list("abcde"), count, 0) for count in (3, 10))
    assert many[:3] == few and sorted(many) == sorted(2 * "abcde")
    assert kit.draw_prompts(list("abcde"), 10, 1) != many
