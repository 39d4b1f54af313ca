"""From a manifest to batches: the validation split, the videos' checks, encoding and loading."""

import dataclasses
import functools
import itertools
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from psdpo_kit import cost, wan
from psdpo_kit.core import console, devices, distributed, manifest, provenance, storage, video
from psdpo_kit.core.errors import UserError, format_option, raise_if_errors, require
from psdpo_kit.core.manifest import Row
from psdpo_kit.core.video import ClipSpec
from psdpo_kit.train.config import BaseConfig, resolve_model
from psdpo_kit.wan import sampling
from psdpo_kit.wan.cache import CACHE_NAME, TensorCache, VideoSource
from psdpo_kit.wan.model import VaeAccelerator

MAX_COSINE = 1.5  # Semantic scores beyond this are on another scale than the default τ.
ASPECT_TOLERANCE = 0.1  # Crops whose aspect ratios are this close show about the same scene.
PREVIEW_STEPS = 20_000  # This many steps are drawn in advance, to find the rows to encode.

RowVideos = dict[int, list[VideoSource]]  # By row index.


class Batch(Protocol):
    """The script's NamedTuple of tensors."""

    @property
    def latents(self) -> Tensor: ...
    @property
    def text(self) -> Tensor: ...
    def __iter__(self) -> Iterator[Tensor]: ...
    def __init__(self, *tensors: Tensor) -> None: ...
    def _replace(self, *, latents: Tensor = ..., text: Tensor = ...) -> Self: ...


def to_device[B: Batch](batch: B) -> B:
    """Copy a batch to this process's device. A copy from pinned memory does not block the host."""
    device = devices.get_device()
    if device.type == "cuda":
        return type(batch)(*(x.pin_memory().to(device, non_blocking=True) for x in batch))
    return type(batch)(*(x.to(device) for x in batch))


def count_tokens(latents: Tensor) -> int:
    """Count the tokens in (..., C, T, H, W) latents. A token is 2x2 latent pixels."""
    return latents.numel() // latents.shape[-4] // 4


