"""Manifests and prompt lists: map a table's columns, validate its rows, and write JSON Lines."""

import functools
import itertools
import math
import os
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro

from psdpo_kit.core import console, provenance, storage, tables
from psdpo_kit.core.errors import UserError, get_command_name, raise_if_errors, require
from psdpo_kit.core.tables import Record, normalize_column_name

MAX_PROMPT_LENGTH = 20_000  # In characters.

# Each of the three kinds of manifest is identified by the columns that name its videos.
CLIPS = ("video",)
CANDIDATES = ("videos",)
PAIRS = ("chosen", "rejected")
SCORES = ("sem_chosen", "sem_rejected")
LIST_COLUMNS = ("videos", "rewards")  # --columns can gather each of these from several columns.
COLUMNS = ("prompt", *CLIPS, *LIST_COLUMNS, "winner", *PAIRS, *SCORES, "confidence")
WINNER_VALUES = ("A", "B")

VideoDirectory = Annotated[
    Path | None,
    tyro.conf.arg(help="The base of relative video paths. None is the manifest's directory."),
]
WinnerValues = Annotated[
    tuple[str, str],
    tyro.conf.arg(
        metavar="FIRST SECOND",
        help="The winner column's values for the first and the second video. Others are ties.",
    ),
]


@dataclass(frozen=True, slots=True)
class Row:
    location: str  # The file name and line number, for messages: "pairs.jsonl, row 3".
    prompt: str
    videos: tuple[Path, ...]  # In a pair, the chosen video comes first.
    scores: tuple[float, ...]  # Each video's semantic score, or empty if the row has none.
    fields: Record  # Every column's unparsed value, after --columns is applied.
    confidence: float = 1.0
    rewards: tuple[float, ...] = ()  # Each candidate's reward, from `rewards` or `winner`.

    def number(self, column: str) -> float:
        """Return the value of one of the manifest's columns, which must be a finite number."""
        require(normalize_column_name(column) in self.fields, f"{column} is missing")
        return parse_number(self.fields[normalize_column_name(column)], column)


def parse_column_mapping(columns: Sequence[str]) -> dict[str, list[str]]:
    """Parse --columns into a mapping from each standard name to its source columns."""
    usage = "--columns takes NAME=COLUMN, as in `--columns prompt=caption video=video_path`"
    mapping: dict[str, list[str]] = {}
    for item in columns:
        name, _, value = map(normalize_column_name, item.partition("="))
        sources = item.partition("=")[2].split(",") if name in LIST_COLUMNS else [value]
        sources = [normalize_column_name(source) for source in sources]
        require(all(sources) and "=" not in value, f"{usage}, not {item!r}.")
        require(name in COLUMNS, f"{usage}. NAME is one of {', '.join(COLUMNS)}, not {name!r}.")
        require(name not in mapping, f"--columns gives {name} twice.")
        require(len(set(sources)) == len(sources), f"--columns {item} names a column twice.")
        mapping[name] = sources
    return mapping


def rename_columns(record: Record, mapping: Mapping[str, Sequence[str]]) -> Record:
    source_names = set(itertools.chain(*mapping.values()))
    renamed = {name: value for name, value in record.items() if name not in source_names}
    for name, sources in mapping.items():
        values = [record.get(source) for source in sources]
        renamed[name] = values if len(values) > 1 else values[0]
    return renamed


def parse_rows[T](
    path: Path,
    convert: Callable[[str, Record], T],
    *required_columns: str,
    columns: Sequence[str] = (),
    hint: Callable[[Record], str] = lambda _: "",
) -> list[T]:
    """Return convert(location, record) for each row. All invalid rows are reported in one error.

    If no row has one of the `required_columns`, the error reports that, with hint(first record).
    """
    mapping = parse_column_mapping(columns)
    unmapped = [name for name in required_columns if name not in mapping]
    expected = list(dict.fromkeys(itertools.chain(unmapped, *mapping.values())))
    entries = tables.read_table(path, expected)
    records = [record for _, record in entries if not isinstance(record, str)]
    actual = dict.fromkeys(name for record in records for name in record if name)
    if records and (missing := [name for name in expected if name not in actual]):
        lines = [
            f"{path} has no column named {' or '.join(missing)}.",
            f"Expected: {', '.join(expected)}",
            f"Found: {', '.join(actual)[:1000]}",
            hint(rename_columns(records[0], mapping)),
        ]
        raise UserError("\n  ".join(filter(None, lines)))

    rows, errors, file_name = [], [], path.absolute().name
    for location, record in entries:
        try:
            if isinstance(record, str):
                raise UserError(record)
            rows.append(convert(f"{file_name}, {location}", rename_columns(record, mapping)))
        except UserError as error:
            errors.append(f"{location}: {error}")
    raise_if_errors(errors, f"{path} has invalid rows")
    require(rows, f"{path} has no rows.")
    return rows


