"""Read VBench's prompts and result files, and run its scripts."""

import math
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from psdpo_kit.core import console, storage
from psdpo_kit.core.errors import UserError, raise_if_errors, require
from psdpo_kit.core.manifest import Record, Row
from psdpo_kit.evaluate.benchmarks import OfficialScorer, find_file, list_code_files, list_pending
from psdpo_kit.evaluate.results import EvaluationRun, JudgeRecord

VERSION = 1  # Raise this when the scorer is given other videos or other options.
INFO_NAME = "VBench_full_info.json"
AUGMENTED_NAME = "all_dimension_aug_wanx_seed42.txt"
LONG_SECONDS = 5  # VBench requires VBench-Long from this duration on. Wan's clips last 5.06 s.
FLICKER = "temporal_flickering"  # It takes 25 videos a prompt, and a filter keeps 5 static ones.
SEGMENT_SUFFIX = r"_(?:\d+|full)"  # VBench-Long adds this to the names of the segments it cuts.
# VBench-Long takes the videos' suffix from the first entry of their directory, after creating a
# subdirectory there. This runs a script with os.listdir returning .mp4 files first.
LAUNCHER = """
import os, runpy, sys
listdir = os.listdir
os.listdir = lambda *a, **k: sorted(listdir(*a, **k), key=lambda x: not str(x).endswith(".mp4"))
del sys.argv[0]
sys.path[0] = os.path.dirname(sys.argv[0])
runpy.run_path(sys.argv[0], run_name="__main__")
"""


class Result(NamedTuple):
    score: float
    by_prompt: dict[str, float]  # These have the score's scale, but their mean may differ.


def load_items(source: Path | None, short_prompts: bool) -> list[Record]:
    """Return the items. Unless `short_prompts`, their texts are Wan's rewritten prompts."""
    info = storage.read_json(find_file(source, INFO_NAME))
    texts = [entry["prompt_en"] for entry in info]
    if not short_prompts:
        texts = storage.read_text(find_file(source, AUGMENTED_NAME)).strip().split("\n")
        message = f"{AUGMENTED_NAME} has {len(texts)} lines for {len(info)} prompts."
        require(len(texts) == len(info), message)
    items: dict[str, Record] = {}
    for entry, text in zip(info, texts, strict=True):
        prompt = entry["prompt_en"]
        require(Path(prompt).name == prompt, f"{prompt!r} is not a valid file name.")
        item = items.setdefault(prompt, {"prompt": prompt, "text": text.strip(), "group": []})
        item["group"] += entry["dimension"]  # VBench lists two of its prompts twice.
        item["names"] = [f"{prompt}-{i}.mp4" for i in range(25 if FLICKER in item["group"] else 5)]
    return list(items.values())


def is_long(run: EvaluationRun) -> bool:
    return bool(run.settings["frames"] / run.settings["fps"] >= LONG_SECONDS)


def score_run(
    run: EvaluationRun, scorer: OfficialScorer, dimensions: Iterable[str]
) -> tuple[JudgeRecord, dict[str, Result]]:
    """Return the scorer's record and each dimension's result. Stored results are reused."""
    root = find_file(scorer.source, "static_filter.py").parent
    code = [*root.glob("*.py"), find_file(scorer.source, INFO_NAME)]
    code += list_code_files(root / "vbench") + list_code_files(root / "vbench2_beta_long")
    judge_name = "VBench-Long" if is_long(run) else "VBench"
    judge = JudgeRecord({"judge": judge_name} | scorer.hash_installation(root, code))
    directory = run.open_results_directory(judge, "vbench", VERSION)
    rows = {name: [row for row in run.rows if name in row.fields["group"]] for name in dimensions}
    raise_if_errors([name for name in rows if not rows[name]], "this subset has no videos for")
    paths = {name: directory / f"{name}_eval_results.json" for name in rows}
    for name in list_pending(paths, "dimensions"):
        videos = {row.videos[0].name: row for row in rows[name]}
        score_dimension(name, videos, is_long(run), scorer, paths[name], name == FLICKER)
    return judge, read_results(directory)


def check_scorer(run: EvaluationRun, scorer: OfficialScorer, dimensions: Iterable[str]) -> None:
    """Try each dimension on two videos, which are renamed after that dimension's first prompt."""
    rows = run.get_smoke_test_rows()
    items = load_items(scorer.source, short_prompts=True)
    with tempfile.TemporaryDirectory() as directory:
        for name in dimensions:
            if name != "color":  # This dimension has no score unless it detects its object.
                names = next(item["names"] for item in items if name in item["group"])
                videos = dict(zip(names, rows, strict=False))
                score_dimension(name, videos, is_long(run), scorer, Path(directory, name), False)
    console.log_info("The scorer passed the check.")