def collate[B: Batch](examples: Iterable[B]) -> list[B]:
    """Concatenate single-row batches of equal shape, up to TOKENS_PER_PASS in each batch."""
    by_shape = defaultdict(list)
    for example in examples:
        by_shape[example.latents.shape].append(example)
    batches = []
    for group in by_shape.values():
        row_count = max(1, cost.TOKENS_PER_PASS // count_tokens(group[0].latents))
        for chunk in itertools.batched(group, row_count):
            length = max(example.text.shape[1] for example in chunk)
            padded = [x._replace(text=wan.pad_text(x.text, length)) for x in chunk]
            batches.append(type(padded[0])(*map(torch.cat, zip(*padded, strict=True))))
    return batches


class Schedule:
    """`schedule[step]` is a step's row indices, from step 1. Late steps are drawn on demand."""

    def __init__(self, draws: Iterator[list[int]], steps: int) -> None:
        self.draws = draws
        self.steps = steps
        self.drawn = list(itertools.islice(draws, min(steps, PREVIEW_STEPS)))
        self.lock = threading.Lock()  # Batches are prefetched in another thread.

    def __getitem__(self, step: int) -> list[int]:
        with self.lock:
            self.drawn += itertools.islice(self.draws, max(0, step - len(self.drawn)))
            return self.drawn[step - 1]


@dataclasses.dataclass(frozen=True)
class Dataset:
    """The training rows and then the validation rows, with what reading them needs."""

    rows: list[Row]
    fields: list[dict[str, float]]  # The script's `row_fields` of each row.
    train_count: int
    pretrained: wan.PretrainedWan
    cache: TensorCache
    sample_prompts: list[str]

    def get_column(self, name: str) -> list[float]:
        """Return a field of each training row."""
        return [fields[name] for fields in self.fields[: self.train_count]]

    def list_used_rows(self, schedule: Schedule) -> list[int]:
        """Return the indices of the rows that a run draws or validates on."""
        is_previewed = schedule.steps <= PREVIEW_STEPS
        drawn = set(itertools.chain(*schedule.drawn)) if is_previewed else range(self.train_count)
        return [*sorted(drawn), *range(self.train_count, len(self.rows))]


def read_dataset(
    cfg: BaseConfig, row_fields: Callable[[Row], dict[str, float]], min_confidence: float
) -> Dataset:
    """Read and check the manifests, and split off the validation rows. No video is decoded."""
    if cfg.data is None:
        raise UserError("training needs `data`, a manifest of pairs or clips.")
    pretrained = resolve_model(cfg)
    default = manifest.get_base_directory(cfg.data) / CACHE_NAME
    directory = cfg.cache_dir or storage.select_writable_directory(default, cfg.out / CACHE_NAME)
    cache = TensorCache(directory)
    rows = read_rows(cfg, cfg.data, pretrained, min_confidence)
    val_rows: list[manifest.Row] = []
    if cfg.val_share:
        rows, val_rows = split_rows(rows, cfg.val_share, cache.hash_video)
        console.log_info(f"The validation split has {len(val_rows):,} rows.")
    elif cfg.val_data:
        val_rows = read_rows(cfg, cfg.val_data, pretrained, min_confidence)
        val_rows = select_unseen_rows(rows, val_rows, cache.hash_video)
    fields, errors = [], []
    for row in rows + val_rows:
        try:
            fields.append(row_fields(row))
        except UserError as error:
            errors.append(f"{row.location}: {error}")
    raise_if_errors(errors, "invalid rows")
    prompts = dict.fromkeys(manifest.read_prompts(cfg.sample_prompts) if cfg.sample_prompts else ())
    return Dataset(rows + val_rows, fields, len(rows), pretrained, cache, list(prompts))


def read_rows(
    cfg: BaseConfig, path: Path, pretrained: wan.PretrainedWan, min_confidence: float
) -> list[Row]:
    kind = manifest.CLIPS if cfg.objective == "sft" else manifest.PAIRS
    is_scored = cfg.objective == "psdpo"
    all_rows = manifest.read_manifest(
        path, kind, is_scored, not cfg.dry_run, cfg.columns, video_directory=cfg.video_dir
    )
    rows = [row for row in all_rows if row.confidence >= min_confidence]
    require(rows, f"every row of {path} has confidence < {min_confidence}.")
    if count := len(all_rows) - len(rows):
        console.log_info(f"Skipping {count:,} rows of {path} with confidence < {min_confidence}.")
    if is_scored and cfg.tau == pretrained.training_defaults.get("tau", type(cfg).tau):
        largest = max(rows, key=lambda row: max(map(abs, row.scores)))
        require(
            max(map(abs, largest.scores)) <= MAX_COSINE,
            f"{largest.location}: scores {largest.scores} are not cosines, so --tau={cfg.tau} "
            "would give the conflicting pairs no weight. Divide CLIP scores by 100, or set --tau.",
        )
    return rows


def split_rows(
    rows: Sequence[Row], fraction: float, hash_video: Callable[[Path], str]
) -> tuple[list[Row], list[Row]]:
    """Hold out a fraction of the prompts. Prompts that have a video in common stay together.

    The split depends neither on --seed nor on the rows' order, so that runs are comparable.
    """
    from scipy.cluster.hierarchy import DisjointSet

    digests = provenance.hash_files((path for row in rows for path in row.videos), hash_video)
    prompts = DisjointSet(row.prompt for row in rows)
    first_prompts: dict[object, str] = {}
    for row in rows:
        for path in row.videos:
            prompts.merge(row.prompt, first_prompts.setdefault(digests[path] or path, row.prompt))
    groups = sorted(prompts.subsets(), key=lambda x: provenance.hash_values("held out", min(x)))
    require(len(groups) > 1, "--val-share needs at least two prompts that share no video.")
    count = min(max(1, round(fraction * len(groups))), len(groups) - 1)
    val_prompts = set().union(*groups[:count])
    train_rows = [row for row in rows if row.prompt not in val_prompts]
    return train_rows, [row for row in rows if row.prompt in val_prompts]


def select_unseen_rows(
    rows: list[Row], val_rows: list[Row], hash_video: Callable[[Path], str]
) -> list[Row]:
    """Reject validation rows that share a video with `rows`, and skip those that share a prompt."""
    digests = provenance.hash_files((x for row in rows + val_rows for x in row.videos), hash_video)
    locations = {digests[path] or path: row.location for row in rows for path in row.videos}
    errors = [
        f"{row.location}: {path.name} is also in {locations[key]}"
        for row in val_rows
        for path in row.videos
        if (key := digests[path] or path) in locations
    ]
    fix = "Omit it, or start a new run with --val-share"
    raise_if_errors(errors, f"--val-data shares videos with --data. {fix}")
    prompts = {tuple(row.prompt.casefold().split()) for row in rows}
    unseen = [row for row in val_rows if tuple(row.prompt.casefold().split()) not in prompts]
    require(unseen, f"every prompt of --val-data is also in --data. {fix}.")
    if count := len(val_rows) - len(unseen):
        console.log_info(f"Skipping {count:,} rows of --val-data whose prompts are in --data.")
    return unseen


def parse_labelled_clip(row: Row, column: str = "stretch") -> ClipSpec | None:
    """Return the clip that `label` or `score` recorded having read, if the row has one."""
    try:
        return ClipSpec._make(+row.fields[column][name] for name in ClipSpec._fields)
    except (TypeError, KeyError):
        return None


def resolve_clip[C: BaseConfig](cfg: C, data: Dataset, stored: Mapping[str, Any]) -> C:
    """Fill in frames, height, width and fps. The size is the resumed run's, else as labelled."""
    native = data.pretrained.native_clip
    clips = [clip for row in data.rows[: data.train_count] if (clip := parse_labelled_clip(row))]
    labelled = max(clips, key=lambda clip: clip.height * clip.width, default=native)
    is_smaller = labelled.height * labelled.width < native.height * native.width
    size = {}
    if stored:
        size = {name: stored[name] for name in ("height", "width") if vars(cfg)[name] is None}
    elif cfg.height is None and cfg.width is None and is_smaller and cfg.objective != "sft":
        cell = data.pretrained.stride * data.pretrained.config["patch_size"][1]
        height, width = (cell * max(1, int(side // cell)) for side in labelled[1:3])
        size = {"height": height, "width": width}
        console.log_info(f"Using --height {height} --width {width}, as the pairs were labelled.")
    clip = data.pretrained.resolve_clip(dataclasses.replace(cfg, **size))
    return dataclasses.replace(cfg, **clip._asdict())


def probe_rows(
    data: Dataset,
    indices: Sequence[int],
    clip: ClipSpec,
    check_memory: Callable[[ClipSpec], None] = lambda _: None,
) -> RowVideos:
    """Decode these rows' videos, and return the part of each that is used. Log any mismatch."""

    def probe_row(index: int) -> tuple[int, list[VideoSource] | UserError, Sequence[ClipSpec]]:
        paths = data.rows[index].videos
        try:
            longer = clip._replace(frames=clip.frames + 1)  # One more frame shows a truncation.
            digests, probes = zip(*(data.cache.probe_video(x, longer) for x in paths), strict=True)
            used = [probe._replace(frames=min(probe.frames, clip.frames)) for probe in probes]
            clips = video.get_row_clips(clip, dict(zip(paths, used, strict=True)))
        except UserError as error:
            return index, error, ()
        check_memory(min(clips))
        return index, list(map(VideoSource, paths, digests, clips)), probes

    shard = distributed.shard_items(indices)
    pending = distributed.prefetch_map(probe_row, shard, distributed.get_worker_count())
    results = list(console.create_progress_bar(pending, "check videos", len(shard), delay=2))
    videos, errors = {}, []
    probed: dict[VideoSource, ClipSpec] = {}
    for index, sources, probes in sorted(distributed.all_gather_items(results)):
        if isinstance(sources, UserError):
            errors.append(f"{data.rows[index].location}: {sources}")
        else:
            videos[index] = sources
            probed |= dict(zip(sources, probes, strict=True))
    raise_if_errors(errors, "invalid videos")
    counts = {
        f"shorter than --frames={clip.frames}": sum(x.clip.frames < clip.frames for x in probed),
        f"cut to --frames={clip.frames}": sum(x.frames > clip.frames for x in probed.values()),
        f"upscaled to --height={clip.height} --width={clip.width}": sum(
            probe.height < source.clip.height or probe.width < source.clip.width
            for source, probe in probed.items()
        ),
    }
    for description in filter(counts.get, counts):
        console.log_info(f"{counts[description]:,} of {len(probed):,} videos are {description}.")
    return videos


def get_common_clip(sources: Iterable[VideoSource]) -> ClipSpec:
    """Return the clip that a row trains on, which is that of its shortest video."""
    return min(source.clip for source in sources)


def check_labels(cfg: BaseConfig, data: Dataset, videos: RowVideos) -> None:
    """Reject pairs that were labelled on other videos, frames or crops than they would train on."""
    digests = {source.path: source.digest for sources in videos.values() for source in sources}
    manifest.check_video_digests([data.rows[index] for index in videos], digests)
    clip = data.pretrained.resolve_clip(cfg)
    options = " ".join(f"{format_option(name)} {x:g}" for name, x in clip._asdict().items())
    describe = "{0} frames of {1}x{2} at {3:g} fps".format
    for index in () if cfg.allow_other_stretch else videos:
        row, trained = data.rows[index], get_common_clip(videos[index])
        scored = parse_labelled_clip(row)
        judged = row.fields.get("level") and (parse_labelled_clip(row, "judged_stretch") or scored)
        for command, recorded in ("label", judged), ("score", cfg.objective == "psdpo" and scored):
            if not recorded or recorded == clip:
                continue
            probes = {path: data.cache.probe_video(path, recorded)[1] for path in row.videos}
            labelled = min(video.get_row_clips(recorded, probes))
            gap = abs((labelled.frames - 1) / labelled.fps - (trained.frames - 1) / trained.fps)
            aspects = labelled.width / labelled.height, trained.width / trained.height
            require(
                gap < 3.9 / min(labelled.fps, trained.fps)  # The VAE takes four frames at a time.
                and math.isclose(*aspects, rel_tol=ASPECT_TOLERANCE),
                f"{row.location} was labelled on {describe(*labelled)}, and would train on "
                f"{describe(*trained)}. Run `{command}` again with {options}, or pass "
                "--allow-other-stretch.",
            )


@dataclasses.dataclass(frozen=True)
class EncodedDataset(Dataset):
    """A Dataset whose used rows are in the cache."""

    videos: RowVideos
    text_keys: dict[str, str]
    latent_keys: dict[VideoSource, str]

    def load(self, index: int) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Return a row's latents (1, V, C, T, H, W), its text (1, S, D) and its fields (1,)."""
        # The VAE is causal, so a longer video's first latents are those of its first frames.
        length = (get_common_clip(self.videos[index]).frames + 3) // 4
        latents = [self.cache[self.latent_keys[x]][:, :length] for x in self.videos[index]]
        text = self.cache[self.text_keys[self.rows[index].prompt]]
        fields = {name: torch.tensor([value]) for name, value in self.fields[index].items()}
        return torch.stack(latents)[None], text[None], fields


def resolve_sample_settings(cfg: BaseConfig, pretrained: wan.PretrainedWan) -> dict[str, Any]:
    """Return the settings of --sample-prompts: `generate`'s defaults, at the model's own size."""
    requested = sampling.GenerationConfig(cfg.model, precision=cfg.precision)
    return sampling.resolve_sampling_config(requested, pretrained, sampling.WAN_NEGATIVE)


def encode_dataset(
    cfg: BaseConfig, data: Dataset, videos: RowVideos, accelerate_vae: VaeAccelerator | None = None
) -> EncodedDataset:
    """Cache the embeddings and latents that are missing. `accelerate_vae` is used under --fast."""
    pretrained, cache = data.pretrained, data.cache
    tokens = max(pretrained.count_tokens(get_common_clip(row)) for row in videos.values())
    console.log_info(
        f"Up to {tokens:,} tokens a video, in {cfg.precision} on {devices.get_device()}."
        + ("" if cfg.fast else "\nBack end: plain, which is diffusers' model. --fast is faster.")
    )
    dtype, accelerate = wan.DTYPES[cfg.precision], accelerate_vae if cfg.fast else None
    encode_text = functools.partial(cache.encode_prompts, pretrained, dtype=dtype)
    text_keys: dict[str, str] = {}
    latent_keys: dict[VideoSource, str] = {}
    # The training rows are batched alone, so that the other inputs cannot change their rounding.
    for _, group in itertools.groupby(videos, lambda index: index < data.train_count):
        indices = list(group)
        text_keys |= encode_text(data.rows[index].prompt for index in indices)
        sources = (source for index in indices for source in videos[index])
        latent_keys |= cache.encode_videos(pretrained, sources, accelerate)
    if data.sample_prompts:
        negative = resolve_sample_settings(cfg, pretrained)["negative_prompt"]
        text_keys |= encode_text([negative, *data.sample_prompts])
    return EncodedDataset(**vars(data), videos=videos, text_keys=text_keys, latent_keys=latent_keys)
