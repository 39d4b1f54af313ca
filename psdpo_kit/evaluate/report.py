"""Report scores as text, as an HTML page and as JSON, and plot training curves."""

import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from psdpo_kit.core import console, pages, provenance, storage
from psdpo_kit.core.errors import raise_if_errors, require
from psdpo_kit.core.manifest import Record
from psdpo_kit.core.stats import ConfidenceInterval, estimate_mean
from psdpo_kit.evaluate.results import (
    JUDGE_CHANGED,
    JUDGE_DIGEST,
    MANIFEST_NAME,
    SCORES_NAME,
    EvaluationRun,
    Metrics,
)

Scores = dict[str, Record]  # A run's sections of scores.json, by kind.
Difference = Callable[[dict[str, float], dict[str, float]], ConfidenceInterval]

MIN_PROMPTS = 8  # A bootstrap over fewer prompts excludes zero far more often than 5% of the time.
GALLERY_SIZE = 40  # The page shows about this many prompts, spaced evenly over the list.
KINDS = "pce", "benchmark", "semantic", "motion"  # In the order of the report.
SEMANTIC_METRICS = "semantic score", "semantics", "sa", "semantic"
PHYSICS_METRICS = "win rate", "physics", "pc", "quality"  # Each is plotted against the one above.
# These identify a run's model, so compared runs may differ in them.
MODEL_FILES = "model", "transformer", "transformer_low", "lora", "lora_low"
MODEL_SETTINGS = *MODEL_FILES, *(f"{name}_digest" for name in MODEL_FILES), "step", "fast"


@dataclass(frozen=True)
class ReportOptions:
    """Where the report goes, and what it adds to the scores."""

    out: Path = Path("report.html")  # The .html file to write. A .json is written beside it.
    allow_differences: bool = False  # Compare runs that differ in judge or sampling, and warn.
    notes: tuple[str, ...] = ()  # Sentences to show under the conclusions.
    link: str | None = None  # A file or an http(s) URL for the page to link to.
    link_text: str | None = None  # The text of that link. None shows its target.


# One run's scores ---------------------------------------------------------------------------------


def read_current_scores(run: EvaluationRun, runs: Sequence[EvaluationRun] = ()) -> Scores:
    """Return a run's scores. A win rate gains its opponent's name, or is dropped if it is stale."""
    scores = run.read_scores()
    if section := scores.get("pce"):
        digest = section["judge"]["against_digest"]
        section["opponent"] = next((str(x.path) for x in runs if x.digest == digest), None)
        if not section["opponent"] and "against" in section:
            path = (run.path / section["against"]).resolve()
            section["opponent"] = os.path.relpath(path)
            if (path / MANIFEST_NAME).exists() and EvaluationRun(path, False).digest != digest:
                del scores["pce"]
    return {kind: scores[kind] for kind in [*KINDS, *scores] if kind in scores}


def format_interval(interval: ConfidenceInterval, sign: str = "") -> str:
    if interval.n < 2:
        return f"{interval.value:{sign}.3f} [too few prompts for an interval]"
    return f"{interval:{sign}.3f}"


def format_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def format_metrics(metrics: Metrics) -> str:
    """Return a line for each metric, with its mean, its interval and its number of prompts."""
    means = {name: estimate_mean([*values.values()]) for name, values in metrics.items()}
    return format_table(
        [[name, format_interval(x), f"n = {x.n}" if x.n > 1 else ""] for name, x in means.items()]
    )


def describe_section(run: EvaluationRun, section: Record) -> list[str]:
    """Return the notes on one kind of score: its judge, its opponent and its gaps."""
    judge = section["judge"]
    server = f" on {judge['judge_url']}" if judge.get("judge_url") else ""
    subset = f", on a subset of {n} prompts" if (n := run.settings.get("subset")) else ""
    notes = [f"{', '.join(section['figures'])}: judged by {judge['judge']}{server}{subset}."]
    if "opponent" in section:
        opponent = section["opponent"] or "a run whose name was not recorded"
        opponent = "itself" if opponent == str(run.path) else opponent
        notes.append(f"The win rate of {run.path} is against {opponent}.")
    if count := len(section.get("unread", ())):
        notes.append(f"Videos of {run.path} that lack a rating, and are left out: {count}.")
    if not any(name.endswith("_digest") for name in judge.keys() - {"against_digest"}):
        notes.append(f"The scores of {run.path} record only their judge's name, not its contents.")
    return notes


