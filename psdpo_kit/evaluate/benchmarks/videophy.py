"""Read VideoPhy-2's test set, run its rater, and read the rater's files."""

import csv
import io
import re
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from psdpo_kit.core import console, manifest, storage
from psdpo_kit.core.errors import UserError, raise_if_errors, require
from psdpo_kit.core.manifest import Record, Row
from psdpo_kit.evaluate import benchmarks
from psdpo_kit.evaluate.benchmarks import OfficialScorer, find_file
from psdpo_kit.evaluate.results import EvaluationRun, JudgeRecord

VERSION = 1  # Raise this when the rater is given other videos, captions or options.
CATEGORIES = {"sports and physical activities": "activity", "object interactions": "interaction"}
TASKS = "sa", "pc"
MAX_UNRATED = 0.05  # If a larger fraction of the videos lacks a rating, the rater is not working.
FORMULA_START = r"(?=\s*[-=+@])"  # A spreadsheet evaluates such a cell, unless ' precedes it.


def get_subsets(record: Record) -> list[str]:
    """Return the subsets that a row of the test file is in: hard, activity or interaction."""
    is_hard = str(record.get("is_hard")).lower() in ("1", "1.0", "1,0", "true")
    category = CATEGORIES.get(str(record.get("category")).lower())
    return ["hard"] * is_hard + ([category] if category else [])


def load_items(source: Path | None, short_prompts: bool) -> list[Record]:
    """Return an item for each prompt of the test file, which has a row per prompt and model."""

    def parse_row(_: str, record: Record) -> Record:
        return record | {"caption": manifest.parse_text(record.get("caption"), "caption")}

    path = source if source and source.is_file() else find_file(source, "videophy2_test.csv")
    records = manifest.parse_rows(path, parse_row, "caption")
    has_subsets = {"is_hard", "category"} <= records[0].keys()
    require(has_subsets, f"{path} lacks is_hard or category. Table 3 needs videophy2_test.csv.")
    items: dict[str, Record] = {}
    for record in records:
        name = f"{len(items) + 1:03}.mp4"
        text = record.get("upsampled_caption") or ""
        item = items.setdefault(record["caption"], {"names": [name], "group": [], "text": ""})
        item["group"] = item["group"] or get_subsets(record)
        item["text"] = item["text"] or ("" if short_prompts or text.lower() == "nan" else text)
    if not short_prompts and (count := sum(not item["text"] for item in items.values())):
        console.log_info(f"{count} prompts have no upsampled caption, and use their short one.")
    return [item | {"prompt": key, "text": item["text"] or key} for key, item in items.items()]


def find_rater(scorer: OfficialScorer) -> tuple[Path, Path]:
    """Return the rater's script and its model's directory."""
    if scorer.rater is None or not scorer.rater.is_dir():
        raise UserError("--rater must name a download of videophysics/videophy_2_auto.")
    # The repository has another inference.py, for the first VideoPhy.
    is_inside = scorer.source and scorer.source.name == "VIDEOPHY2"
    script = find_file(scorer.source, "inference.py" if is_inside else "VIDEOPHY2/inference.py")
    return script, scorer.rater.absolute()


def score_run(run: EvaluationRun, scorer: OfficialScorer) -> tuple[JudgeRecord, list[Record]]:
    """Return the rater's record and each video's ratings. Stored ratings are reused."""
    script, model = find_rater(scorer)
    settings = {"judge": "VideoPhy-2's own rater"}
    settings["rater_digest"] = benchmarks.hash_contents(model, list(model.glob("[!.]*")))
    settings |= scorer.hash_installation(script.parent, benchmarks.list_code_files(script.parent))
    judge = JudgeRecord(settings)
    directory = run.open_results_directory(judge, "videophy", VERSION)
    return judge, rate_videos(run.rows, scorer, directory)


def check_scorer(run: EvaluationRun, scorer: OfficialScorer) -> None:
    """Try the rater on two videos, and keep nothing."""
    with tempfile.TemporaryDirectory() as directory:
        ratings = rate_videos(run.get_smoke_test_rows(), scorer, Path(directory))
    require(not list_unrated(ratings), "the rater could not parse its model's reply.")
    console.log_info("The scorer passed the check.")


def write_csv(path: Path, rows: Iterable[Iterable[object]]) -> None:
    csv.writer(buffer := io.StringIO()).writerows(rows)
    storage.write_file(path, buffer.getvalue())


def copy_without_formulas(source: Path, destination: Path) -> None:
    """Copy a CSV file so that a spreadsheet shows every cell as text. This is idempotent."""
    rows = csv.reader(io.StringIO(storage.read_text(source)))
    write_csv(destination, ([re.sub(f"^{FORMULA_START}", "'", x) for x in row] for row in rows))


