"""A directory of videos to evaluate: its manifest, its generation settings and its scores."""

import dataclasses
import functools
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from psdpo_kit import migrations, wan
from psdpo_kit.core import console, distributed, manifest, provenance, storage, video
from psdpo_kit.core.errors import UserError, require
from psdpo_kit.core.manifest import Record, Row
from psdpo_kit.wan import generation, sampling

MANIFEST_NAME = "videos.jsonl"
SCORES_NAME = "scores.json"
RESULTS_NAME = "results"
JUDGE_DIGEST = "judge_digest"
JUDGE_CHANGED = "the judge's model files, server or code differ"
MAX_VIDEOS_PER_PROMPT = 100
LEADERBOARD_GUIDANCE = 6.0  # VBench's leaderboard entry for Wan2.1-T2V-1.3B used this.

Metrics = dict[str, dict[str, float]]  # Each metric has a value per prompt, and is their mean.


class JudgeRecord(NamedTuple):
    """What produced a score. Scores are comparable only if their judges' records match."""

    settings: Record  # Shown to the user. "judge" is the name.
    digest: str | None = None  # A hash of the models, the server and the code.
    equivalent_digests: Sequence[str] = ()  # The same judge's digests in earlier releases.

    def extend_for_phygenbench(self, code_hash: str) -> "JudgeRecord":
        """Return the record of this judge as it grades PhyGenBench with the script's code."""
        return JudgeRecord(
            self.settings | {"judge": f"{self.settings['judge']} (unofficial)"},
            provenance.hash_values(self.digest, code_hash),
            migrations.list_format_2_phygen_digests(self.equivalent_digests, code_hash),
        )


def hash_code(script: provenance.Script, *names: str) -> str:
    """Hash these functions of a script, with all of its definitions that they read."""
    hashes = script.hash_definitions()
    used = script.find_dependencies(*names) | script.user_modules.keys()
    return provenance.hash_values({name: hashes[name] for name in used})


def describe_judge(identity: Record) -> JudgeRecord:
    """Return the record of a judge or a scorer, given a Labeller's identity for its task."""
    earlier = [provenance.hash_values(x) for x in migrations.list_format_2_identities(identity)]
    identity = {key: x for key, x in identity.items() if key != "explain"}  # It changes no winner.
    settings = {key: x for key, x in identity.items() if key not in ("models", "code")}
    if "scorer" in settings:
        settings["judge"] = settings.pop("scorer")
    elif url := settings["judge_url"]:
        settings["judge_url"] = urlsplit(url).netloc.rpartition("@")[2]  # The rest may hold a key.
    return JudgeRecord(settings, provenance.hash_values(identity), earlier)


