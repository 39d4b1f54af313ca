"""Test the benchmarks' layouts and sums, and comparisons. Fake scripts stand in for scorers."""

import csv
import json
import random
import shutil
import sys

import cv2
import judge_server
import numpy as np
import pytest
from conftest import ROOT, SMALL, run_command, run_training
from PIL import Image

import eval_min
from miniwan import world
from psdpo_kit import evaluate, label, migrations
from psdpo_kit.core import manifest, stats, storage, video
from psdpo_kit.evaluate import benchmarks
from psdpo_kit.evaluate.benchmarks import vbench, videophy
from psdpo_kit.wan import generation, sampling

QUICK = "--model", "miniwan", "--sampling-steps", 1, *SMALL
FORMAT_2 = ROOT / "tests/format_2/evaluate"
HOSTILE = "<img src=x onerror=alert(1)> $\\x$"


def run_table(capsys, benchmark, results, *options):
    capsys.readouterr()
    run_command(
        eval_min, "table", "--benchmark", benchmark, "--results", results, "--json", *options
    )
    return json.loads(capsys.readouterr().out.splitlines()[-1])


def read_means(directory, kind="benchmark"):
    metrics = storage.read_json(directory / "scores.json")["scores"][kind]["figures"]
    return {name: np.mean([*values.values()]) for name, values in metrics.items()}


def generate_benchmark(benchmark, source, out, *options):
    location = "--benchmark", benchmark, "--source", source, "--out", out
    run_command(eval_min, "generate", *location, *QUICK, *options)


def write_vbench(directory, scores):
    for name, value in scores.items():
        storage.write_json(directory / f"results_{name}_eval_results.json", {name: [value, []]})


# The columns are Wan2.1-T2V-1.3B and Wan2.1-T2V-14B, from the appendix of SANA-Video 2.0 (arXiv
# 2607.21553), and VideoCrafter-2.0, from the Show-o2 paper's VBench table. All are in percent, and
# were read from third-party text copies of those papers.
PUBLISHED_VBENCH = {
    "subject_consistency": (97.56, 97.52, 96.85),
    "background_consistency": (97.93, 98.09, 98.22),
    "temporal_flickering": (99.55, 99.46, 98.41),
    "motion_smoothness": (98.52, 98.30, 97.73),
    "dynamic_degree": (65.19, 65.46, 42.50),
    "aesthetic_quality": (65.46, 66.07, 63.13),
    "imaging_quality": (67.01, 69.43, 67.22),
    "object_class": (88.81, 86.28, 92.55),
    "multiple_objects": (74.83, 69.58, 40.66),
    "human_action": (94.00, 95.40, 95.00),
    "color": (89.20, 88.59, 92.92),
    "spatial_relationship": (73.04, 75.39, 35.86),
    "scene": (41.96, 45.75, 55.29),
    "appearance_style": (21.81, 22.64, 25.13),
    "temporal_style": (23.13, 23.19, 25.84),
    "overall_consistency": (25.50, 25.91, 28.23),
    "total": (83.31, 83.69, 80.44),
    "quality": (85.23, 85.59, 82.20),
    "semantic": (75.65, 76.11, 73.42),
}


@pytest.mark.parametrize("model", range(3))
def test_published_vbench_rows_are_reproduced(tmp_path, capsys, model):
    scores = {name: values[model] for name, values in PUBLISHED_VBENCH.items()}
    totals = {name: scores.pop(name) for name in ("total", "quality", "semantic")}
    write_vbench(tmp_path, {name: score / 100 for name, score in scores.items()})
    # The published numbers are rounded to 0.01 points.
    assert run_table(capsys, "vbench", tmp_path) == pytest.approx(totals, abs=0.015)


def test_vbench_names_are_the_official_ones(tmp_path):
    # The prompts are from vbench/VBench_full_info.json of Vchitect/VBench at 45e79ec, and the names
    # from its sampled_videos/sampled_videos.txt. It has 944 distinct prompts, and 75 test flicker.
    bund = "The bund Shanghai, oil painting"
    listed = [
        ("In a still frame, a stop sign", ["temporal_flickering"]),
        (bund, ["appearance_style"]),
        (bund, ["overall_consistency", "aesthetic_quality", "imaging_quality"]),
    ]
    listed += [(f"filler {n}", ["temporal_flickering" if n < 74 else "scene"]) for n in range(942)]
    storage.write_json(
        tmp_path / vbench.INFO_NAME, [{"prompt_en": p, "dimension": d} for p, d in listed]
    )
    storage.write_file(
        tmp_path / vbench.AUGMENTED_NAME, "".join(f"rewritten {p}\n" for p, _ in listed)
    )

    sign, painting, *_ = items = vbench.load_items(tmp_path, short_prompts=False)
    assert sign["names"][:5] == [f"In a still frame, a stop sign-{i}.mp4" for i in range(5)]
    assert painting["names"] == [f"The bund Shanghai, oil painting-{i}.mp4" for i in range(5)]
    assert painting["group"] == listed[1][1] + listed[2][1]
    assert sum(len(item["names"]) for item in items) == 6220
    assert all(item["text"] == f"rewritten {item['prompt']}" for item in items)
    assert all(
        item["text"] == item["prompt"] for item in vbench.load_items(tmp_path, short_prompts=True)
    )


