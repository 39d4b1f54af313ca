"""Parse table files into records: CSV, JSON, JSON Lines, Parquet, text, or a directory of clips."""

import csv
import functools
import glob
import io
import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from psdpo_kit.core import console, storage
from psdpo_kit.core.errors import UserError, require

MAX_ROW_LENGTH = 1_000_000  # In characters.
MAX_HEADER_LINES = 20  # A CSV's header must be within this many first lines.
VIDEO_SUFFIXES = (
    ".3gp", ".apng", ".avi", ".flv", ".gif", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg",
    ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".webm", ".webp", ".wmv", ".y4m",
)  # fmt: skip
BACKSLASH_HINT = "in JSON a backslash starts an escape, so write paths with / or double each one"

Record = dict[str, Any]
Entry = tuple[str, Record | str]  # A row's location, such as "row 3", and its record or its error.


def read_table(path: Path, expected_columns: Collection[str]) -> list[Entry]:
    """Read every row. `expected_columns` distinguishes a CSV's header from title lines above it."""
    suffix = path.suffix.lower()
    if path.is_dir():
        return list(read_directory(path))
    if suffix == ".parquet":
        return list(read_parquet(path))
    text = storage.read_text(path)
    if suffix in (".csv", ".tsv"):
        return list(parse_csv(path, text, expected_columns))
    if suffix == ".txt":
        return list(parse_prompt_list(path, text))
    is_one_document = re.match(r"\s*(\[|\{\s*\n)", text)
    return list(parse_json_array(path, text) if is_one_document else parse_json_lines(text))


def normalize_column_name(name: str) -> str:
    """Convert a name such as "Sem Chosen" to sem_chosen."""
    return "_".join(name.replace('"', "").lower().split())


def build_record(value: object) -> Record | str:
    if not isinstance(value, dict):
        return "not a JSON object"
    return {normalize_column_name(name): cell for name, cell in value.items()}


def parse_prompt_list(path: Path, text: str) -> Iterator[Entry]:
    """Yield a prompt for each line that is neither blank nor a # comment."""
    comments = []
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if line.startswith("#"):
            comments.append(number)
        elif "\t" in line:
            yield f"row {number}", "it contains a tab; rename a table to .tsv, with a prompt column"
        elif line:
            yield f"row {number}", {"prompt": line}
    if comments:
        console.log_info(f"{path}: skipped # comments: {len(comments):,}, from row {comments[0]}.")


def find_header(lines: list[str], expected_columns: Collection[str]) -> tuple[int, str]:
    """Return the index and the delimiter of the first line that names an expected column.

    A line with one cell may be a title, so it ranks second. The fallback is the widest line.
    """

    def inspect_line(start: int, delimiter: str) -> tuple[bool, int]:
        text = "".join(lines[start : start + MAX_HEADER_LINES])  # A cell may span lines.
        stream = io.StringIO(text[:MAX_ROW_LENGTH])
        cells = next(csv.reader(stream, delimiter=delimiter, skipinitialspace=True), [])
        names = set(map(normalize_column_name, cells)) - {""}
        return not names.isdisjoint(expected_columns), len(names)

    def rank_candidate(candidate: tuple[int, str]) -> tuple[bool, int]:
        has_expected_column, width = inspect_line(*candidate)
        return has_expected_column, min(width, 2) if has_expected_column else width

    starts = range(MAX_HEADER_LINES)
    delimiters = (max(",;\t", key=functools.partial(inspect_line, start)) for start in starts)
    return max(enumerate(delimiters), key=rank_candidate)


def parse_csv(path: Path, text: str, expected_columns: Collection[str]) -> Iterator[Entry]:
    """Yield a CSV's rows, numbered by line."""
    csv.field_size_limit(MAX_ROW_LENGTH)
    lines = io.StringIO(text).readlines()
    start, delimiter = find_header(lines, expected_columns)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    location = f"row {start + 1}"
    header: list[str] = []
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            names = [normalize_column_name(cell) for cell in cells]
            if not header:
                header = names
                repeated = ", ".join(sorted({x for x in header if x and header.count(x) > 1}))
                require(not repeated, f"{path} has more than one column named {repeated}.")
            elif any(cells[len(header) :]):
                yield location, f"more cells than columns; quote text that contains {delimiter!r}"
            elif any(cells) and names != header:
                yield location, dict(zip(header, cells + [""] * len(header), strict=False))
            location = f"row {start + reader.line_num + 1}"
    except csv.Error as error:
        yield location, f"not valid CSV ({error}); check its quotes"