def parse_text(value: object, name: str) -> str:
    """Return a cell's stripped text, or raise an error that names the cell."""
    if not isinstance(value, str) or not value.strip():
        raise UserError(f"{name} is missing, or is not text")
    limit = MAX_PROMPT_LENGTH
    require(len(value) <= limit, f"{name} is over the limit of {limit:,} characters")
    require(not re.search("[\0\ud800-\udfff]", value), f"{name} contains an invalid character")
    return value.strip()


def parse_number(value: object, name: str) -> float:
    """Return a cell's finite number. A decimal comma and a Unicode minus sign are accepted."""
    try:
        number = float(str(value).replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        number = math.nan
    require(math.isfinite(number), f"{name} is {value!r}, not a finite number")
    return number


def parse_list(value: object, name: str, example: str) -> list[Any]:
    """Return a cell's list of two or more values. A CSV cell contains the list as JSON."""
    message = f"{name} is not like {example}"
    values = tables.parse_json(value, message) if isinstance(value, str) else value
    if not isinstance(values, list) or len(values) < 2:
        raise UserError(message)
    return values


def parse_video_path(value: object, name: str, base_directory: Path) -> Path:
    """Return the path in a cell, which is text or a Hugging Face {"bytes", "path"} struct."""
    if isinstance(value, dict):
        require(not value.get("bytes"), f"{name} must be a file's path, not an embedded video")
        value = value.get("path")
    text = parse_text(value, name)
    require("://" not in text, "a manifest names local files, not URLs")
    has_escape = re.search("[\b\f\n\r\t]", str(value).rstrip())  # As in "videos\new.mp4".
    require(not has_escape, f"{value!r} contains a control character; {tables.BACKSLASH_HINT}")
    return base_directory / text.replace("\\", "/")


def parse_rewards(value: object, video_count: int) -> tuple[float, ...]:
    if value in (None, ""):
        return ()
    rewards = parse_list(value, "rewards", "[0.7, 0.2]")
    require(len(rewards) == video_count, f"it has {len(rewards)} rewards for {video_count} videos")
    for reward in rewards:  # Unlike a cosine, a reward may be in the thousands.
        is_ambiguous = re.fullmatch(r"\W?[1-9]\d{0,2},\d{3}", str(reward))
        message = f"the comma in {reward} may mark thousands; drop it or use a point"
        require(not is_ambiguous, message)
    return tuple(parse_number(reward, "a reward") for reward in rewards)


def normalize_winner(value: object) -> str:
    """Ignore case and padding, and the ".0" of an integer column that was saved as floats."""
    return "" if value is None else re.sub(r"^(-?\d+)[.,]0+$", r"\1", str(value).strip().lower())


def report_winners(path: Path, counts: Counter[str], first: str, second: str) -> None:
    """Log how often each value of the winner column occurs, and reject a table of only ties."""
    ties = Counter({value: n for value, n in counts.items() if value not in (first, second)})
    listed = ", ".join(f"{value[:40]!r}: {count:,}" for value, count in ties.most_common(8))
    cause = f"no winner in {path} is {first!r} or {second!r}. Its values are {listed}"
    fix = "Pass the values for the first and the second video as --winner-values FIRST SECOND."
    require(ties != counts, f"{cause}. {fix}")
    wins = f"the first video wins {counts[first]:,} rows, and the second {counts[second]:,}"
    console.log_info(f"{path}: {wins}." + (f" Ties, which make no pair: {listed}." if ties else ""))


def read_manifest(
    path: Path,
    kind: Sequence[str],
    scored: bool = False,
    must_exist: bool = True,
    columns: Sequence[str] = (),
    *,
    video_directory: Path | None = None,
    winner_values: Sequence[str] = WINNER_VALUES,
) -> list[Row]:
    """Read a manifest whose `kind` is CLIPS, CANDIDATES or PAIRS.

    `scored` requires each pair's semantic scores, and `must_exist` each video's file. The other
    parameters are the options --columns, --video-dir and --winner-values. The `winner` of two
    candidates is returned as their rewards, which are equal for a tie.
    """
    base_directory = video_directory or get_base_directory(path)
    if video_directory:
        require(video_directory.is_dir(), f"no such --video-dir: {video_directory}")
    first, second = map(normalize_winner, winner_values)
    require(first != second, f"--winner-values must be two different values, not {first!r} twice.")
    is_winner_mapped = "winner" in parse_column_mapping(columns)
    label_command = f"`{get_command_name('pce_min')} label`"
    require(kind == CANDIDATES or not is_winner_mapped, f"only {label_command} reads a winner.")
    winner_counts: Counter[str] = Counter()
    options = ["--data", str(path), *(["--columns", *columns] if columns else [])]
    options += ["--video-dir", str(video_directory)] if video_directory else []
    score_command = f"{get_command_name('pce_min')} score {shlex.join(options)} --out scored.jsonl"
    score_hint = f"`{score_command}` adds the scores"

    def build_hint(record: Record) -> str:
        has_pairs = all(record.get(name) for name in PAIRS)
        if scored and has_pairs and not any(name in record for name in SCORES):
            return f"{score_hint}. If the file has them under other names, use --columns."
        return build_columns_hint(record, kind)

    def parse_candidate_rewards(record: Record, video_count: int) -> tuple[float, ...]:
        if not is_winner_mapped and ("winner" not in record or record.get("rewards")):
            return parse_rewards(record.get("rewards"), video_count)
        require(video_count == 2, f"a row with a winner must have 2 videos, not {video_count}")
        winner_counts[winner := normalize_winner(record["winner"])] += 1
        return {first: (1.0, 0.0), second: (0.0, 1.0)}.get(winner, (0.5, 0.5))

    def parse_row(location: str, record: Record) -> Row:
        prompt = parse_text(record.get("prompt"), "prompt")
        cells = [record.get(name) for name in kind]
        if kind == CANDIDATES:
            cells = parse_list(cells[0], "videos", '["a.mp4", "b.mp4"]')
        videos = tuple(parse_video_path(cell, " or ".join(kind), base_directory) for cell in cells)
        missing = [str(video) for video in videos if must_exist and not os.path.isfile(video)]
        require(not missing, f"no such video: {', '.join(missing)}; check the path or --video-dir")
        rewards = parse_candidate_rewards(record, len(videos)) if kind == CANDIDATES else ()
        # A video may tie with itself, but it cannot be ranked against itself.
        ranked = set(zip(videos, rewards or range(len(videos)), strict=True))
        require(len(set(videos)) == len(ranked), "it names the same video twice")
        names = [name for name in SCORES if kind == PAIRS and record.get(name) not in (None, "")]
        require(len(names) == 2 or not scored, f"a semantic score is missing; {score_hint}")
        numbers = tuple(parse_number(record[name], name) for name in names)
        scores = numbers if len(numbers) == 2 else ()
        has_confidence = kind == PAIRS and record.get("confidence") not in (None, "")
        confidence = parse_number(record["confidence"], "confidence") if has_confidence else 1.0
        return Row(location, prompt, videos, scores, record, confidence, rewards)

    required_columns = "prompt", *kind, *(SCORES if scored else ())
    rows = parse_rows(path, parse_row, *required_columns, columns=columns, hint=build_hint)
    if winner_counts:
        report_winners(path, winner_counts, first, second)
    return rows


def build_columns_hint(record: Record, kind: Sequence[str]) -> str:
    """Suggest how to read a table that lacks required columns, given its first record."""
    label_command = f"{get_command_name('pce_min')} label"
    cells = {name: x.get("path") if isinstance(x, dict) else x for name, x in record.items()}
    videos = [name for name, x in cells.items() if str(x).lower().endswith(tables.VIDEO_SUFFIXES)]
    if kind in (PAIRS, CANDIDATES) and len(videos) > 1 and not set(PAIRS) & set(videos):
        # Suggesting chosen=FIRST rejected=SECOND would invert each row that the second video won.
        option = shlex.quote(f"videos={videos[0]},{videos[1]}")
        return (
            f"If a column names each row's winner, run `{label_command} --columns {option} "
            "winner=COLUMN --winner-values FIRST SECOND`. For votes, use rewards=COLUMN,COLUMN.\n  "
            "Only if one column is the winner in every row, use `--columns chosen=COLUMN "
            "rejected=COLUMN` with `score` or the trainer. Other columns map like prompt=caption."
        )
    example = ["videos=file_1,file_2"] if kind == CANDIDATES else [f"{x}={x}_path" for x in kind]
    hint = f"Map other names as in `--columns {' '.join(['prompt=caption', *example])}`."
    if kind == PAIRS and "videos" in record:
        hint += f"\n  It contains candidates. `{label_command}` converts them to pairs."
    elif kind == PAIRS and len(videos) < 2 and ("video" in record or videos):
        hint += "\n  It contains single clips, not pairs. To train on clips, use `--objective sft`."
    return hint


def hash_rows(rows: Sequence[Row]) -> list[str]:
    """Return a hash for each row, of its prompt and its videos' bytes."""
    digests = provenance.hash_files(path for row in rows for path in row.videos)
    return [provenance.hash_values(row.prompt, [digests[x] for x in row.videos]) for row in rows]


def check_video_digests(
    rows: Sequence[Row], digests: Mapping[Path, str | None] | None = None
) -> None:
    """Reject pairs whose videos have changed since labelling. `digests` saves hashing them."""
    rows = [row for row in rows if isinstance(row.fields.get("video_digests"), list)]
    digests = digests or provenance.hash_files(path for row in rows for path in row.videos)
    changed = [
        f"{row.location}: {path}"
        for row in rows
        for path, stored in zip(row.videos, row.fields["video_digests"], strict=False)
        if digests[path] and digests[path] != stored
    ]
    heading = "these videos have changed since their pairs were labelled. Label them again"
    raise_if_errors(changed, f"{heading}, or if you edited a row, delete its video_digests")


def read_prompts(path: Path, columns: Sequence[str] = ()) -> list[str]:
    """Read the lines of a .txt file, or the prompt column of any manifest."""

    def parse_prompt(_: str, record: Record) -> str:
        return parse_text(record.get("prompt"), "prompt")

    build_hint = functools.partial(build_columns_hint, kind=())
    return parse_rows(path, parse_prompt, "prompt", columns=columns, hint=build_hint)


def get_base_directory(path: Path) -> Path:
    """Return the directory that a manifest's paths are relative to without --video-dir."""
    return path if path.is_dir() else path.parent


@functools.lru_cache(256)
def get_relative_directory(directory: Path, start: Path) -> Path:
    """Return the path from `start` to `directory`, resolving symlinks only where necessary."""
    unresolved = Path(os.path.relpath(directory, start))
    if (start / unresolved).resolve() == directory.resolve():  # On disk, ".." follows symlinks.
        return unresolved
    return Path(os.path.relpath(directory.resolve(), start.resolve()))


def get_relative_path(video: Path, file: Path) -> str:
    """Return a video's path relative to the directory of the file that refers to it."""
    directory = get_relative_directory(video.parent.absolute(), file.parent.absolute())
    return (directory / video.name).as_posix()


def serialize_manifest(records: Iterable[Mapping[str, Any]], path: Path) -> str:
    """Return the records as JSON Lines, with each Path made relative to the file at `path`."""

    def serialize_value(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [serialize_value(item) for item in value]
        return get_relative_path(value, path) if isinstance(value, Path) else value

    rows = ({name: serialize_value(value) for name, value in x.items()} for x in records)
    return storage.format_json_lines(rows)


def write_manifest(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    storage.write_file(path, serialize_manifest(records, path))


def interleave_groups[T](items: Iterable[T], group: Callable[[T], object], seed: int) -> list[T]:
    """Shuffle the items and take them round-robin by group, so that any prefix is balanced."""
    groups = defaultdict(list)
    for item in sorted(items, key=lambda item: provenance.derive_seed(seed, item)):
        groups[group(item)].append(item)
    return [item for batch in itertools.zip_longest(*groups.values()) for item in batch if item]