@pytest.mark.parametrize(
    "change, message",
    [
        ({"color": None}, "no VBench score for color"),
        ({"scene": np.nan}, "scene is NaN"),
        ({"temporal_flickering": 0}, "no video was scored"),
        ({"imaging_quality": 67}, "not from -1 to 1"),
    ],
)
def test_invalid_vbench_dimension_is_an_error(tmp_path, capsys, change, message):
    scores = dict.fromkeys(eval_min.DIMENSIONS, 0.5) | change
    write_vbench(tmp_path, {name: score for name, score in scores.items() if score is not None})
    with pytest.raises(SystemExit, match=message):
        run_table(capsys, "vbench", tmp_path)


def test_vbench_interval_matches_the_standard_error():
    rng = np.random.default_rng(0)
    totals = []
    for _ in range(150):
        scores = {name: rng.random(40) for name in eval_min.DIMENSIONS}
        scores["motion_smoothness"] = scores[
            "subject_consistency"
        ]  # These two share their prompts.
        suite = {name: name for name in scores} | {"motion_smoothness": "subject_consistency"}
        results = {
            n: vbench.Result(x.mean(), {f"{suite[n]}{i}": v for i, v in enumerate(x)})
            for n, x in scores.items()
        }
        totals.append([*eval_min.vbench_metrics(results, [])["total"].values()])
    estimate = stats.estimate_mean(totals[0])
    assert (estimate.high - estimate.low) / 3.92 == pytest.approx(np.mean(totals, 1).std(), rel=0.2)


FAKE_VBENCH = """
import argparse, json, os, pathlib, shutil
parser = argparse.ArgumentParser(allow_abbrev=False)
for name in "videos_path dimension output_path full_json_dir mode result_path".split():
    parser.add_argument("--" + name)
for name in "dev_flag", "static_filter_flag":
    parser.add_argument("--" + name, action="store_true")
args = parser.parse_args()
name = pathlib.Path(__file__).name
print(name, args.dimension, args.static_filter_flag, file=open("calls", "a"))
if args.result_path:
    raise SystemExit(not shutil.copytree(args.videos_path, args.result_path + "/filtered_videos"))
if args.dimension == os.environ.get("FAIL"):
    raise SystemExit(3)
info, videos = json.load(open(args.full_json_dir)), sorted(pathlib.Path(args.videos_path).iterdir())
if args.dev_flag:
    # As VBench-Long does, make a directory, and then cut the first entry's suffix from every name.
    os.mkdir(args.videos_path + "/split_clip")
    listed = os.listdir(args.videos_path)
    assert listed[-1] == "split_clip"  # A disk could list it first.
    known = [entry.replace(pathlib.Path(listed[0]).suffix, "") for entry in listed]
    piece = "_full" if "style" in args.dimension else "_000"
    videos = [v.with_stem(v.stem + piece) for v in videos if v.stem in known]
for entry in info:
    entry["video_list"] = [str(v) for v in videos[bool(os.environ.get("LOSE")):]]
os.mkdir(args.output_path)
json.dump(info, open(args.output_path + "/results_1_full_info.json", "w"))
details = [{"video_path": "videos/" + video.name, "video_results": 1} for video in videos]
result = {args.dimension: [1.0, details]}
json.dump(result, open(args.output_path + "/results_1_eval_results.json", "w"))
"""


@pytest.mark.parametrize("fps, script", [(8, "evaluate.py"), (1, "eval_long.py")])
def test_vbench_from_prompts_to_total(tmp_path, monkeypatch, capsys, fps, script):
    source = tmp_path / "VBench"
    out = tmp_path / "run"
    names = list(eval_min.DIMENSIONS)
    info = [
        {"prompt_en": "façades. Still", "dimension": names[:7]},
        {"prompt_en": "b", "dimension": names[7:]},
    ]
    storage.write_json(source / "vbench" / vbench.INFO_NAME, info)
    storage.write_file(source / "prompts" / vbench.AUGMENTED_NAME, "a red ball\na blue ring\n")
    for name in "evaluate.py", "static_filter.py", "vbench2_beta_long/eval_long.py":
        storage.write_file(source / name, FAKE_VBENCH)
    generate_benchmark("vbench", source, out, "--fps", fps)
    assert len(list(out.glob("videos/façades. Still-*.mp4"))) == 25
    assert (out / "videos/b-4.mp4").exists()

    scoring = "score", out, "--source", source, "--python", sys.executable
    run_command(eval_min, *scoring, "--check")
    for variable, value, message in ("LOSE", "1", "did not find"), ("FAIL", "scene", "status 3"):
        with monkeypatch.context() as patch, pytest.raises(SystemExit, match=message):
            patch.setenv(variable, value)
            run_command(eval_min, *scoring)
    flicker = "eval_long.py temporal_flickering True" if fps == 1 else "static_filter.py"
    assert flicker in (source / "calls").read_text()
    (source / "calls").unlink()
    run_command(eval_min, *scoring)
    assert (source / "calls").read_text().split()[::3] == [
        script
    ] * 4  # Only four dimensions were left.
    assert "Reused the results of 12 of 16 dimensions" in capsys.readouterr().out
    assert read_means(out)["quality"] == pytest.approx(100 * (5.5 + 0.294 / 0.2915) / 6.5)
    assert set(vbench.read_results(out / "results")["temporal_style"].by_prompt) == {"b"}
    storage.write_file(source / "vbench/scene.py", "changed = True")
    monkeypatch.setenv("FAIL", names[0])
    with pytest.raises(SystemExit, match="status 3"):  # So the first dimension was not reused.
        run_command(eval_min, *scoring)
    (out / "videos/b-4.mp4").unlink()
    with pytest.raises(SystemExit, match=r"videos are missing, such as .*b-4\.mp4"):
        run_command(eval_min, *scoring)


