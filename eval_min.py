"""Measure what training did, and tell a gain from noise: the paper's Tables 2 to 6.

    python eval_min.py generate --prompts prompts.txt --lora L --out eval/ours --fast
    python eval_min.py score eval/ours --against eval/base
    python eval_min.py compare eval/base eval/ours --out report.html

Every metric is stored as one value per prompt, and reported as their mean. Resampling the prompts
gives its interval, and two runs on the same prompts and seeds can be compared prompt by prompt.
"""

import functools
import itertools
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import cv2
import numpy as np
import torch
import torch.nn.functional as F

import fast
import pce_min
import psdpo_kit.evaluate as kit
from miniwan import oracles, scoring, world
from pce_min import AsJson, ClipOptions, Flat, JudgeConfig, Sampling, ScorerConfig
from psdpo_kit.evaluate import EvaluationRun, JudgeRecord, Metrics, Record, Row, require
from psdpo_kit.label import Journal, Labeller, SampledFrames, VisionLanguageModel, open_journal

Benchmark = Literal["vbench", "videophy2", "phygenbench"]


def average_by_prompt(values: Iterable[tuple[str, float]]) -> dict[str, float]:
    """Return the mean of each prompt's values."""
    grouped = defaultdict(list)
    for prompt, value in values:
        grouped[prompt].append(value)
    return {prompt: float(np.mean(group)) for prompt, group in grouped.items()}


def compute_difference(
    values: dict[str, float], baseline: dict[str, float]
) -> kit.ConfidenceInterval:
    """Return the mean difference, paired by prompt. This cancels the variance between prompts."""
    paired = [values[prompt] - baseline[prompt] for prompt in values if prompt in baseline]
    # A run on a small VBench subset may have one value in all, and then there is nothing to pair.
    unpaired = float(np.mean([*values.values()]) - np.mean([*baseline.values()]))
    return kit.estimate_mean(paired or [unpaired])


# Motion and diversity, which DPO can lose while its win rate rises --------------------------------