def rate_videos(rows: Sequence[Row], scorer: OfficialScorer, directory: Path) -> list[Record]:
    """Rate the videos, and keep the rater's output_sa.csv and output_pc.csv in `directory`."""
    script, model = find_rater(scorer)
    paths = {task: directory / f"output_{task}.csv" for task in TASKS}
    for path in filter(Path.exists, paths.values()):
        copy_without_formulas(path, path)
    for task in benchmarks.list_pending(paths, "tasks"):
        with tempfile.TemporaryDirectory() as workspace:
            input_csv, output_csv = Path(workspace, "in.csv"), Path(workspace, "out.csv")
            inputs = [(row.videos[0].absolute(), row.prompt) for row in rows]
            write_csv(input_csv, [("videopath", "caption"), *inputs])
            options = "--checkpoint", model, "--output_csv", output_csv, "--task", task
            scorer.run_script(script, script.parent, "--input_csv", input_csv, *options)
            require(output_csv.exists(), f"the rater wrote no {task} scores.")
            rated_names = {Path(video).name for video in read_task(output_csv)}
            missing = {row.videos[0].name for row in rows} - rated_names
            require(not missing, f"the rater's output is missing {sorted(missing)[:20]}.")
            copy_without_formulas(output_csv, paths[task])
    fields = {row.videos[0].name: {k: row.fields[k] for k in ("prompt", "group")} for row in rows}
    return [record | fields[Path(record["video"]).name] for record in read_results(directory)]


def parse_rating(record: Record, name: str) -> float | None:
    """Return a rating from 1 to 5, or None for the 0 that stands for an unparsed reply."""
    value = manifest.parse_number(record.get(name), name)
    video = record.get("videopath", "the video")
    require(value == 0 or 1 <= value <= 5, f"{video} has {name} {value:g}, not 1 to 5")
    return value or None


def list_unrated(ratings: Sequence[Record]) -> list[str]:
    """Return the prompts of the videos that lack a rating."""
    return [record["prompt"] for record in ratings if None in (record["sa"], record["pc"])]


def read_task(path: Path) -> dict[str, tuple[str, float | None]]:
    """Read each video's caption and score from one of the rater's files."""

    def parse_row(_: str, record: Record) -> tuple[str, tuple[str, float | None]]:
        caption = re.sub(f"^'{FORMULA_START}", "", record.get("caption", ""))
        return record["videopath"], (caption, parse_rating(record, "score"))

    rows = manifest.parse_rows(path, parse_row, "videopath")
    require(len(dict(rows)) == len(rows), f"{path} lists a video twice.")
    is_constant = len(rows) >= 20 and len({score for _, (_, score) in rows}) == 1
    require(not is_constant, f"{path} gives every video the same score.")
    return dict(rows)


def read_ratings(results: Path) -> list[Record]:
    """Read a directory with the rater's two files, or one file with sa and pc columns."""

    def parse_row(_: str, record: Record) -> Record:
        scores = {task: parse_rating(record, task) for task in TASKS}
        return {"prompt": record.get("caption", ""), "group": get_subsets(record), **scores}

    if results.is_file():
        return manifest.parse_rows(results, parse_row, "sa")
    for task in TASKS:
        if len(paths := sorted(map(str, results.rglob(f"output_{task}.csv")))) > 1:
            raise_if_errors(paths, "--results must hold only one of these ratings")
    sa, pc = (read_task(find_file(results, f"output_{task}.csv")) for task in TASKS)
    if len({Path(video).name for video in sa}) == len(sa):  # Their directory may have been moved.
        sa, pc = ({Path(video).name: x for video, x in task.items()} for task in (sa, pc))
    require(sa.keys() == pc.keys(), f"only one task rated {sorted(sa.keys() ^ pc.keys())[:20]}.")
    return [
        {"video": video, "prompt": caption, "sa": score, "pc": pc[video][1], "group": []}
        for video, (caption, score) in sa.items()
    ]


def read_results(results: Path, source: Path | None = None, subset: bool = False) -> list[Record]:
    """Read the ratings, and put each video in the subsets that the test file `source` gives."""
    ratings = read_ratings(results)
    unrated = list_unrated(ratings)
    message = f"The rater could not parse its model's reply for {len(unrated)} videos"
    if len(unrated) > min(max(1, MAX_UNRATED * len(ratings)), len(ratings) - 1):
        raise_if_errors(unrated, f"too few ratings in {results}. {message} of {len(ratings)}")
    if unrated:  # Standard output may have to be JSON.
        print(f"{message}. Left out:", *unrated, sep="\n  ", file=sys.stderr)
    if source is None:
        return ratings
    groups = {item["prompt"]: item["group"] for item in load_items(source, short_prompts=True)}
    captions = {record["prompt"] for record in ratings}
    raise_if_errors(sorted(captions - groups.keys()), f"{source} lacks these rated prompts")
    missing = [] if subset else sorted(groups.keys() - captions)
    raise_if_errors(missing, "without --subset, these prompts need ratings")
    return [record | {"group": groups[record["prompt"]]} for record in ratings]
