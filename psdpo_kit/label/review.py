"""Write the HTML page on which a person checks, corrects or blindly labels preference pairs."""

__lazy_modules__ = ["numpy"]

import contextlib
import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from psdpo_kit.core import manifest, pages, provenance, storage
from psdpo_kit.core.manifest import Record, Row

MIN_CONFIDENCE = 0.5  # A pair with less confidence has no winner until the person picks one.
VERDICT_COLUMNS = "level", "reason", "expected"  # A person's choice removes these.
EVIDENCE_COLUMNS = "metrics", "rewards"  # These reveal the verdict, so a blind page omits them.
PER_VIDEO_COLUMNS = "video_digests", *EVIDENCE_COLUMNS  # Lists of [chosen, rejected] values.
OPPOSITE = {"chosen": "rejected", "rejected": "chosen"}


def get_download_name(page: Path, blind: bool) -> str:
    """Return the name of the manifest that a page saves. It differs between pages."""
    parts = ["reviewed", *["blind"] * blind]
    parts += [page.stem] if page.stem != ("blind" if blind else "review") else []
    return "-".join(parts) + ".jsonl"


def plot_scores(scores: Sequence[Sequence[float]]) -> str:
    """Plot chosen against rejected semantic scores, as in Figure 2b. Return a data URL."""
    figure, (panel,) = pages.create_figure(1, 4.2, 3.4)
    y, x = np.array(scores).T
    for name, mask, colour in ("match", y >= x, "tab:blue"), ("conflict", y < x, "tab:red"):
        label = f"{name}: {mask.sum():,}"
        size = 24 if len(x) < 200 else 6
        panel.scatter(x[mask], y[mask], size, colour, alpha=0.6, linewidths=0, label=label)
    panel.axline((x.mean(), x.mean()), slope=1, color="grey", linewidth=0.8)
    panel.set(xlabel="semantic score of the rejected video", ylabel="of the chosen video")
    figure.legend(frameon=False, loc="outside upper center", ncols=2)
    return pages.build_data_url(pages.encode_png(figure))


def build_record(row: Row, directory: Path) -> Record:
    """Return a row's record for a manifest in `directory`, with relative paths and parsed lists."""
    record: Record = row.fields | dict(zip(manifest.SCORES, row.scores, strict=False))
    for name, video in zip(manifest.PAIRS, row.videos, strict=True):
        if video.is_relative_to(directory):  # This preserves a relative path as it was written.
            record[name] = video.relative_to(directory).as_posix()
        else:
            record[name] = manifest.get_relative_path(video, directory / "reviewed.jsonl")
    for name in record.keys() & PER_VIDEO_COLUMNS:
        with contextlib.suppress(TypeError, ValueError):  # A CSV cell contains its list as JSON.
            record[name] = json.loads(record[name])
    return record


def serialize_choice(row: Row, record: Record, winner: int, blind: bool) -> str:
    """Return the line to save if the person picks the row's chosen (0) or rejected (1) video."""
    is_by_person = record.get("labelled_by") in (None, "", "person")
    is_confirmation = is_by_person and not winner and row.confidence >= MIN_CONFIDENCE
    choice = {"confidence": 1, "labelled_by": "person"}
    if blind or not is_confirmation:  # A confirmed label stays as blind as it was.
        choice["blind"] = blind
    for name, value in record.items():
        if name in VERDICT_COLUMNS or (blind and name in EVIDENCE_COLUMNS):
            continue
        if winner:  # Columns such as sem_chosen follow their video.
            name = re.sub(r"(?<![^_])(chosen|rejected)(?![^_])", lambda x: OPPOSITE[x[0]], name)
        if name not in PER_VIDEO_COLUMNS:
            choice.setdefault(name, value)
        elif isinstance(value, list):  # Any other value could not follow its video.
            choice[name] = value[::-1] if winner else value
    # The columns are sorted, because their order would reveal which video was the row's winner.
    names = "prompt", *manifest.PAIRS, *sorted(choice)
    return storage.format_json_lines([{name: choice[name] for name in names}])