TEST_SET = """caption,sa,pc,is_hard,category,,upsampled_caption
"one, two",4,4,1,Sports and Physical Activities,,"a long
caption"
"one, two",4,2,1,Sports and Physical Activities,,
three,2,5,0,Object Interactions,,nan
four,5,5,0,,,
"""
FAKE_RATER = """
import csv, os, sys
args = dict(zip(sys.argv[1::2], sys.argv[2::2]))
rows = list(csv.DictReader(open(args["--input_csv"])))
print(*(row["caption"] for row in rows), sep="|", file=open("captions", "w"))
scores = open(f"{args['--checkpoint']}/{args['--task']}").read().split()
table = [(i, row["caption"], "videos/" + os.path.basename(row["videopath"]), s)
         for i, (row, s) in enumerate(zip(rows, scores))]
header = "", "caption", "videopath", "score"
csv.writer(open(args["--output_csv"], "w")).writerows([header, *table])
"""


def test_videophy_from_prompts_to_table_3(tmp_path, capsys):
    source = tmp_path / "videophy2_test.csv"
    out = tmp_path / "run"
    source.write_text(TEST_SET)
    texts = [item["text"] for item in videophy.load_items(source, short_prompts=False)]
    assert texts == ["a long\ncaption", "three", "four"]
    expected = {"hard": 0.5, "activity": 0.5, "interaction": 0, "overall": 0.5, "sa": 3.75, "pc": 4}
    assert run_table(capsys, "videophy2", source) == expected

    generate_benchmark("videophy2", source, out)
    storage.write_file(tmp_path / "VIDEOPHY2/inference.py", FAKE_RATER)
    rater = tmp_path / "rater"
    scoring = "score", out, "--source", tmp_path, "--python", sys.executable, "--rater", rater
    storage.write_file(rater / "sa", "4.0 3.0 5.0")
    for scores, message in ("0.0 0.0 3.0", "could not parse"), ("4.0 5.0", r"is missing.*003"):
        (rater / "pc").write_text(scores)
        with pytest.raises(SystemExit, match=message):
            run_command(eval_min, *scoring)

    (rater / "pc").write_text("4.0 0.0 3.0")  # One reply could not be read.
    run_command(eval_min, *scoring)
    assert read_means(out) == {"hard": 1, "activity": 1, "overall": 1 / 2, "sa": 4, "pc": 3.5}
    earlier = shutil.copytree(out, tmp_path / "earlier")
    run_command(eval_min, "score", earlier, *scoring[2:])
    assert "Reused the results of 2 of 2 tasks" in capsys.readouterr().out

    (rater / "pc").write_text("4.0 5.0 3.0")  # This makes it another rater.
    run_command(eval_min, *scoring)
    assert "--rater has different contents" in capsys.readouterr().out
    comparing = "compare", out, earlier, "--out", tmp_path / "report.html"
    with pytest.raises(SystemExit, match="--rater has different contents"):
        run_command(eval_min, *comparing)
    run_command(eval_min, *comparing, "--allow-differences")
    assert "lack a rating, and are left out: 1" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="only one of these ratings"):
        run_table(capsys, "videophy2", out)
    for stale in (earlier / "results").glob("*/*"):
        shutil.rmtree(out / stale.relative_to(earlier))
    expected = {"hard": 1, "activity": 1, "interaction": 0, "overall": 1 / 3, "sa": 4, "pc": 4}
    assert read_means(out) == expected == run_table(capsys, "videophy2", out, "--source", source)
    source.write_text(TEST_SET + "five,5,5,0,,,")
    with pytest.raises(SystemExit, match=r"need ratings:\s+five"):
        run_table(capsys, "videophy2", out, "--source", source)
    (out / "videos/001.mp4").write_bytes(b"another video")
    with pytest.raises(SystemExit, match="have changed since they were scored"):
        run_table(capsys, "videophy2", out)


def test_kept_ratings_hold_no_formulas(tmp_path, capsys):
    prompts = ["=1+1", "+a", "-b", "@c", "'=d"]
    source = tmp_path / "videophy2_test.csv"
    source.write_text("caption,is_hard,category\n" + "".join(f"{p},1,\n" for p in prompts))
    generate_benchmark("videophy2", source, out := tmp_path / "run")
    run_command(eval_min, "score", out, *install_fake_scorers(tmp_path))
    assert (tmp_path / "VIDEOPHY2/captions").read_text().strip() == "|".join(prompts)
    for task in videophy.TASKS:
        with next(out.rglob(f"output_{task}.csv")).open() as file:
            captions = [row["caption"] for row in csv.DictReader(file)]
        assert captions == ["'=1+1", "'+a", "'-b", "'@c", "'=d"]
    figures = storage.read_json(out / "scores.json")["scores"]["benchmark"]["figures"]
    assert [name.split()[1] for name in figures["hard"]] == prompts
    assert [x["prompt"] for x in videophy.read_results(out)][:4] == prompts[:4]