def print_scores(run: EvaluationRun) -> None:
    """Print every stored score of a run."""
    for section in read_current_scores(run).values():
        lines = *describe_section(run, section), format_metrics(section["figures"])
        console.log_info("\n".join(lines))
    console.log_info("Brackets are 95% bootstrap intervals over prompts.")


# Comparing runs -----------------------------------------------------------------------------------


def add_opponent_win_rate(runs: Sequence[EvaluationRun], scores: Sequence[Scores]) -> None:
    """Give one run a win rate of 0.5 over itself, if all the others' rates are over that run."""
    sections = [run_scores.get("pce") for run_scores in scores]
    digests = [section and section["judge"]["against_digest"] for section in sections]
    for opponent in (run.digest for run in runs if run.digest in digests):
        if all(opponent in (run.digest, x) for run, x in zip(runs, digests, strict=True)):
            section = scores[digests.index(opponent)]["pce"]
            figures = {"win rate": dict.fromkeys(section["figures"]["win rate"], 0.5)}
            for run, run_scores in zip(runs, scores, strict=True):
                if run.digest == opponent:
                    run_scores["pce"] = section | {"figures": figures}
            return


def select_common_scores(runs: Sequence[EvaluationRun]) -> tuple[list[Scores], list[str]]:
    """Return each run's scores of the kinds that all runs have, and notes on what is left out."""
    scores = [read_current_scores(run, runs) for run in runs]
    notes = [
        f"Scores of {run.path} are left out, because videos have changed since `score` ran."
        for run, run_scores in zip(runs, scores, strict=True)
        if run.read_record().get("scores", {}).keys() - run_scores.keys()
    ]
    add_opponent_win_rate(runs, scores)
    kinds = [kind for kind in dict.fromkeys([*KINDS, *scores[0]]) if all(kind in x for x in scores)]
    message = "these runs have no score in common. Run `score` on each."
    require(kinds or not any(scores), " ".join([message, *notes]))
    if names := {name for x in scores for kind in x.keys() - kinds for name in x[kind]["figures"]}:
        notes.append(f"Only some runs have these, which are left out: {', '.join(sorted(names))}")
    return [{kind: run_scores[kind] for kind in kinds} for run_scores in scores], notes


def list_differences(runs: Sequence[EvaluationRun], scores: Sequence[Scores]) -> list[str]:
    """List how the runs differ in sampling and in judges. Their models may differ."""
    differences = [
        f"only one of {runs[0].path} and {run.path} records how it was generated"
        for run in runs
        if bool(run.settings) != bool(runs[0].settings)
    ]

    def compare_records(records: list[Record], ignored: Sequence[str], predicate: str) -> None:
        expected: Record = {}  # A setting is compared with the first record that has it.
        for run, record in zip(runs, records, strict=True):
            expected = record | expected
            changes = provenance.describe_differences(expected, record, (*ignored, JUDGE_DIGEST))
            if not changes and provenance.describe_differences(expected, record, ignored):
                changes = [JUDGE_CHANGED]
            differences.extend(f"{run.path} {predicate}: {change}" for change in changes)

    settings = [run.settings for run in runs]
    compare_records(settings, MODEL_SETTINGS, "was generated with other settings")
    for kind in scores[0]:
        judges = [run_scores[kind]["judge"] for run_scores in scores]
        for section in (run_scores[kind] for run_scores in scores):
            for judge in judges:
                if judge.get(JUDGE_DIGEST) in section.get("equivalent_digests", ()):
                    judge[JUDGE_DIGEST] = section["judge"][JUDGE_DIGEST]
        compare_records(judges, (), "has a different judge configuration")
    return list(dict.fromkeys(differences))


