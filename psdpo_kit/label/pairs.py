"""Label or score the pairs of a manifest, write them out, and print a summary."""

import dataclasses
import itertools
import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from psdpo_kit.core import console, manifest, provenance, stats, storage, video
from psdpo_kit.core.errors import require
from psdpo_kit.core.manifest import Record, Row
from psdpo_kit.core.storage import OutputLedger
from psdpo_kit.label.journal import MAX_BATCH_VIDEOS, Journal, open_outputs
from psdpo_kit.label.judges import compare_rewards
from psdpo_kit.label.labeller import Labeller

JOURNAL_NAME = ".psdpo-labels"
DUPLICATE = {"winner": None, "confidence": 0.1, "reason": "The two files have identical contents."}


@dataclasses.dataclass(frozen=True)
class DataSource:
    """A manifest, and the options for reading it."""

    path: Path
    columns: Sequence[str] = ()
    video_directory: Path | None = None
    winner_values: tuple[str, str] = manifest.WINNER_VALUES

    @property
    def directory(self) -> Path:
        return manifest.get_base_directory(self.path)

    def read(self, kind: Sequence[str]) -> list[Row]:
        """A missing video is not an error here. It fails only its pairs, later."""
        return manifest.read_manifest(
            self.path,
            kind,
            must_exist=False,
            columns=self.columns,
            video_directory=self.video_directory,
            winner_values=self.winner_values,
        )

    def open_journal(self, fallback: Path) -> Journal:
        """Keep the results with the data, so that every --out reuses them."""
        candidates = self.directory / JOURNAL_NAME, fallback / JOURNAL_NAME
        return Journal(storage.select_writable_directory(*candidates))


def label_pairs(labeller: Labeller, data: DataSource, out: Path, min_confidence: float) -> None:
    """Write the confident pairs to `out`, and all pairs to a .verdicts.jsonl file beside it."""
    rows = read_candidate_pairs(data)
    unranked = [row for row in rows if not row.rewards]
    ranked = [row for row in rows if len(set(row.rewards)) == 2]
    if tie_count := len(rows) - len(unranked) - len(ranked):
        console.log_info(f"Skipped {tie_count:,} of {len(rows):,} pairs, which are ties.")
    verdicts_file = out.with_suffix(".verdicts.jsonl")
    journal = data.open_journal(out.parent)
    with open_outputs("label", out, verdicts_file) as outputs:
        results = labeller.run(journal, unranked, "verdict", "scores")
        for row, scores in labeller.run(journal, ranked, "scores"):
            verdict = {"labelled_by": "rewards"} | compare_rewards(*row.rewards)
            results.append((row, verdict | scores))
        duplicates = [result for _, result in results if len(set(result["video_digests"])) == 1]
        if duplicates:
            console.log_info(f"Skipped {len(duplicates):,} pairs of a video and a copy of it.")
        for result in duplicates:
            result |= DUPLICATE
        verdicts = [build_record(row, result) for row, result in results]
        kept = [verdict for verdict in verdicts if verdict["confidence"] >= min_confidence]
        if write_outputs(outputs, {verdicts_file: verdicts, out: kept}, bool(journal.failures)):
            print_summary(kept, len(rows), out)
    journal.raise_if_failed()


def score_pairs(labeller: Labeller, data: DataSource, out: Path) -> None:
    """Write a manifest's pairs to `out`, with their semantic scores added."""
    rows = read_chosen_pairs(data)
    journal = data.open_journal(out.parent)
    with open_outputs("score", out) as outputs:
        records = [
            get_judged_clip(row) | row.fields | build_record(row, result)
            for row, result in labeller.run(journal, rows, "scores")
        ]
        if write_outputs(outputs, {out: records}, bool(journal.failures)):
            print_summary(records, len(rows), out)
    journal.raise_if_failed()


def get_judged_clip(row: Row) -> Record:
    """New scores replace a row's `stretch`, so keep the one that decided its winner apart."""
    is_judged = row.fields.get("level") and row.fields.get("stretch")
    return {"judged_stretch": row.fields["stretch"]} if is_judged else {}


def print_agreement(labeller: Labeller, data: DataSource) -> None:
    """Print how often each of Table 1's evaluators picks the winner that a person did."""
    require(not labeller.custom_judge, "Table 1 needs a language model as --judge.")
    rows = read_human_labels(data)
    journal = data.open_journal(Path())
    results = [result for _, result in labeller.run(journal, rows, "table_one")]
    console.log_info(f"Agreement on {len(results):,} pairs, with 95% intervals:")
    for name in results[0] if results else ():
        agreement = stats.estimate_proportion([result[name] for result in results])
        console.log_info(f"{name:16}{agreement:.1%}")
    journal.raise_if_failed()


def write_outputs(outputs: OutputLedger, files: Mapping[Path, list[Record]], failed: bool) -> bool:
    """Write the files and return True, unless a run with failures would shrink one of them."""
    previous = {path: path.read_bytes() for path in files if path.exists()}
    shrinks = any(len(files[path]) < content.count(b"\n") for path, content in previous.items())
    if failed and (shrinks or not any(files.values())):
        hint = " A new --out would get the finished pairs." if any(files.values()) else ""
        console.log_info(f"Wrote no output, because rows failed.{hint}")
        return False
    for path, records in files.items():
        content = manifest.serialize_manifest(records, path).encode()
        if (old := previous.get(path)) and old != content:  # A run may have been trained on it.
            backup = path.with_suffix(f".previous-{provenance.hash_bytes(old)[:8]}.jsonl")
            outputs.write(backup, old)
            console.log_info(f"{path} has changed. Its previous contents are in {backup}")
        outputs.write(path, content)
    return True