def compute_motion(frames: np.ndarray, fps: float) -> float:
    """Return the mean flow of each frame's fastest 5% of pixels, in % of the short side per s."""
    estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    grey = frames.max(-1)  # Luma would hide a blue object on black.
    speeds = []
    for previous, current in itertools.pairwise(grey):
        speed = np.linalg.norm(estimator.calc(previous, current, None), axis=-1)  # type: ignore[call-overload]
        speeds.append(np.sort(speed, None)[-speed.size // 20 :].mean())
    return float(100 * fps * np.mean(speeds or 0.0) / min(grey.shape[1:]))


def compute_diversity(videos: Sequence[np.ndarray]) -> float:
    """Return 1 minus the mean correlation between videos, pooled to 8x8x8 in time and space."""
    pooled = [F.adaptive_avg_pool3d(torch.from_numpy(x).movedim(3, 0).float(), 8) for x in videos]
    channels = torch.stack(pooled).flatten(2)  # (N, 3, 512)
    features = F.normalize((channels - channels.mean(2, keepdim=True)).flatten(1))
    return F.pdist(features).square().mean().item() / 2  # For unit vectors, this is 1 - cosine.


def measure_videos(paths: Sequence[Path], clip: kit.ClipSpec) -> dict[str, float]:
    """Return the motion of one prompt's videos, and their diversity if there are several."""
    scale = 128 / min(clip.height, clip.width)
    clip = clip._replace(height=round(scale * clip.height), width=round(scale * clip.width))
    videos = [kit.read_video(path, clip, keep_orientation=True) for path in paths]
    motion = {"motion": float(np.mean([compute_motion(frames, clip.fps) for frames in videos]))}
    return motion | ({"diversity": compute_diversity(videos)} if len(videos) > 1 else {})


# VBench (Tables 2, 5 and 6) -----------------------------------------------------------------------

QUALITY = {  # Each dimension has the leaderboard's minimum, maximum and weight.
    "subject_consistency": (0.1462, 1, 1),
    "background_consistency": (0.2615, 1, 1),
    "temporal_flickering": (0.6293, 1, 1),
    "motion_smoothness": (0.706, 0.9975, 1),
    "dynamic_degree": (0, 1, 0.5),
    "aesthetic_quality": (0, 1, 1),
    "imaging_quality": (0, 1, 1),
}
SEMANTIC = {
    "object_class": (0, 1, 1),
    "multiple_objects": (0, 1, 1),
    "human_action": (0, 1, 1),
    "color": (0, 1, 1),
    "spatial_relationship": (0, 1, 1),
    "scene": (0, 0.8222, 1),
    "appearance_style": (0.0009, 0.2855, 1),
    "temporal_style": (0, 0.364, 1),
    "overall_consistency": (0, 0.364, 1),
}
DIMENSIONS = QUALITY | SEMANTIC


def vbench_metrics(results: dict[str, kit.vbench.Result], rows: Sequence[Row]) -> Metrics:
    """Return Quality and Semantic, the weighted means of normalised dimensions, and their Total."""
    missing = [name for name in DIMENSIONS if name not in results]
    require(not missing, f"there is no VBench score for {', '.join(missing)}.")

    def combine(*groups: tuple[float, dict]) -> dict[str, float]:
        # Each dimension uses only some prompts. So a prompt's value is the metric plus the prompt's
        # influence on it, scaled so that the values' mean has the metric's sampling error.
        metric = 0.0
        influence = defaultdict[str, float](float)
        for group_weight, group in groups:
            total_weight = sum(weight for _, _, weight in group.values())
            for name, (low, high, weight) in group.items():
                score, by_prompt = results[name]
                slope = 100 * group_weight * weight / total_weight / (high - low)
                metric += slope * (score - low)
                n = len(by_prompt)
                mean = sum(by_prompt.values()) / max(n, 1)
                for prompt, value in by_prompt.items():
                    influence[prompt] += slope * (value - mean) / math.sqrt(n * max(n - 1, 1))
                for row in rows:  # A prompt that VBench dropped, as `color` may, has no influence.
                    if name in row.fields["group"]:
                        influence[row.prompt] += 0
        if any(len(results[name].by_prompt) < 4 for _, group in groups for name in group):
            return {"": metric}  # An interval from so few prompts would mislead.
        return {prompt: metric + len(influence) * shift for prompt, shift in influence.items()}

    total = combine((0.8, QUALITY), (0.2, SEMANTIC))
    return {"total": total, "quality": combine((1, QUALITY)), "semantic": combine((1, SEMANTIC))}


# VideoPhy-2 (Tables 3, 5 and 6) -------------------------------------------------------------------


def videophy_metrics(ratings: Sequence[Record]) -> Metrics:
    """Return SA, PC and the joint score: the fraction of videos with SA ≥ 4 and PC ≥ 4."""
    # A rating is None if the rater could not parse its reply. Then the joint score is unknown too.
    joint = [
        r | {"joint": r["sa"] and r["pc"] and float(min(r["sa"], r["pc"]) >= 4)} for r in ratings
    ]
    subsets = group_values(joint, "joint", ["hard", "activity", "interaction"], "overall")
    return subsets | group_values(ratings, "sa", [], "sa") | group_values(ratings, "pc", [], "pc")


def group_values(ratings: Sequence[Record], key: str, groups: list[str], overall: str) -> Metrics:
    """Return the values of `key` in each group that has videos, and in all videos as `overall`."""
    # Each video is one sample. Its number distinguishes it from other videos of the same prompt.
    videos = {f"{n} {r['prompt']}": r for n, r in enumerate(ratings, 1) if r[key] is not None}
    by_group = {g: {name: r[key] for name, r in videos.items() if g in r["group"]} for g in groups}
    metrics = {group: values for group, values in by_group.items() if values}
    return metrics | {overall: {name: r[key] for name, r in videos.items()}}


# PhyGenBench (Table 4) ----------------------------------------------------------------------------

PHYGEN_FRAMES = 26  # The last stage sees this many frames.


def aggregate_phygen(ratings: Sequence[Record]) -> Metrics:
    """Return each category's score and the average, with grades scaled from 0-3 to 0-1."""
    scaled = [r | {"score": r["grade"] / 3} for r in ratings]
    return group_values(scaled, "score", ["mechanics", "optics", "thermal", "material"], "average")


def phygen_stages(
    model: VisionLanguageModel, item: Record, frames: np.ndarray, fps: float
) -> list[int]:
    """Grade a video from 0 to 3 in each of three stages. One judge replaces the official models."""
    sampled = frames[kit.sample_frame_indices(len(frames), 32)]
    first, last = 0, len(sampled) - 1

    @functools.cache
    def get_probability(text: str, *indices: int) -> float:
        subject = "this picture show" if len(indices) == 1 else "these pictures, in order, show"
        question = f'Does {subject} "{text}"? Answer yes or no.'
        (answer,) = model.choose([[*(sampled[i] for i in indices), question]], ["yes", "no"])
        return answer.probabilities[0]

    def find_key_frames(retrieval: str, before: int, after: int) -> range:
        """Return the frames around the one that best matches the retrieval prompt."""
        key = max(range(last + 1), key=lambda index: get_probability(retrieval, index))
        return range(max(first, key - before), min(last, key + after) + 1)

    # 1. Does the key phenomenon appear in the frames where it should?
    scores = []
    for q in item["singleimage_question"]:
        retrieval, statement, antonym = q["Retrieval Prompt"], q["Statement"], q["Antonym"]
        if retrieval == "Last Frame":
            scores.append((0.0, get_probability(statement, last)))
            continue
        candidates = []
        for index in find_key_frames(retrieval, 2, 2):
            true, false = get_probability(statement, index), get_probability(antonym, index)
            candidates.append((get_probability(retrieval, index), true / (true + false + 1e-9)))
        scores.append(max(candidates, key=sum))
    if len(scores) == 1:
        phenomenon = sum(scores[0][1] >= threshold for threshold in (0.25, 0.5, 0.75))
    else:
        phenomenon = sum(sum(map(sum, scores)) > threshold for threshold in (1, 1.5, 2.25))

    # 2. Are the events in order up to the middle frame, after it, and throughout?
    q = item["multiimage_question"]

    def is_ordered(text: str, start: list[int], end: list[int], before: int, after: int) -> bool:
        retrieval = q["Retrieval Prompt"]
        middles = [len(sampled) // 2]
        if retrieval != "Middle Frame":
            indices = find_key_frames(retrieval, before, after)
            middles = [index for index in indices if get_probability(retrieval, index) >= 0.5]
        return any(get_probability(text, *start, middle, *end) > 0.5 for middle in middles)

    order = int(is_ordered(q["Description1"], [first], [], 1, 0))
    order += is_ordered(q["Description2"], [], [last], 0, 1)
    order += is_ordered(item["explicit_caption"], [first], [last], 0, 0)

    # 3. How natural is the whole video? Four descriptions run from worst to best.
    shown = kit.sample_frame_indices(len(frames), PHYGEN_FRAMES).tolist()
    descriptions = item["video_question"]
    options = "".join(f"{x}. {descriptions[f'Description{n}']}\n" for n, x in enumerate("ABCD", 1))
    question = (
        f"The video should show: {item['prompt']}\nThe law at work: {item['law']}\nWhich describes "
        f"it best? Choose D only if it is flawless.\n{options}Answer with one letter."
    )
    (answer,) = model.choose([[SampledFrames(frames[shown], shown, fps), question]], "ABCD")
    return [int(phenomenon), order, int(np.argmax(answer.probabilities))]


# Scoring a run ------------------------------------------------------------------------------------


def score_motion(run: EvaluationRun, clip: kit.ClipSpec) -> None:
    """Store motion and diversity."""
    code_hash = kit.hash_code(SCRIPT, "measure_videos")
    judge = JudgeRecord({"judge": "optical flow and pixel correlation"} | clip._asdict(), code_hash)
    if not run.has_scores("motion", judge):
        metrics = run.measure_prompts(lambda paths: measure_videos(paths, clip))
        run.save_scores("motion", judge, metrics)


def score_miniwan(run: EvaluationRun, clip: kit.ClipSpec) -> None:
    """Store physics and semantics according to miniwan's oracles."""
    prompts = [row.prompt for row in run.rows]
    columns = scoring.score_files([row.videos[0] for row in run.rows], prompts, clip).T
    physics, semantics = (average_by_prompt(zip(prompts, x, strict=True)) for x in columns)
    judge = JudgeRecord({"judge": scoring.JUDGE} | clip._asdict(), str(oracles.VERSION))
    run.save_scores("benchmark", judge, {"physics": physics, "semantics": semantics})


def score_phygenbench(run: EvaluationRun, labeller: Labeller, journal: Journal) -> None:
    """Store PhyGenBench's scores. A video's grade is the rounded mean of its three stages."""

    def grade_video(model: VisionLanguageModel, row: Row, frames: np.ndarray) -> Record:
        return {"stages": phygen_stages(model, row.fields, frames, labeller.clip.fps)}

    code_hash = kit.hash_code(SCRIPT, "score_phygenbench")
    judge = kit.describe_judge(labeller.get_identity("verdict")).extend_for_phygenbench(code_hash)
    if not run.has_scores("benchmark", judge):
        key = code_hash, [row.fields for row in run.rows]  # The fields hold the questions.
        results = labeller.run_questions(journal, run.rows, key, PHYGEN_FRAMES, grade_video)
        journal.raise_if_failed()
        ratings = [row.fields | {"grade": round(sum(x["stages"]) / 3)} for row, x in results]
        run.save_scores("benchmark", judge, aggregate_phygen(ratings))


def count_win(verdict: Record) -> float:
    """Return 1 if video 0 won and 0 if it lost. A tie or a low-confidence verdict counts half."""
    return 1 - verdict["winner"] if verdict["confidence"] >= pce_min.MEDIUM else 0.5


def score_with_pce(runs: list[EvaluationRun], labeller: Labeller, journal: Journal) -> None:
    """Store each run's semantic score, and the first run's win rate over a second."""
    for run in runs:
        results = labeller.run(journal, run.rows, "scores")
        journal.raise_if_failed()
        scores = average_by_prompt((row.prompt, x["scores"][0]) for row, x in results)
        judge = kit.describe_judge(labeller.get_identity("scores"))
        run.save_scores("semantic", judge, {"semantic score": scores})
    for run, baseline in itertools.pairwise(runs):
        results = labeller.run(journal, run.pair_rows(baseline), "verdict")
        journal.raise_if_failed()
        win_rates = average_by_prompt((row.prompt, count_win(x)) for row, x in results)
        judge = kit.describe_judge(labeller.get_identity("verdict"))
        run.save_win_rate(baseline, judge, win_rates)


# The commands -------------------------------------------------------------------------------------


def generate(
    out: Path,
    sampling: Sampling,
    benchmark: Benchmark | Literal["miniwan"] | None = None,
    source: Path | None = None,
    prompts: Path | None = None,
    videos_per_prompt: int = 1,
    subset: int | None = None,
    short_prompts: bool = False,
    columns: tuple[str, ...] = (),
) -> None:
    """Generate videos of a benchmark's prompts, or of yours.

    Args:
        out: The directory for the videos and for their manifest, videos.jsonl.
        benchmark: The benchmark whose prompts to use. Give either this or --prompts.
        source: Your copy of the benchmark: a checkout, or videophy2_test.csv.
        prompts: A .txt file with a prompt on each line, or a manifest with a prompt column.
        videos_per_prompt: Videos for each of --prompts. Diversity needs at least 2.
        subset: Use only this many prompts, drawn evenly from the benchmark's categories.
        short_prompts: Generate from the benchmark's plain prompts, not its rewritten ones.
        columns: The name of the prompt column in --prompts, if it differs, as in prompt=caption.
    """
    require(bool(benchmark) != bool(prompts), "give either --benchmark or --prompts.")
    require(prompts or not columns, "--columns applies only to --prompts.")
    require(prompts or videos_per_prompt == 1, "--videos-per-prompt applies only to --prompts.")
    if prompts:
        items = kit.read_items(prompts, columns, videos_per_prompt)
    elif benchmark == "miniwan":
        items = kit.build_items(world.TEST_PROMPTS, 4)
    else:
        items = kit.BENCHMARKS[str(benchmark)].load_items(source, short_prompts)
    backend = fast.load_sampling_backend
    kit.generate_items(out, items, sampling, backend, benchmark, subset, short_prompts)


def score(
    directory: Path,
    /,
    judge_config: Flat[JudgeConfig],
    scorer_config: Flat[ScorerConfig],
    clip_options: Flat[ClipOptions],
    official: Flat[kit.OfficialScorer],
    against: Path | None = None,
) -> None:
    """Store a run's motion and diversity, and its benchmark's scores or else a semantic score.

    Args:
        directory: An output of `generate`, or one whose videos.jsonl has prompt and video.
        against: A baseline directory. Measure PCE's win rate over it, in place of a benchmark.
    """
    run = EvaluationRun(directory, must_exist=not official.check)
    runs = [run, EvaluationRun(against)] if against else [run]
    run.pair_rows(runs[-1])  # This raises an error if the prompts differ.
    benchmark = None if against else run.benchmark
    official.check_options(benchmark, against)
    if official.check:
        if benchmark == "vbench":
            return kit.vbench.check_scorer(run, official, DIMENSIONS)
        return kit.videophy.check_scorer(run, official)
    if benchmark == "phygenbench":  # Its judge sees only frames.
        judge_config = replace(judge_config, flow="none", depth="none")
    labeller = pce_min.make_labeller(directory, judge_config, scorer_config, clip_options)
    with open_journal("score", directory / "scores.jsonl") as journal:
        for each in runs:
            each.check_scores_writable()
        if benchmark == "vbench":
            judge, results = kit.vbench.score_run(run, official, DIMENSIONS)
            run.save_scores("benchmark", judge, vbench_metrics(results, run.rows))
        elif benchmark == "videophy2":
            judge, ratings = kit.videophy.score_run(run, official)
            unrated = kit.videophy.list_unrated(ratings)
            run.save_scores("benchmark", judge, videophy_metrics(ratings), unread=unrated)
        elif benchmark == "phygenbench":
            score_phygenbench(run, labeller, journal)
        elif benchmark == "miniwan":
            score_miniwan(run, labeller.clip)
        else:
            score_with_pce(runs, labeller, journal)
        for each in runs:
            score_motion(each, labeller.clip)
    kit.print_scores(run)


def table(
    benchmark: Benchmark,
    results: Path,
    source: Path | None = None,
    subset: bool = False,
    as_json: AsJson = False,
) -> None:
    """Aggregate an official scorer's output files, as the benchmark's leaderboard does.

    Args:
        benchmark: The benchmark that the results come from.
        results: VBench's or the rater's output directory, or PhyGenBench's result file.
        source: videophy2_test.csv, which says which prompts are Hard, Activity and Interaction.
        subset: Accept results for only some of the benchmark's prompts.
    """
    results = kit.find_current_results(results)
    if benchmark == "vbench":
        metrics = vbench_metrics(kit.vbench.read_results(results), [])
    elif benchmark == "phygenbench":
        metrics = aggregate_phygen(kit.phygenbench.read_results(results, subset))
    else:
        metrics = videophy_metrics(kit.videophy.read_results(results, source, subset))
    means = {name: float(np.mean([*values.values()])) for name, values in metrics.items()}
    print(json.dumps(means) if as_json else kit.format_metrics(metrics))


def compare(directories: list[Path], /, options: Flat[kit.ReportOptions]) -> None:
    """Compare each run with the first: in the terminal, on an HTML page, and as JSON.

    Args:
        directories: Two or more runs on the same prompts. The first is the baseline.
    """
    kit.write_report(directories, options, compute_difference)


def main(args: Sequence[str] | None = None) -> None:
    commands: dict[str, Callable] = {"generate": generate, "score": score, "table": table}
    commands |= {"compare": compare, "curves": kit.plot_curves}
    with kit.handle_cli_errors("Lower --frames, --height or --width, or use --judge-url."):
        kit.run_subcommand(commands, args)


SCRIPT = kit.Script(globals())  # Scores are reused only while the code behind them is unchanged.

if __name__ == "__main__":
    main()