def get_sign(difference: ConfidenceInterval | None) -> int:
    """Return 1 or -1 if the interval lies above or below zero, and otherwise 0."""
    if difference is None or difference.n < MIN_PROMPTS:
        return 0
    return (difference.low > 0) - (difference.high < 0)


def describe_model(run: EvaluationRun) -> Record:
    """Return a run's name, model and LoRA. A hash distinguishes files of the same name."""
    settings = run.settings

    def describe_file(key: str, role: str = "") -> list[str]:
        digest = settings.get(f"{key}_digest")
        suffix = f" ({digest[:8]})" if isinstance(digest, str) else ""
        return [f"{role}{settings[key]}{suffix}"] if settings.get(key) else []

    model = describe_file("model") + describe_file("transformer", "with the transformer ")
    model += describe_file("transformer_low", "low-noise expert: ")
    lora = describe_file("lora") + describe_file("lora_low", "low-noise expert: ")
    lora += [f"in training, at step {settings['step']}"] if "step" in settings else []
    default = "none" if settings else "not recorded"
    names = ", ".join(model) or default, ", ".join(lora) or default
    return {"name": str(run.path), "model": names[0], "lora": names[1]}


def compute_conclusion(result: Record, baseline: EvaluationRun, scores: Scores) -> Record:
    """Conclude from the win rate's interval, if the run has a win rate over the baseline."""
    means, differences = result["means"], result["differences"]
    declined = [name for name in SEMANTIC_METRICS if get_sign(differences.get(name)) < 0]
    conclusion = summary = None
    if "win rate" in differences and scores["pce"]["judge"]["against_digest"] == baseline.digest:
        sign = get_sign(differences["win rate"])
        conclusion = {1: "better", -1: "worse", 0: "not distinguishable"}[sign]
        summary = f"{result['name']} is {conclusion} {'than' if sign else 'from'} {baseline.path}: "
        summary += f"win rate {format_interval(means['win rate'])}."
        if means["win rate"].n < MIN_PROMPTS:
            summary += f" A conclusion needs at least {MIN_PROMPTS} prompts."
        if declined:
            change = format_interval(differences[declined[0]], "+")
            summary += f" Its semantic score is clearly worse: {change}."
    return {"conclusion": conclusion, "semantics_worse": bool(declined), "summary": summary}


def summarize_runs(
    runs: Sequence[EvaluationRun], scores: Sequence[Scores], compute_difference: Difference
) -> list[Record]:
    """Return each run's model, means, differences from the first run, and conclusion."""
    metrics = [{k: v for x in each.values() for k, v in x["figures"].items()} for each in scores]
    names = [name for name in metrics[0] if all(name in values for values in metrics)]
    results: list[Record] = []
    parent = os.path.commonpath([Path(os.path.abspath(run.path)).parent for run in runs])
    for run, run_scores, values in zip(runs, scores, metrics, strict=True):
        result = describe_model(run) | {"label": os.path.relpath(run.path, parent)}
        result["means"] = {name: estimate_mean([*values[name].values()]) for name in names}
        result["differences"] = {
            name: compute_difference(values[name], metrics[0][name]) for name in names if results
        }
        results.append(result | compute_conclusion(result, runs[0], run_scores))
    return results


def serialize_result(result: Record) -> Record:
    """Return a run's entry in report.json. An interval of fewer than two values has null ends."""

    def serialize(interval: ConfidenceInterval) -> Record:
        return {key: x if math.isfinite(x) else None for key, x in interval._asdict().items()}

    metrics = {name: serialize(x) | {"difference": None} for name, x in result["means"].items()}
    for name, x in result["differences"].items():
        metrics[name]["difference"] = serialize(x) | {"excludes_zero": bool(get_sign(x))}
    kept = {key: value for key, value in result.items() if key not in ("means", "differences")}
    return kept | {"metrics": metrics}