def score_dimension(
    dimension: str,
    videos: dict[str, Row],
    use_long: bool,
    scorer: OfficialScorer,
    output_path: Path,
    use_static_filter: bool,
) -> None:
    """Score one dimension into `output_path`. `videos` maps file names to rows."""
    root = find_file(scorer.source, "static_filter.py").parent
    prompts = {name.rpartition("-")[0] for name in videos}
    info = storage.read_json(find_file(scorer.source, INFO_NAME))
    output_path.parent.mkdir(parents=True, exist_ok=True)
    # VBench-Long would reuse the segments in an existing directory.
    with tempfile.TemporaryDirectory(dir=output_path.parent.absolute()) as name:
        workspace = Path(name)
        staged = workspace / "videos"
        staged.mkdir()
        for video, row in videos.items():
            (staged / video).symlink_to(row.videos[0].resolve())
        storage.write_json(workspace / INFO_NAME, [x for x in info if x["prompt_en"] in prompts])
        options = ["--dimension", dimension, "--output_path", workspace / "out"]
        options += ["--full_json_dir", workspace / INFO_NAME]
        if use_long:
            options += ["--mode", "long_vbench_standard", "--dev_flag"]
            options += ["--static_filter_flag"] * use_static_filter
        elif use_static_filter:
            paths = "--videos_path", staged, "--result_path", workspace
            scorer.run_script(root / "static_filter.py", root, *paths)
            staged = workspace / "filtered_videos"
            require(any(staged.glob("*.mp4")), "VBench's static filter kept no video.")
        script = root / ("vbench2_beta_long/eval_long.py" if use_long else "evaluate.py")
        scorer.run_script(
            script, root, "--videos_path", staged, *options, launcher=["-c", LAUNCHER]
        )
        # VBench only warns about a video that it does not find, and then scores the rest.
        for entry in storage.read_json(find_file(workspace, "results_*_full_info.json")):
            names = (Path(path).name for path in entry["video_list"])
            listed = {re.sub(rf"{SEGMENT_SUFFIX}\.mp4$", ".mp4", name) for name in names}
            missing = videos.keys() & {f"{entry['prompt_en']}-{i}.mp4" for i in range(5)} - listed
            was_filtered = use_static_filter and not use_long  # The filter removes videos.
            require(not missing or was_filtered, f"VBench did not find the videos {missing}.")
        result = find_file(workspace, "results_*_eval_results.json")
        count = len(read_results(result).get(dimension, Result(0, {})).by_prompt)
        require(count, f"VBench scored no video for {dimension}.")
        console.log_info(f"{dimension}: {count} of {len(prompts)} prompts have scored videos.")
        storage.write_file(output_path, result.read_bytes())


def read_results(source: Path) -> dict[str, Result]:
    """Read a result file, or a directory of them. An entry's first element is its score."""
    results: dict[str, Result] = {}
    for path in [source] if source.is_file() else sorted(source.rglob("*eval_results.json")):
        for name, entry in storage.read_json(path).items():
            try:
                score, by_prompt = float(entry[0]), average_details(name, *entry[1:2])
            except (TypeError, ValueError, LookupError):
                raise UserError(f"{path} has no readable score for {name}.") from None
            label = f"{path}: {name}"
            require(all(map(math.isfinite, [score, *by_prompt.values()])), f"{label} is NaN.")
            require(score or by_prompt, f"{label} is 0 because no video was scored.")
            require(-1 <= score <= 1, f"{label} is {score}, not from -1 to 1.")
            message = f"{source} holds two different scores for {name}. Remove the stale one."
            require(results.setdefault(name, Result(score, by_prompt)).score == score, message)
    return results


def average_details(dimension: str, details: Sequence[Record] = ()) -> dict[str, float]:
    """Return each prompt's mean result. VBench gives imaging_quality's out of 100."""
    scale = 100 if dimension == "imaging_quality" else 1
    values = defaultdict(list)
    for detail in details:
        prompt = re.sub(rf"-\d+({SEGMENT_SUFFIX})?(\.\w+)?$", "", Path(detail["video_path"]).name)
        values[prompt].append(float(detail["video_results"]) / scale)
    return {prompt: sum(scores) / len(scores) for prompt, scores in values.items()}