def parse_json(text: str, message: str) -> Any:
    """Parse JSON, or raise a UserError that starts with `message` unless a backslash caused it."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = BACKSLASH_HINT if str(error).startswith("Invalid \\") else message
        line = f" (line {getattr(error, 'lineno', 1)})" if "\n" in text else ""
        raise UserError(cause + line) from None


def parse_json_lines(text: str) -> Iterator[Entry]:
    """Yield the rows of JSON Lines, numbered by line."""
    for number, line in enumerate(text.split("\n"), 1):
        try:
            require(len(line) <= MAX_ROW_LENGTH, f"over the limit of {MAX_ROW_LENGTH:,} characters")
            if line := line.strip().removeprefix("\ufeff"):  # Concatenated files keep their BOMs.
                value = parse_json(line, "not a JSON object on one line")
                yield f"row {number}", build_record(value)
        except UserError as error:
            yield f"row {number}", str(error)


def parse_json_array(path: Path, text: str) -> Iterator[Entry]:
    """Yield the items of a JSON array, numbered from 1. A string item is a prompt."""
    try:
        items = parse_json(text, "it is neither one JSON array nor an object on each line")
    except UserError as error:
        raise UserError(f"{path} cannot be read: {error}.") from None
    for number, item in enumerate(items if isinstance(items, list) else [items], 1):
        yield f"row {number}", build_record({"prompt": item} if isinstance(item, str) else item)


def read_parquet(path: Path) -> Iterator[Entry]:
    """Yield a Parquet file's rows, numbered from 1. Dates, decimals and bytes become strings."""
    import pyarrow
    import pyarrow.parquet

    def format_value(value: object) -> str:
        return f"<{len(value)} bytes>" if isinstance(value, bytes) else str(value)

    with path.open("rb") as file:
        try:
            batches = pyarrow.parquet.ParquetFile(file).iter_batches(256)
            for number, row in enumerate((row for x in batches for row in x.to_pylist()), 1):
                value = json.loads(json.dumps(row, default=format_value))
                yield f"row {number}", build_record(value)
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            raise UserError(f"{path} cannot be read as Parquet: {error}") from None


def read_parquet_shards(directory: Path) -> Iterator[Entry]:
    """Yield the rows of a directory's Parquet files, which must all belong to one split."""
    shards = sorted(directory.glob("[!.]*.parquet"))
    hint = "If a table such as candidates.jsonl or metadata.csv lists the videos, give its path."
    require(shards, f"{directory} has no video with a .txt caption, and no Parquet file. {hint}")
    splits = {match[1] for x in shards if (match := re.match(r"(.+)-\d{5}-of-\d{5}", x.name))}
    cause = f"{directory} has shards of several splits: {', '.join(sorted(splits))}"
    require(len(splits) < 2, f"{cause}. Move each split to a directory of its own.")
    for shard in shards:
        yield from ((f"{shard.name}, {location}", row) for location, row in read_parquet(shard))


def is_still_webp(path: Path) -> bool:
    """Return whether a file is a WebP image whose header lacks the animation flag."""
    if path.suffix.lower() != ".webp" or not path.is_file():
        return False
    with path.open("rb") as file:
        header = file.read(21).ljust(21, b"\0")
    return header[8:12] == b"WEBP" and not (header[12:16] == b"VP8X" and header[20] & 2)


def read_directory(directory: Path) -> Iterator[Entry]:
    """Yield a row per clip, with a.mp4's caption in a.txt or a.mp4.txt, or else read shards."""
    names = sorted(map(Path, glob.glob("**/*.*", root_dir=directory, recursive=True)))  # No hidden.
    captions = {name.with_suffix(""): name for name in names if name.suffix.lower() == ".txt"}
    clips_by_caption = defaultdict(list)
    uncaptioned = []
    for clip in names:
        if clip.suffix.lower() not in VIDEO_SUFFIXES or is_still_webp(directory / clip):
            continue
        if caption := captions.get(clip) or captions.get(clip.with_suffix("")):
            clips_by_caption[caption].append(clip)
        elif not (directory / clip).is_dir():
            uncaptioned.append(clip)
    if not clips_by_caption:
        yield from read_parquet_shards(directory)
        return
    if unused := [name for name in captions.values() if name not in clips_by_caption]:
        summary = f"{len(unused):,}, such as {unused[0]}"
        console.log_info(f"{directory}: .txt files without a video: {summary}.")
    for clip in uncaptioned:
        yield clip.as_posix(), f"its caption {clip.with_suffix('.txt').name} is missing"
    for caption, (clip, *others) in clips_by_caption.items():
        try:
            other_names = " and ".join(other.name for other in others)
            require(not others, f"it shares its caption with {other_names}; keep one of them")
            prompt = storage.read_text(directory / caption)
            yield clip.as_posix(), {"prompt": prompt, "video": clip.as_posix()}
        except UserError as error:
            yield clip.as_posix(), str(error)