class EvaluationRun:
    """Reads a directory's manifest. If `must_exist`, a missing video is an error."""

    def __init__(self, path: Path, must_exist: bool = True) -> None:
        hint = "Create it with `generate`, or write one with a prompt and a video in each row."
        require((path / MANIFEST_NAME).exists(), f"{path} has no {MANIFEST_NAME}. {hint}")
        self.path = path
        self.settings = generation.read_generation_record(path)
        # For generated videos, the error below names the cause better than the manifest's does.
        check_paths = must_exist and not self.settings
        self.rows = manifest.read_manifest(path / MANIFEST_NAME, manifest.CLIPS, False, check_paths)
        if must_exist and (missing := [x.videos[0] for x in self.rows if not x.videos[0].exists()]):
            raise UserError(
                f"{len(missing):,} of {len(self.rows):,} videos are missing, such as {missing[0]}. "
                f"Run the `generate` command for {path} again to finish it."
            )
        self.benchmark: str | None = self.settings.get("benchmark")
        self.ledger = storage.OutputLedger(path / storage.LEDGER_NAME)

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the prompts and the videos' bytes."""
        return provenance.hash_values(manifest.hash_rows(self.rows))

    def open_results_directory(self, judge: JudgeRecord, adapter: str, version: int) -> Path:
        """Return the directory for an official scorer's files, keyed on it and on the videos."""
        groups = [row.fields["group"] for row in self.rows]
        key = provenance.hash_values((judge.settings, version), groups)
        directory = self.path / RESULTS_NAME / self.digest[:8] / key[:8]
        migrations.migrate_scorer_results(directory, judge.settings, (adapter, version), groups)
        if not directory.exists():
            self.has_scores("benchmark", judge)  # This logs which input has changed.
        return directory

    def get_smoke_test_rows(self) -> list[Row]:
        """Return the first two rows whose videos exist, for a trial of an official scorer."""
        rows = [row for row in self.rows if row.videos[0].exists()][:2]
        require(len(rows) == 2, f"{self.path} needs two videos. Run `generate --subset 2`.")
        return rows

    def read_record(self) -> Record:
        """Return the contents of scores.json. Another program's file of that name is ignored."""
        path = self.path / SCORES_NAME
        record = storage.read_json(path) if path.exists() else None
        is_valid = isinstance(record, dict) and record.keys() >= {"format", "videos", "scores"}
        return migrations.migrate_scores(path) if is_valid else {}

    def read_scores(self) -> dict[str, Record]:
        """Return each kind's "judge" and "figures", or nothing if the videos have changed."""
        record = self.read_record()
        return record["scores"] if record and record["videos"] == self.digest else {}

    def has_scores(self, kind: str, judge: JudgeRecord) -> bool:
        """Return whether this judge's scores are stored. If they are stale, log the cause."""
        record = self.read_record()
        if not (section := record.get("scores", {}).get(kind)):
            return False
        stored = section["judge"]
        causes = provenance.describe_differences(judge.settings | stored, judge.settings)
        if not causes and stored.get(JUDGE_DIGEST) not in (judge.digest, *judge.equivalent_digests):
            causes.append(JUDGE_CHANGED)
        if record["videos"] != self.digest:
            causes.append("the videos have changed")
        if section.get("reader_version", 1) != self.get_reader_version():
            causes.append("the video reader has changed")
        if causes:
            console.log_info(f"Redoing the {kind} scores of {self.path}: {'; '.join(causes)}.")
        return not causes

    def get_reader_version(self) -> int:
        return max(video.get_reader_version(row.videos[0]) for row in self.rows)

    def check_scores_writable(self) -> None:
        """Fail before any work if scores.json may not be replaced. This also fixes `digest`."""
        migrations.adopt_format_1_scores(self.ledger, self.path / SCORES_NAME, self.read_record())
        self.ledger.check(self.path / SCORES_NAME, fix="Move it, and score again.")
        self.digest = provenance.hash_values(manifest.hash_rows(self.rows))

    def save_scores(self, kind: str, judge: JudgeRecord, metrics: Metrics, **extra: object) -> None:
        """Store one kind of score in scores.json, and keep the other kinds."""
        distributed.barrier()  # Every process reads the same scores before and after this call.
        if distributed.is_main_process():
            settings = judge.settings | ({JUDGE_DIGEST: judge.digest} if judge.digest else {})
            section: Record = {"judge": settings, "equivalent_digests": judge.equivalent_digests}
            section |= {"reader_version": self.get_reader_version(), "figures": metrics, **extra}
            record = {"format": storage.FORMAT_VERSION, "written_by": "psdpo"}
            record |= {"videos": self.digest, "scores": self.read_scores() | {kind: section}}
            text = json.dumps(record, indent=2, ensure_ascii=False)
            self.ledger.write(self.path / SCORES_NAME, text + "\n")
        distributed.barrier()

    def save_win_rate(
        self, baseline: "EvaluationRun", judge: JudgeRecord, win_rates: dict[str, float]
    ) -> None:
        """Store the win rate over `baseline`, with its relative path and its digest."""
        path = os.path.relpath(baseline.path.resolve(), self.path.resolve())
        judge = judge._replace(settings=judge.settings | {"against_digest": baseline.digest})
        self.save_scores("pce", judge, {"win rate": win_rates}, against=path)

    def pair_rows(self, other: "EvaluationRun") -> list[Row]:
        """Return rows of two videos each: this run's first, and the other run's second."""
        same_prompts = [row.prompt for row in self.rows] == [row.prompt for row in other.rows]
        require(same_prompts, f"{self.path} and {other.path} hold videos of different prompts.")
        pairs = zip(self.rows, other.rows, strict=True)
        return [dataclasses.replace(a, videos=a.videos + b.videos) for a, b in pairs]

    def measure_prompts(self, measure: Callable[[list[Path]], dict[str, float]]) -> Metrics:
        """Apply `measure` to each prompt's videos, on all cores and processes."""
        paths: dict[str, list[Path]] = {}
        for row in self.rows:
            paths.setdefault(row.prompt, []).append(row.videos[0])
        shard = distributed.shard_items(list(paths))
        results = distributed.prefetch_map(
            lambda prompt: (prompt, measure(paths[prompt])), shard, distributed.get_worker_count()
        )
        progress = console.create_progress_bar(results, "measure", len(shard), unit="prompt")
        values = dict(distributed.all_gather_items(list(progress)))
        metrics: Metrics = {}
        for prompt in paths:
            for name, value in values[prompt].items():
                metrics.setdefault(name, {})[prompt] = value
        return metrics