def format_caption(row: Row, record: Record, index: int) -> str:
    """Return the name, metrics and semantic score of the chosen (0) or rejected (1) video."""
    numbers: Record = {}
    match record.get("metrics"):
        case [dict(), dict()] as metrics:
            numbers |= metrics[index]
    if row.scores:
        numbers["semantic score"] = row.scores[index]
    parts = [f"{name} {x:.3g}" for name, x in numbers.items() if isinstance(x, int | float)]
    return ", ".join([row.videos[index].name, *parts])


def describe_verdict(row: Row, record: Record, order: Sequence[int]) -> Record:
    """Return what the page displays of a row's verdict. `order` is the left and the right video."""
    kind = "unscored"
    if row.scores:
        kind = "match" if row.scores[0] >= row.scores[1] else "conflict"
    winner = order.index(0) if row.confidence >= MIN_CONFIDENCE else None
    side = "no winner" if winner is None else ("left", "right")[winner]
    author = f", by {record['labelled_by']}" if record.get("labelled_by") else ""
    text = f"The manifest's verdict{author}: {side} ({kind}, confidence {row.confidence:g})."
    text += f" {record.get('reason') or ''}"
    match record.get("expected"):
        case {"events": events} if events:
            text += f" Expected: {events}"
    return {
        "winner": winner,
        "kind": kind,
        "confidence": row.confidence,
        "text": text,
        "captions": [format_caption(row, record, index) for index in order],
        "line": storage.format_json_lines([record]),
    }


def build_pairs(rows: Sequence[Row], directory: Path, page: Path, blind: bool) -> list[Record]:
    """Return the page's data for each row. Each list has the left video's value first.

    The lines to save are text, so that the browser changes no value, be it NaN or a long integer.
    """
    digests = provenance.hash_files(path for row in rows for path in row.videos)
    manifest.check_video_digests(rows, digests)
    pairs = []
    occurrences: Counter[str] = Counter()
    for row in rows:
        record = build_record(row, directory)
        # The id and the sides depend on the videos, and not on the winner. If a video changes, so
        # does the id, which discards the stored choice. Several raters' rows get an id each.
        videos = [(digests[row.videos[i]], record[name]) for i, name in enumerate(manifest.PAIRS)]
        pair_id = provenance.hash_values(row.prompt, sorted(videos))[:16]
        hashes = [provenance.hash_values(pair_id, video) for video in videos]
        order = sorted((0, 1), key=hashes.__getitem__)
        pair = {
            "id": pair_id + (f"-{occurrences[pair_id]}" if occurrences[pair_id] else ""),
            "prompt": row.prompt,
            "links": [pages.get_relative_url(row.videos[index], page) for index in order],
            "lines": [serialize_choice(row, record, index, blind) for index in order],
            "verdict": None if blind else describe_verdict(row, record, order),
        }
        occurrences[pair_id] += 1
        pairs.append(pair)
    return pairs


def write_review_page(
    data: Path,
    out: Path = Path("review.html"),
    blind: bool = False,
    columns: tuple[str, ...] = (),
    video_dir: manifest.VideoDirectory = None,
) -> None:
    """Write a page on which to watch the pairs, and to correct them or label them blind.

    Args:
        data: A manifest with the columns prompt, chosen and rejected, such as `label` writes.
        out: The .html file to write.
        blind: Omit the verdicts from the page, so that they cannot bias your labels.
        columns: The manifest's names for its columns, such as prompt=caption.
    """
    pages.check_page_path(out)
    rows = manifest.read_manifest(data, manifest.PAIRS, columns=columns, video_directory=video_dir)
    scores = [row.scores for row in rows if row.scores and row.confidence >= MIN_CONFIDENCE]
    download_name = get_download_name(out, blind)
    destination = f"in the directory {data}" if data.is_dir() else f"beside {data}"
    pages.write_page(
        out,
        "label/review.html",
        title=f"{'Blind review' if blind else 'Review'} of {data.name}",
        pairs=build_pairs(rows, manifest.get_base_directory(data), out, blind),
        plot=plot_scores(scores) if scores and not blind else None,
        blind=blind,
        download_name=download_name,
        destination=destination,
    )
    print(f"The page saves {download_name}. Put it {destination}, because its paths are relative.")