# This interpreter and its environment have the same hash on every machine.
FIXED_INTERPRETER = """#!/bin/sh
case "$2" in *sys.version*) echo environment ;; *) exec "$REAL_PYTHON" "$@" ;; esac
"""


def install_fake_scorers(directory):
    """Write both fake scorers, and return the options that select them."""
    info = [{"prompt_en": "=b", "dimension": list(eval_min.DIMENSIONS)}]
    files = {"python": FIXED_INTERPRETER, "VIDEOPHY2/inference.py": FAKE_RATER}
    files |= {"evaluate.py": FAKE_VBENCH, "static_filter.py": FAKE_VBENCH}
    files |= {"rater/sa": "4 3 5 4 4", "rater/pc": "5 5 3 4 4", vbench.INFO_NAME: json.dumps(info)}
    for name, text in files.items():
        storage.write_file(directory / name, text)
    (directory / "python").chmod(0o755)
    return "--source", directory, "--python", directory / "python", "--rater", directory / "rater"


@pytest.fixture(autouse=True)
def real_python(monkeypatch):
    monkeypatch.setenv("REAL_PYTHON", sys.executable)


@pytest.mark.parametrize("name, count", [("vbench", "16 of 16"), ("videophy2", "2 of 2")])
def test_format_2_official_results_are_reused(tmp_path, capsys, name, count):
    options = install_fake_scorers(tmp_path / "scorers")
    run = shutil.copytree(FORMAT_2 / name, tmp_path / "run")
    run_command(eval_min, "score", run, *options)
    assert f"Reused the results of {count}" in capsys.readouterr().out
    run_command(eval_min, "compare", FORMAT_2 / name, run, "--out", tmp_path / "report.html")
    assert run_table(capsys, name, run).items() <= read_means(FORMAT_2 / name).items()
    assert not any(",=b" in path.read_text() for path in run.rglob("*.csv"))

    # The golden test of the adapter's VERSION: scoring afresh gives the release's files.
    reused = {path: path.read_bytes() for path in run.glob("results/*/*/*")}
    shutil.rmtree(run / "results")
    run_command(eval_min, "score", run, *options)
    assert {path: path.read_bytes() for path in run.glob("results/*/*/*")} == reused
    assert vbench.VERSION == videophy.VERSION == 1


def test_format_2_scores_compare_with_the_same_judges(tmp_path, capsys, monkeypatch):
    old, new = (shutil.copytree(FORMAT_2 / "miniwan", tmp_path / name) for name in ("old", "new"))
    run_command(eval_min, "score", new)
    run_command(eval_min, "score", new, "--against", new)
    assert "Reused 4 of 4 results (verdict)" in capsys.readouterr().out
    command = "compare", old, new, "--out", tmp_path / "report.html"
    run_command(eval_min, *command)
    metrics = storage.read_json(tmp_path / "report.json")["runs"][1]["metrics"]
    differences = {name: metric["difference"]["value"] for name, metric in metrics.items()}
    expected = dict.fromkeys(["win rate", "physics", "semantics", "semantic score"], 0)
    assert differences == pytest.approx(expected, abs=1e-4)

    monkeypatch.setattr(eval_min.oracles, "VERSION", 2)
    run_command(eval_min, "score", new)
    with pytest.raises(SystemExit, match="the judge's model files, server or code differ"):
        run_command(eval_min, *command)


def test_format_2_phygenbench_scores_need_the_unedited_script():
    """If this fails, score_phygenbench was edited. Update the key only if grades are unchanged."""
    code_hash = evaluate.hash_code(eval_min.SCRIPT, "score_phygenbench")
    assert list(migrations.FORMAT_2_PHYGEN_STAGES) == [code_hash]
    judge = evaluate.JudgeRecord({"judge": "model"}, "current", ["earlier"])
    assert len(judge.extend_for_phygenbench(code_hash).equivalent_digests) == 2
    assert not judge.extend_for_phygenbench("edited").equivalent_digests


def test_format_1_official_results_open(tmp_path, capsys):
    run = shutil.copytree(FORMAT_2 / "videophy2", tmp_path / "run")
    for path in list(run.glob("results/*/*/*")):  # Format 1 had no subdirectory for the scorer.
        path.rename(path.parent.parent / path.name)
    assert run_table(capsys, "videophy2", run) == {"overall": 1, "sa": 4, "pc": 5}


def test_scorer_hash_covers_code_and_environment(tmp_path, monkeypatch):
    def hash_scorer():
        scorer = benchmarks.OfficialScorer(tmp_path, sys.executable, None)
        return scorer.hash_installation(tmp_path, benchmarks.list_code_files(tmp_path))

    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "env"))
    before = hash_scorer()
    for name in "pyvenv.cfg", "decord.py", "decord-0.6.0.dist-info/METADATA":
        storage.write_file(tmp_path / "env" / name, "")
    assert [name for name, x in hash_scorer().items() if x != before[name]] == ["python_digest"]
    storage.write_file(tmp_path / "model/net.py", "")
    assert hash_scorer()["source_digest"] != before["source_digest"]


