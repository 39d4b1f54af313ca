"""The cache of encoded prompts and videos. A key covers everything that its value depends on."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from psdpo_kit import cost, migrations, wan
from psdpo_kit.core import console, devices, distributed, provenance, storage, video
from psdpo_kit.core.errors import UserError
from psdpo_kit.core.video import ClipSpec
from psdpo_kit.wan.model import VaeAccelerator

CACHE_NAME = ".psdpo-cache"
ENCODER_VERSION = 1  # Raise this when the same frames or prompt give other latents or embeddings.
PIXELS_PER_BATCH = 2**20  # Tiny clips are encoded together, and real ones one at a time.


class VideoSource(NamedTuple):
    path: Path
    digest: str  # Of the file's bytes.
    clip: ClipSpec  # The part that is encoded.


class TensorCache:
    """Tensors on disk, by key. Each is written atomically, so many runs can share a directory."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.hash_video = distributed.memoize(provenance.hash_file)  # Rows share their videos.

    def get_path(self, key: str) -> Path:
        return self.directory / f"v{ENCODER_VERSION}" / key[:2] / f"{key}.safetensors"

    def get(self, key: str) -> Tensor | None:
        """A corrupt entry counts as absent, and so is recomputed."""
        return (storage.load_tensors(self.get_path(key)) or {}).get("value")

    def __contains__(self, key: str) -> bool:
        return self.get(key) is not None

    def __getitem__(self, key: str) -> Tensor:
        if (value := self.get(key)) is None:
            raise UserError(f"{self.get_path(key)} is corrupt. Run again to rebuild it.")
        return value

    def __setitem__(self, key: str, value: Tensor) -> None:
        storage.save_tensors(self.get_path(key), {"value": value}, durable=False)

    def fill_missing[Source, Inputs](
        self,
        noun: str,
        batches: Sequence[Sequence[tuple[str, Source]]],
        read_inputs: Callable[[list[Source]], Inputs],
        load_encoder: Callable[[], Callable[[Inputs], Iterable[Tensor]]],
    ) -> None:
        """Encode the (key, source) batches that lack an entry, sharded over the processes.

        A batch is redone whole, so that rounding does not depend on where a run was killed.
        """
        shard = distributed.shard_items(batches)
        pending = [batch for batch in shard if not all(key in self for key, _ in batch)]
        total = sum(map(len, batches))
        if reused := total - sum(distributed.all_gather_items([len(batch) for batch in pending])):
            count = f"{reused:,} of {total:,}"
            console.log_info(f"Reusing {count} encoded {noun} from {self.directory}")
        if pending:
            encode = load_encoder()
            sources = ([source for _, source in batch] for batch in pending)
            inputs = distributed.prefetch_map(read_inputs, sources, distributed.get_worker_count())
            with console.create_progress_bar(None, f"encode {noun}", sum(map(len, pending))) as bar:
                for batch, values in zip(pending, map(encode, inputs), strict=True):
                    for (key, _), value in zip(batch, values, strict=True):
                        if key not in self:
                            self[key] = value
                    bar.update(len(batch))
            del encode
            devices.release_memory()
        distributed.barrier()

    def encode_prompts(
        self, pretrained: wan.PretrainedWan, prompts: Iterable[str], dtype: torch.dtype
    ) -> dict[str, str]:
        """Encode the prompts that are missing, and return each prompt's key."""
        model = pretrained.digests["text_encoder"], pretrained.digests["tokenizer"], dtype
        keys = {prompt: provenance.hash_values("text", prompt, model) for prompt in prompts}
        entries = sorted((key, prompt) for prompt, key in keys.items())
        batches = list(itertools.batched(entries, cost.PROMPTS_PER_PASS))
        self.fill_missing("prompts", batches, list, lambda: pretrained.load_text_encoder(dtype))
        return keys

    def encode_videos(
        self,
        pretrained: wan.PretrainedWan,
        sources: Iterable[VideoSource],
        accelerate: VaeAccelerator | None = None,
    ) -> dict[VideoSource, str]:
        """Encode the videos that are missing, and return each source's key."""
        vae_digest = pretrained.digests["vae"]
        keys = {}
        for source in dict.fromkeys(sources):
            version = video.get_reader_version(source.path)
            keys[source] = key = self.build_latent_key(source, (vae_digest, version))
            readers = migrations.list_format_2_readers(version)
            old_keys = (self.build_latent_key(source, (vae_digest, old)) for old in readers)
            migrations.migrate_cache_entry(self.get_path(key), map(self.get_path, old_keys))

        entries = {key: source for source, key in keys.items()}
        ordered = sorted(entries.items(), key=lambda entry: (entry[1].clip, entry[0]))
        batches: list[Sequence[tuple[str, VideoSource]]] = []
        for clip, group in itertools.groupby(ordered, lambda entry: entry[1].clip):
            batch_size = max(1, PIXELS_PER_BATCH // (clip.frames * clip.height * clip.width))
            batches += itertools.batched(group, batch_size)

        def read_videos(batch: list[VideoSource]) -> Tensor:
            return torch.from_numpy(np.stack([video.read_video(x.path, x.clip) for x in batch]))

        load_encoder = functools.partial(pretrained.load_video_encoder, accelerate)
        self.fill_missing("videos", batches, read_videos, load_encoder)
        return keys

    @staticmethod
    def build_latent_key(source: VideoSource, encoder: tuple[str, int | str]) -> str:
        return provenance.hash_values("latents", source.digest, source.clip, encoder)

    def probe_video(self, path: Path, clip: ClipSpec) -> tuple[str, ClipSpec]:
        """Return a video's hash, length and size. The same contents are decoded only once."""
        digest = self.hash_video(path)
        version = video.get_reader_version(path)
        key = provenance.hash_values("probe", digest, clip.frames, float(clip.fps), version)
        if (shape := self.get(key)) is None:
            self[key] = shape = torch.tensor(video.probe_video(path, clip.frames, clip.fps)[:3])
        frames, height, width = shape.tolist()
        return digest, ClipSpec(frames, height, width, float(clip.fps))
