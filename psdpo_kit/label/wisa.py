"""Read a download of WISA-80K: a JSON list, and some or all of its videos, zipped or not."""

import itertools
import zipfile
import zlib
from collections import Counter
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from psdpo_kit import wan
from psdpo_kit.core import console, distributed, manifest, storage, video
from psdpo_kit.core.errors import UserError, require
from psdpo_kit.label.journal import open_outputs

REVISION = "dddbd5683581c2ebf0b463e2b1c3342b2094bfb3"  # The main branch has at times had no videos.
PHENOMENA = {
    "collision", "rigid body motion", "elastic motion", "liquid motion", "gas motion",
    "deformation", "melting", "solidification", "vaporization", "liquefaction", "explosion",
    "combustion", "reflection", "refraction", "scattering", "interference and diffraction",
    "unnatural light source",
}  # fmt: skip


class Entry(NamedTuple):
    name: str
    caption: object
    phenomenon: str


def find_videos(source: Path) -> dict[str, Path | zipfile.Path]:
    """Find the download's videos by file name. An unpacked file is preferred to a zipped one."""
    videos: dict[str, Path | zipfile.Path] = {}
    for archive in sorted(source.rglob("*.zip")):
        try:
            root = zipfile.Path(archive)
        except (zipfile.BadZipFile, OSError):
            console.log_info(f"Skipping {archive}, which is incomplete.")
            continue
        members = [name for name in root.root.namelist() if name.endswith(".mp4")]
        videos |= {PurePosixPath(name).name: root / name for name in members}
    return videos | {path.name: path for path in source.rglob("*.mp4")}


def draw_clips(source: Path, count: int, seed: int, video_directory: Path) -> list[manifest.Record]:
    """Draw `count` clips that the trainer can use, as evenly over the phenomena as possible."""
    index = next(source.rglob("wisa-80k.json"), None)
    if index is None:
        raise UserError(f"{source} has no wisa-80k.json. Download qihoo360/WISA-80K into it.")
    records = storage.read_json(index)
    available = find_videos(source)
    fields = {"video_name", "captions", "label"}
    is_list = isinstance(records, list) and all(isinstance(record, dict) for record in records)
    has_fields = is_list and records and fields <= records[0].keys()
    require(has_fields, f"{index} is not a list of records with {', '.join(sorted(fields))}.")
    entries = {}
    for record in records:
        name = PurePosixPath(str(record.get("video_name"))).name.removesuffix(".mp4") + ".mp4"
        phenomenon = str(record.get("label")).strip().lower()
        if name in available and phenomenon in PHENOMENA:
            entries[name] = Entry(name, record.get("captions"), phenomenon)
    require(entries, f"{source} has none of the listed videos. Download revision {REVISION}.")

    def prepare_clip(entry: Entry) -> manifest.Record | None:
        """Unpack a clip if it is zipped, and return its row, or None if it cannot be used."""
        location = available[entry.name]
        clip = wan.NATIVE_CLIPS[8]
        path = location if isinstance(location, Path) else video_directory / entry.name
        if isinstance(location, zipfile.Path):
            try:
                content = location.read_bytes()
            except (zipfile.BadZipFile, zlib.error, EOFError):
                return None
            if path.exists():
                problem = f"{path} exists, and is not WISA's clip. Move it, or choose a new --out."
                require(path.read_bytes() == content, problem)
            else:
                storage.write_file(path, content, durable=False)
        try:
            prompt = manifest.parse_text(entry.caption, "caption")
            frame_count = video.probe_video(path, clip.frames, clip.fps).frames
            require(frame_count >= 5, "it shows no motion")
        except UserError:
            return None
        return {"prompt": prompt, "video": path, "phenomenon": entry.phenomenon}

    order = manifest.interleave_groups(entries.values(), lambda entry: entry.phenomenon, seed)
    prepared = distributed.prefetch_map(prepare_clip, order, distributed.get_worker_count())
    rows = itertools.islice(filter(None, prepared), count)
    drawn = list(console.create_progress_bar(rows, "check clips", min(count, len(order))))
    require(drawn, f"none of the videos in {source} can be read.")
    counts = Counter(row["phenomenon"] for row in drawn)
    console.log_info(f"Drew {len(drawn):,} of {count:,} clips, from {len(entries):,} on disk:")
    console.log_info(", ".join(f"{name} {counts[name]:,}" for name in sorted(PHENOMENA)))
    return drawn


def write_wisa_manifest(source: Path, out: Path, count: int = 10_000, seed: int = 0) -> None:
    """Draw clips for SFT from a download of WISA-80K, evenly over its 17 phenomena.

    Args:
        source: The directory that holds wisa-80k.json and the videos, zipped or unpacked.
        out: The .jsonl manifest to write. Zipped clips are unpacked into a directory beside it.
        count: The number of clips to draw.
        seed: Seeds the choice of clips.
    """
    require(count > 0, f"--count={count} must be above 0.")
    video_directory = out.parent / f"{out.stem}-videos"
    with open_outputs("wisa", out) as outputs:
        storage.remove_temporary_files(video_directory)
        clips = draw_clips(source, count, seed, video_directory)
        outputs.write(out, manifest.serialize_manifest(clips, out))