def judge_pair(labeller: Labeller, prompt: str, a: Path, b: Path, with_scores: bool) -> Record:
    """Return one pair's verdict, and store nothing. An invalid file fails before a model loads."""
    row = Row("", manifest.parse_text(prompt, "--prompt"), (a, b), (), {})
    for path in row.videos:
        video.probe_video(path, 1, 1)
    verdict = labeller.run_row(row, "verdict")
    return verdict | labeller.run_row(row, "scores") if with_scores else verdict


def format_verdict(
    verdict: Record, paths: Sequence[Path], min_confidence: float, as_json: bool
) -> str:
    """Return a verdict as text or JSON. It names a winner only if it is confident."""
    winner = str(paths[verdict["winner"]]) if verdict["confidence"] >= min_confidence else None
    if as_json:
        return json.dumps(verdict | {"winner": winner}, ensure_ascii=False)
    reason = verdict.get("reason", "")
    text = f"{winner or 'No winner'}, confidence {verdict['confidence']}. {reason}"
    if "scores" in verdict:
        text += " Semantic scores: {:.3f} and {:.3f}.".format(*verdict["scores"])
    return text


def select_pairs(count: int) -> list[tuple[int, int]]:
    """Return the pairs of `count` candidates to compare. Up to four, that is every pair.

    The videos form rings of at most 8. Each is paired with its two neighbours and the one opposite,
    so there are at most 1.5 pairs for each video.
    """
    rings = np.array_split(np.arange(count), math.ceil(count / MAX_BATCH_VIDEOS))
    return [
        (a, b)
        for ring in rings
        for a, b in itertools.combinations(ring.tolist(), 2)
        if b - a in (1, len(ring) - 1, math.ceil(len(ring) / 2))
    ]


def read_candidate_pairs(data: DataSource) -> list[Row]:
    return [
        dataclasses.replace(
            row,
            videos=(row.videos[a], row.videos[b]),
            rewards=(row.rewards[a], row.rewards[b]) if row.rewards else (),
        )
        for row in data.read(manifest.CANDIDATES)
        for a, b in select_pairs(len(row.videos))
    ]


def read_chosen_pairs(data: DataSource) -> list[Row]:
    """Read pairs that have winners. Reject any whose videos have changed since."""
    rows = data.read(manifest.PAIRS)
    manifest.check_video_digests(rows)
    return rows


def read_human_labels(data: DataSource) -> list[Row]:
    """Read a manifest's pairs, without those that a model labelled or that were not blind."""
    rows = read_chosen_pairs(data)
    rows = [row for row in rows if row.fields.get("labelled_by") in (None, "", "person")]
    require(rows, f"a model labelled every pair of {data.path}. Label some with `review`.")
    blind = [row for row in rows if str(row.fields.get("blind")).lower() != "false"]
    require(blind, f"no pair of {data.path} was labelled blind. Use `review --blind`.")
    if skipped := len(rows) - len(blind):
        console.log_info(f"Skipped {skipped:,} of {len(rows):,} pairs, not labelled blind.")
    return blind


def build_record(row: Row, result: Record) -> Record:
    """Return a pair's manifest record, from its scores and any verdict. The winner comes first."""
    order = slice(None, None, -1 if result.get("winner") else 1)
    columns = dict(result)
    values = *row.videos[order], *columns.pop("scores")[order]
    columns["video_digests"] = columns["video_digests"][order]
    columns.pop("winner", None)
    if isinstance(columns.get("metrics"), list):
        columns["metrics"] = columns["metrics"][order]
    names = *manifest.PAIRS, *manifest.SCORES
    return {"prompt": row.prompt, **dict(zip(names, values, strict=True)), **columns}


def print_summary(pairs: Sequence[Record], total: int, path: Path) -> None:
    """Print how many pairs were written, how ΔS is distributed, and which levels decided them."""
    console.log_info(f"Wrote {len(pairs):,} of {total:,} pairs to {path}")
    if pairs:
        delta_s = np.array([pair["sem_chosen"] - pair["sem_rejected"] for pair in pairs])
        percentiles = " ".join(f"{x:+.3f}" for x in np.percentile(delta_s, [5, 25, 50, 75, 95]))
        console.log_info(f"{(delta_s < 0).mean():.1%} of the pairs are in conflict (ΔS < 0).")
        console.log_info(f"Percentiles 5, 25, 50, 75 and 95 of ΔS: {percentiles}")
        deviation = delta_s.std()
        console.log_info(f"Standard deviation: {deviation:.3f}. Try --tau {deviation / 2:.2g}.")
    if levels := Counter(pair["level"] for pair in pairs if pair.get("level") in (1, 2, 3)):
        console.log_info("Decided by " + ", ".join(f"level {n}: {levels[n]:,}" for n in (1, 2, 3)))