def test_published_rater_output_is_read(tmp_path, capsys):
    # The layout and scores are those of VIDEOPHY2/examples/output_sa.csv and output_pc.csv in
    # Hritikbansal/videophy at 01d366c. The captions are replaced, and keep a comma.
    published = {"sa": [5, 5, 5, 5, 4, 5, 5, 5, 4, 4], "pc": [4, 5, 4, 5, 4, 4, 4, 4, 4, 4]}
    for task, scores in published.items():
        rows = [(n, f"A, {n}.", f"examples/A,_{n}_0.mp4", float(s)) for n, s in enumerate(scores)]
        with (tmp_path / f"output_{task}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("", "caption", "videopath", "score"), *rows])
    assert run_table(capsys, "videophy2", tmp_path) == {"overall": 1, "sa": 4.7, "pc": 4.2}


def build_phygen_item(category, retrieval):
    single = {"Retrieval Prompt": retrieval, "Statement": "true", "Antonym": "false"}
    return {
        "caption": category,
        "prompt": category,
        "law": "law",
        "physical_laws": "law",
        "main_category": category,
        "explicit_caption": "whole",
        "singleimage_question": [single, single | {"Retrieval Prompt": "Last Frame"}],
        "multiimage_question": {
            "Retrieval Prompt": retrieval,
            "Description1": "early",
            "Description2": "late",
        },
        "video_question": {f"Description{n}": str(n) for n in range(1, 5)},
    }


def test_phygenbench_stages_follow_the_key_frame():
    class KeyFrameJudge:
        def choose(self, questions, options):
            ((*images, question),) = questions
            if isinstance(images[0], label.SampledFrames):
                return [label.Answer([0, 0, 1, 0], False)]
            matches = {"key": [20], "true": [20], "early": [0, 20], "whole": [0, 20, 31]}
            yes = 0.9 if matches.get(question.split('"')[1]) == images else 0.1
            return [label.Answer([yes, 1 - yes], False)]

    # The key frame gives 0.9 + 0.9 / (0.9 + 0.1) and the last frame 0.1, so stage 1 sums to 1.9.
    # That is above its thresholds 1 and 1.5, and below 2.25.
    stages = eval_min.phygen_stages(
        KeyFrameJudge(), build_phygen_item("Force", "key"), np.arange(32), 16
    )
    assert stages == [2, 2, 2]


def test_phygenbench_unofficial_and_official(tmp_path, server, capsys):
    items = [
        build_phygen_item(c, "Middle Frame")
        for c in ("Force", "Physical Properties", "Chemical Properties")
    ]
    for name in (
        "prompts",
        "explicit_prompts",
        "single_question",
        "multi_question",
        "video_question",
    ):
        storage.write_json(tmp_path / f"PhyGenBench/{name}.json", items)
    generate_benchmark("phygenbench", tmp_path, tmp_path / "run")
    assert (tmp_path / "run/videos/output_video_3.mp4").exists()
    run_command(eval_min, "score", tmp_path / "run", "--judge-url", server.url)
    assert "unofficial" in capsys.readouterr().out
    assert read_means(tmp_path / "run") == pytest.approx(
        dict.fromkeys(["mechanics", "material", "average"], 2 / 3)
    )

    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    with judge_server.serving() as second:
        run_command(eval_min, "score", tmp_path / "copy", "--judge-url", second.url)
    assert "Reused" not in capsys.readouterr().out
    with pytest.raises(SystemExit, match=f"different judge configuration.*:{second.server_port}"):
        run_command(eval_min, "compare", tmp_path / "run", tmp_path / "copy")

    storage.write_json(
        results := tmp_path / "m.json",
        [item | {"m_average": g} for item, g in zip(items, (3, 1, 2), strict=True)],
    )
    with pytest.raises(SystemExit, match="3 of the 160"):
        run_table(capsys, "phygenbench", results)
    assert run_table(capsys, "phygenbench", results, "--subset") == pytest.approx(
        {"mechanics": 1, "material": 0.5, "average": 2 / 3}
    )


def test_paired_difference_cancels_prompt_variance():
    rng = np.random.default_rng(0)
    before = dict(enumerate(rng.random(100)))
    gain = eval_min.compute_difference(
        {k: v + rng.normal(0.01, 0.01) for k, v in reversed(before.items())}, before
    )
    assert 0.005 < gain.low < 0.01 < gain.high < 0.015 and gain.n == 100


def copy_scored_run(directory, figures=None, **settings):
    """Copy a scored directory, and change its record of how it was generated, or its metrics."""
    shutil.copytree(ROOT / "tests/format_1/scored", directory)
    record = directory / "generation.json"
    storage.write_json(record, storage.read_json(record) | settings)
    stored = storage.read_json(directory / "scores.json")
    stored["scores"]["benchmark"]["figures"] |= figures or {}
    storage.write_json(directory / "scores.json", stored)
    return directory


def test_report_names_models_and_keeps_user_files(tmp_path):
    # The first run is as a small VBench subset leaves it, with one value and no prompts.
    base = copy_scored_run(tmp_path / "base", {"physics": {"": 0.5}})
    model = {"lora": "high.st", "lora_low": "low.st", "lora_low_digest": "1234567890", "step": 250}
    trained = copy_scored_run(
        tmp_path / "trained", transformer="t.st", model_digest={"vae": "new"}, **model
    )
    run_command(eval_min, "compare", base, trained, "--out", out := tmp_path / "report.html")
    text = out.read_text()
    names = "miniwan, with the transformer t.st", "high.st", "low.st (12345678)", "at step 250"
    assert all(name in text for name in names) and "The same prompt and seed" in text
    assert "+0.140 [too few prompts for an interval]" in text

    comparing = "compare", base, copy_scored_run(tmp_path / "seed", seed=1), "--allow-differences"
    run_command(eval_min, *comparing, "--out", out)
    assert "and seed" not in out.read_text()
    assert (
        storage.read_json(out.with_suffix(".json"))["runs"][0]["metrics"]["physics"]["low"] is None
    )
    for path in out.with_suffix(".json"), out:
        path.write_text("The user's file")
        with pytest.raises(SystemExit, match=path.name):
            run_command(eval_min, *comparing, "--out", out)
        assert path.read_text() == "The user's file"
    with pytest.raises(SystemExit, match=r"would write scores\.json"):
        run_command(eval_min, *comparing, "--out", base / "scores.html")


def test_score_keeps_user_files_and_refuses_unused_options(tmp_path):
    run = copy_scored_run(tmp_path / "run")
    run_command(eval_min, "score", run)  # The file from before there was a ledger is replaced.
    edited = (run / "scores.json").read_text().replace("physics", "mine")
    for text in edited, '[{"another": "program"}]':
        (run / "scores.json").write_text(text)
        with pytest.raises(SystemExit, match=r"scores\.json.*Move it"):
            run_command(eval_min, "score", run)
        assert (run / "scores.json").read_text() == text
    with pytest.raises(SystemExit, match="--against does not run an official scorer"):
        run_command(eval_min, "score", run, "--against", run, "--rater", tmp_path)


def render_clip(scene, fault=world.LAWFUL, seed=0):
    """Return a clip of miniwan's world, whose physics and semantics are therefore known."""
    tracks = world.simulate([scene], [fault], random.Random(seed))
    return world.render([scene], tracks, world.SMALL_SIZE)[0].numpy()


def write_run(directory, faults, prompts=world.TEST_PROMPTS, **changes):
    """Write a run with one video for each fault. `changes` make the videos ignore the prompts."""
    rows = []
    for index, (prompt, fault) in enumerate(zip(prompts, faults, strict=False)):
        frames = render_clip(world.SCENES[prompt]._replace(**changes), fault, seed=index)
        video.write_video(path := directory / f"{index}.mp4", frames, world.FPS)
        rows.append({"prompt": prompt, "video": path})
    manifest.write_manifest(directory / "videos.jsonl", rows)
    return directory


def score_against(run, baseline):
    run_command(eval_min, "score", run, "--against", baseline, "--judge", "miniwan", *SMALL)


def test_win_rate_belongs_to_the_scored_run(tmp_path, capsys):
    better = write_run(tmp_path / "better", [world.LAWFUL] * 4)
    worse = write_run(tmp_path / "worse", ["floats", "vanishes", "floats", world.LAWFUL])

    # The better run wins three prompts, and the fourth is a tie.
    for run, baseline, rate in (better, worse, 3.5 / 4), (worse, better, 0.5 / 4):
        score_against(run, baseline)  # The second time, each has been scored against the other.
        assert read_means(run, "pce") == {"win rate": rate}
        capsys.readouterr()
        run_command(eval_min, "compare", baseline, run, "--out", tmp_path / "report.html")
        _, output = capsys.readouterr().out.split("win rate", 1)
        assert f"{rate - 0.5:+.3f} [" in output.splitlines()[1]
        assert f"The win rate of {run} is against {baseline}." in output
        assert "not distinguishable" in output and "needs at least 8 prompts" in output

    write_run(better, ["floats"] * 4)
    run_command(eval_min, "score", worse, "--judge", "miniwan", *SMALL)
    assert "win rate" not in capsys.readouterr().out  # It was over videos that have changed.


def test_report_concludes_and_marks_differences(tmp_path, page, capsys):
    prompts = [p for p in world.TEST_PROMPTS if "white" not in p][:10]
    alternating = [world.LAWFUL, "floats"] * 5
    base = write_run(tmp_path / "base", alternating, prompts)
    runs = [
        write_run(tmp_path / "lawful", [world.LAWFUL] * 10, prompts),
        write_run(tmp_path / "still", ["stands still"] * 10, prompts),
        write_run(tmp_path / "white", alternating[::-1], prompts, colour="white"),
    ]
    for run in runs:
        score_against(run, base)
    (blind := tmp_path / "vote #1.html").write_text("<title>Vote</title>")
    options = "--notes", HOSTILE, "--link", blind, "--link-text", HOSTILE
    run_command(eval_min, "compare", base, *runs, "--out", tmp_path / "r/report.html", *options)

    record = storage.read_json(tmp_path / "r/report.json")
    first, lawful, still, white = results = record["runs"]
    assert [x["conclusion"] for x in results] == [None, "better", "worse", "not distinguishable"]
    assert [x["semantics_worse"] for x in results] == [False, False, True, True]
    assert [x["metrics"]["win rate"]["value"] for x in results] == [0.5, 0.75, 0.25, 0.5]
    assert first["metrics"]["motion"]["difference"] is None and HOSTILE in record["notes"]
    assert still["metrics"]["motion"]["difference"]["high"] < 0
    summaries = [x["summary"] for x in results[1:]]
    assert capsys.readouterr().out.splitlines()[-3:] == summaries
    assert "clearly worse" in white["summary"] and "clearly" not in lawful["summary"]

    page.goto((tmp_path / "r/report.html").as_uri())
    assert page.locator(".conclusion").all_inner_texts() == summaries
    differences = [x["metrics"][name]["difference"] for name in first["metrics"] for x in results]
    expected = [bool(x) and (x["low"] > 0 or x["high"] < 0) for x in differences]
    assert [bool(x and x["excludes_zero"]) for x in differences] == expected
    assert [x.endswith("*") for x in page.locator(".difference").all_inner_texts()] == expected
    assert page.locator("img").count() == 1  # Only the plot. The note stays text.
    page.locator(".videos").first.scroll_into_view_if_needed()
    page.wait_for_function(
        "[...document.querySelectorAll('video')].slice(0, 2).every(v => v.currentTime > 0)"
    )
    page.get_by_role("link", name=HOSTILE).click()
    page.wait_for_function("document.title == 'Vote'")


def test_motion_measures_speed_at_any_resolution_and_ignores_noise():
    rng = np.random.default_rng(0)
    texture = cv2.resize(rng.integers(0, 256, (32, 64, 3), np.uint8), (512, 256))
    for pixels_per_frame in 2, 6:
        frames = np.stack([texture[:, pixels_per_frame * t :][:, :440] for t in range(5)])
        expected = pytest.approx(100 * 16 * pixels_per_frame / 256, rel=0.15)
        assert eval_min.compute_motion(frames, 16) == expected
        assert eval_min.compute_motion(frames[:, ::2, ::2], 16) == expected
    noisy = (texture + rng.normal(0, 3, (5, *texture.shape))).clip(0, 255).astype(np.uint8)
    assert eval_min.compute_motion(noisy, 16) < 1
    assert eval_min.compute_motion(noisy[:1], 16) == 0


def test_diversity_measures_distance_and_ignores_contrast():
    clip = render_clip(world.SCENES[world.TEST_PROMPTS[0]])
    assert eval_min.compute_diversity([clip, clip // 2 + 40]) == pytest.approx(0, abs=1e-3)
    values = [eval_min.compute_diversity([clip, np.roll(clip, shift, 2)]) for shift in (1, 3, 6)]
    assert 0 < values[0] < values[1] / 2 < values[2] / 2 < 0.5
    noise = np.random.default_rng(0).integers(0, 256, (3, *clip.shape), np.uint8)
    assert eval_min.compute_diversity(noise) == pytest.approx(1, abs=0.05)


def test_prompts_get_motion_and_diversity_until_their_code_changes(tmp_path, monkeypatch):
    (prompts := tmp_path / "prompts.txt").write_text("\n".join(world.TEST_PROMPTS[:2]))
    command = "generate", "--prompts", prompts, "--out", (run := tmp_path / "run"), *QUICK
    run_command(eval_min, *command, "--videos-per-prompt", 2)
    for count, message in (3, "--videos-per-prompt was 2"), (0, "must be from 1 to 100"):
        with pytest.raises(SystemExit, match=message):
            run_command(eval_min, *command, "--videos-per-prompt", count)
    run_command(eval_min, "score", run)
    means = read_means(run, "motion")
    assert means["motion"] > 0 and means["diversity"] > 0
    with monkeypatch.context() as patch:
        patch.setattr(evaluate, "read_video", lambda *_: pytest.fail("a video was measured again"))
        run_command(eval_min, "score", run)
    monkeypatch.setattr(eval_min, "compute_motion", lambda frames, fps: -1.0)
    run_command(eval_min, "score", run)
    assert read_means(run, "motion") == means | {"motion": -1}


@pytest.mark.parametrize("benchmark, guidance", [(None, {}), ("vbench", {"guidance": 6})])
def test_generation_uses_wans_negative_prompt(tmp_path, monkeypatch, benchmark, guidance):
    calls = []
    monkeypatch.setattr(generation, "generate_videos", lambda *args: calls.append(args))
    items = evaluate.build_items(["a"], 1)
    evaluate.generate_items(tmp_path, items, sampling.GenerationConfig(), None, benchmark)
    ((cfg, _, _, _, preset, *_),) = calls
    assert preset == guidance | sampling.WAN_NEGATIVE and cfg.guidance_reuse == 0


def test_benchmark_runs_are_compared(tmp_path, page, capsys):
    base, same, weak = (tmp_path / name for name in ("base", "same", HOSTILE))
    for out, guidance in (base, 4), (weak, 1):
        options = "--subset", 2, "--out", out, "--guidance", guidance, *QUICK
        run_command(eval_min, "generate", "--benchmark", "miniwan", *options)
        # Known videos replace the model's. Those of the weak run have the wrong colour.
        for row in manifest.read_manifest(out / "videos.jsonl", manifest.CLIPS):
            scene = world.SCENES[row.prompt]
            if out == weak:
                scene = scene._replace(colour="red" if scene.colour == "green" else "green")
            video.write_video(row.videos[0], render_clip(scene), world.FPS)
        run_command(eval_min, "score", out)
    run_command(eval_min, "score", weak, "--against", weak)
    assert read_means(weak, "pce") == {"win rate": 0.5}
    run_command(eval_min, "score", shutil.copytree(base, same), "--against", base)
    capsys.readouterr()
    run_command(eval_min, "compare", base, same, "--out", report := tmp_path / "report.html")
    output = capsys.readouterr().out
    assert output.count("+0.000 [+0.000, +0.000]") == 6
    assert "win rate" in output and "subset of 2" in output

    with pytest.raises(SystemExit, match=r"--guidance was 4\.0 and is now 1\.0"):
        run_command(eval_min, "compare", base, weak, "--out", report)
    run_command(eval_min, "compare", base, weak, "--out", report, "--allow-differences")
    page.goto(report.as_uri())
    assert HOSTILE in page.inner_text(".warning") and page.locator("img").count() == 1
    semantics = page.locator("tbody", has_text="semantic score").locator(".difference")
    assert semantics.last.inner_text().startswith("-0.")

    next(same.glob("videos/*-1.mp4")).write_bytes(next(weak.glob("videos/*")).read_bytes())
    with pytest.raises(SystemExit, match=r"no score in common.*videos have changed"):
        run_command(eval_min, "compare", base, same, "--out", report)


def test_guidance_reuse_is_a_difference_in_sampling(tmp_path):
    runs = copy_scored_run(tmp_path / "a"), copy_scored_run(tmp_path / "b", guidance_reuse=0.5)
    with pytest.raises(SystemExit, match=r"--guidance-reuse was 0\.0 and is now 0\.5"):
        run_command(eval_min, "compare", *runs, "--out", tmp_path / "report.html")


def test_curves(pairs, tmp_path):
    run_training(pairs, tmp_path / "sft", "--objective", "sft")
    run_training(pairs, tmp_path / "psdpo", "--val-share", 0.25, "--save-every", 3)
    drawing = "curves", tmp_path / "sft", tmp_path / "psdpo", "--out"
    run_command(eval_min, *drawing, tmp_path / "held-out.png")
    (tmp_path / "psdpo/validation.jsonl").unlink()
    run_command(eval_min, *drawing, tmp_path / "c.png")
    assert (tmp_path / "held-out.png").read_bytes() != (tmp_path / "c.png").read_bytes()
    colours = {
        colour for _, colour in Image.open(tmp_path / "c.png").convert("RGB").getcolors(10**6)
    }
    assert {(31, 119, 180), (255, 127, 14)} <= colours


def test_curves_skip_damaged_lines_and_keep_user_files(tmp_path):
    log = [{"step": n, "stage": 1 + (n > 2), "loss": 1 / n} for n in range(1, 5)]
    damage = '\n{"st\0\n7\n{"lots": 1}\n{"step": "x", "loss": 1}\n{"step": 2, "loss": null}\n'
    storage.write_file(tmp_path / "metrics.jsonl", damage + storage.format_json_lines(log))
    storage.write_file(tmp_path / "validation.jsonl", damage)
    run_command(eval_min, "curves", tmp_path, "--out", out := tmp_path / "c.png")
    storage.write_file(tmp_path / "metrics.jsonl", storage.format_json_lines(log))
    (tmp_path / "validation.jsonl").unlink()
    run_command(eval_min, "curves", tmp_path, "--out", tmp_path / "undamaged.png")
    assert out.read_bytes() == (tmp_path / "undamaged.png").read_bytes()
    out.write_bytes(b"The user's picture")
    with pytest.raises(SystemExit, match=r"c\.png.*Move it"):
        run_command(eval_min, "curves", tmp_path, "--out", out)


def test_portrait_video_has_the_motion_of_its_transpose(tmp_path):
    """A landscape crop would remove the object, which moves near the top."""
    portrait = np.zeros((9, 208, 120, 3), np.uint8)
    for index, frame in enumerate(portrait):
        frame[10:40, 10 + 6 * index : 40 + 6 * index] = 255
    motions = []
    for name, frames in ("portrait", portrait), ("landscape", portrait.swapaxes(1, 2).copy()):
        video.write_video(path := tmp_path / f"{name}.mp4", frames, 16)
        motions.append(eval_min.measure_videos([path], video.ClipSpec(81, 480, 832, 16))["motion"])
    assert motions[0] == pytest.approx(motions[1], rel=0.2) and motions[0] > 10


def test_unfinished_generation_is_named_as_the_cause(tmp_path):
    run_command(
        eval_min, "generate", "--benchmark", "miniwan", "--subset", 1, *QUICK, "--out", tmp_path
    )
    next(tmp_path.glob("videos/*.mp4")).unlink()
    with pytest.raises(SystemExit, match=r"1 of 4 videos are missing.*`generate` command"):
        run_command(eval_min, "score", tmp_path)