def find_current_results(path: Path) -> Path:
    """Return where to read a scorer's files. A scored run also keeps those of earlier videos."""
    if not all((path / name).exists() for name in (MANIFEST_NAME, RESULTS_NAME, SCORES_NAME)):
        return path
    directory = path / RESULTS_NAME / EvaluationRun(path).digest[:8]
    require(directory.exists(), f"the videos in {path} have changed since they were scored.")
    return directory


def build_items(prompts: Sequence[str], video_count: int) -> list[Record]:
    """Return plain prompts as a benchmark's items, with `video_count` videos for each."""
    limits = f"--videos-per-prompt={video_count} must be from 1 to {MAX_VIDEOS_PER_PROMPT}."
    require(1 <= video_count <= MAX_VIDEOS_PER_PROMPT, limits)
    return [
        {"prompt": prompt, "text": prompt, "group": []}
        | {"names": [f"{number:04}-{index}.mp4" for index in range(video_count)]}
        for number, prompt in enumerate(dict.fromkeys(prompts), 1)
    ]


def read_items(path: Path, columns: Sequence[str], video_count: int) -> list[Record]:
    """Return the prompts of a .txt file or a manifest as items."""
    return build_items(manifest.read_prompts(path, columns), video_count)


def generate_items(
    directory: Path,
    items: list[Record],
    cfg: sampling.GenerationConfig,
    load_backend: sampling.AcceleratorFactory,
    benchmark: str | None = None,
    subset: int | None = None,
    short_prompts: bool = False,
) -> None:
    """Generate the videos of all items, or of `subset` items. Seeds do not depend on the model."""
    if benchmark == "miniwan" and cfg.model == wan.DEFAULT_MODEL:
        cfg = dataclasses.replace(cfg, model=benchmark)
    if subset is not None:
        require(subset > 0, f"--subset={subset} must be above 0.")
        items = manifest.interleave_groups(items, lambda x: str(x["group"]), cfg.seed)[:subset]
    requests = []
    rows = []
    for item in items:
        for index, name in enumerate(item["names"]):
            seed = provenance.derive_seed(cfg.seed, item["prompt"], index)
            path = directory / "videos" / name
            requests.append(generation.GenerationRequest(item["text"], seed, path))
            rows.append({k: v for k, v in item.items() if k != "names"} | {"video": path})
    preset = ({"guidance": LEADERBOARD_GUIDANCE} if benchmark else {}) | sampling.WAN_NEGATIVE
    notes: Record = {"benchmark": benchmark, "subset": subset, "short_prompts": short_prompts}
    notes |= {} if benchmark else {"videos_per_prompt": len(items[0]["names"])}
    notes["prompts_digest"] = provenance.hash_values(items)
    manifests = {MANIFEST_NAME: rows}
    generation.generate_videos(cfg, requests, directory, load_backend, preset, notes, manifests)