def format_comparison(results: Sequence[Record]) -> str:
    """Return the tables of the runs' models and of their metrics."""
    models = [["Run", "Model", "LoRA"], *([x["name"], x["model"], x["lora"]] for x in results)]
    rows = [["Metric", "n", "Run", "Score", "Difference from the first"]]
    for name in results[0]["means"]:
        for result in results:
            mean, difference = result["means"][name], result["differences"].get(name)
            label = ["" if difference else name, str(mean.n) if mean.n > 1 else ""]
            change = format_interval(difference, "+") if difference else ""
            marker = " *" if get_sign(difference) else ""
            rows.append([*label, result["name"], format_interval(mean), change + marker])
    return "\n\n".join(format_table(table) for table in (models, rows) if table[1:])


def build_gallery(runs: Sequence[EvaluationRun], page: Path) -> Record:
    """Return some prompts, each with the URL of every run's first video of it."""
    videos = [{row.prompt: row.videos[0] for row in reversed(run.rows)} for run in runs]
    prompts = list(dict.fromkeys(row.prompt for row in runs[0].rows))
    seeds = {run.settings.get("seed") for run in runs}
    names = {tuple(row.videos[0].name for row in run.rows) for run in runs}  # They hold the index.
    return {
        "same_seeds": len(seeds) == len(names) == 1 and None not in seeds,
        "gallery": {
            prompt: [pages.get_relative_url(paths[prompt], page) for paths in videos]
            for prompt in prompts[:: max(1, len(prompts) // GALLERY_SIZE)]
        },
    }


def write_report(
    directories: Sequence[Path], options: ReportOptions, compute_difference: Difference
) -> None:
    """Compare each run with the first: in the terminal, on a page, and in a .json beside it."""
    page, notes, link = options.out, options.notes, options.link
    require(len(directories) > 1, "compare needs at least two directories.")
    pages.check_page_path(page)
    json_path = page.with_suffix(".json")
    require(json_path.name != SCORES_NAME, f"--out={page} would write {SCORES_NAME}. Rename it.")
    ledger = storage.OutputLedger(page.parent / storage.LEDGER_NAME)
    ledger.check(json_path)
    runs = [EvaluationRun(directory) for directory in directories]
    for run in runs[1:]:
        runs[0].pair_rows(run)  # This raises an error if the prompts differ.
    scores, omissions = select_common_scores(runs)
    warnings = list_differences(runs, scores)
    heading = "these runs differ in more than the model. --allow-differences compares them anyway"
    raise_if_errors([] if options.allow_differences else warnings, heading)

    results = summarize_runs(runs, scores, compute_difference)
    sections = [(run, x[kind]) for kind in scores[0] for run, x in zip(runs, scores, strict=True)]
    details = [note for run, section in sections for note in describe_section(run, section)]
    legend = (
        "Brackets are 95% bootstrap intervals over prompts. * marks a difference, paired over at "
        f"least {MIN_PROMPTS} prompts, whose interval excludes zero."
        if sections
        else "These runs are not scored. `score SECOND --against FIRST` scores them."
    )
    details = [legend, *dict.fromkeys(details), *omissions]
    console.log_info("\n".join([*warnings, format_comparison(results), *details, *notes]))

    record = {"format": storage.FORMAT_VERSION, "baseline": str(runs[0].path)}
    record |= {"runs": [serialize_result(result) for result in results]}
    record |= {"notes": [*notes, *details], "warnings": warnings}
    ledger.write(json_path, json.dumps(record, indent=2, ensure_ascii=False) + "\n")
    is_url = not link or urlsplit(link).scheme in ("http", "https")
    url = link if is_url else pages.get_relative_url(Path(str(link)), page)
    values: Record = {"results": results, "warnings": warnings, "notes": notes, "details": details}
    values |= {"url": url, "link_text": options.link_text or link, "plot": plot_trade_off(results)}
    values |= {"format_interval": format_interval, "get_sign": get_sign} | build_gallery(runs, page)
    pages.write_page(page, "evaluate/report.html", title="Comparison", **values)
    for summary in filter(None, (result["summary"] for result in results)):
        console.log_info(summary)


# Plots --------------------------------------------------------------------------------------------


def add_legend(axes: Any, handles: Mapping[str, Any]) -> None:
    """Add a legend below the figure. A $ in a name stays text, and does not start maths."""
    legend = axes.figure.legend(
        handles.values(), handles, frameon=False, loc="outside lower center"
    )
    for text in legend.get_texts():
        text.set_parse_math(False)


def get_error_bars(interval: ConfidenceInterval) -> list[list[float]]:
    """Return the lengths of the lower and upper error bars, as matplotlib takes them."""
    lengths = interval.value - interval.low, interval.high - interval.value
    return [[max(0, length) if interval.n > 1 else 0] for length in lengths]


def plot_trade_off(results: Sequence[Record]) -> str | None:
    """Return a data URL of physics plotted against semantics, if the runs have both."""
    for x_name, y_name in zip(SEMANTIC_METRICS, PHYSICS_METRICS, strict=True):
        if {x_name, y_name} <= results[0]["means"].keys():
            figure, (axes,) = pages.create_figure(1, 6, 3.8)
            points = {r["label"]: (r["means"][x_name], r["means"][y_name]) for r in results}
            handles = {
                name: axes.errorbar(x.value, y.value, get_error_bars(y), get_error_bars(x), "o")
                for name, (x, y) in points.items()
            }
            axes.set(xlabel=x_name, ylabel=y_name)
            add_legend(axes, handles)
            return pages.build_data_url(pages.encode_png(figure))
    return None


def get_points(log: Sequence[Record], key: str) -> list[tuple[float, float]]:
    """Return each step with its value. A damaged line may lack either, and is skipped."""
    points = [(row.get("step", math.nan), row.get(key, math.nan)) for row in log]
    return [p for p in points if all(isinstance(x, int | float) and math.isfinite(x) for x in p)]


def plot_curves(runs: list[Path], /, out: Path = Path("curves.png")) -> None:
    """Plot training runs' loss, accuracy and margin (Figures 1b, 7, 8 and 9).

    Args:
        runs: The directories of one or more training runs, each with its metrics.jsonl.
        out: The .png file to write.
    """
    logs = {run: storage.read_log(run / "metrics.jsonl") for run in runs}
    empty = [str(run) for run, log in logs.items() if not get_points(log, "loss")]
    raise_if_errors(empty, "these directories have no metrics.jsonl with a step in it")
    is_png = out.suffix == ".png" and not out.is_dir()
    require(logs and is_png, "give at least one run, and a .png file as --out.")
    keys = "loss", "accuracy", "margin"
    names = [key for key in keys if any(get_points(log, key) for log in logs.values())]
    figure, panels = pages.create_figure(len(names))
    lines: Record = {}
    markers: Record = {}
    for axes, name in zip(panels, names, strict=True):
        axes.set(xlabel="step (dashed: stage two begins)", title=name)
        for index, (run, log) in enumerate(logs.items()):
            if not (points := get_points(log, name)):
                continue
            color = f"C{index}"
            steps, values = zip(*points, strict=True)
            window = np.ones(max(1, len(steps) // 12))  # The curve is a trailing mean over this.
            sums = np.convolve(values, window)[: len(steps)]
            counts = np.minimum(np.arange(len(steps)) + 1, len(window))
            (lines[str(run)],) = axes.plot(steps, sums / counts, color=color)
            switch = max((step for step, x in get_points(log, "stage") if x == 1), default=0)
            if 0 < switch < steps[-1]:
                axes.axvline(switch, color=color, linestyle="--", linewidth=0.8)
            validation = storage.read_log(run / "validation.jsonl")
            for subset, style in ("match", "o:"), ("conflict", "x:"):
                if points := get_points([x for x in validation if x.get("subset") == subset], name):
                    (marker,) = axes.plot(*zip(*points, strict=True), style, color=color)
                    markers.setdefault(f"validation, {subset}", marker)
    add_legend(panels[0], lines | markers)
    storage.OutputLedger(out.parent / storage.LEDGER_NAME).write(out, pages.encode_png(figure))
    console.log_info(f"Wrote {out}")
