"""Wan itself: checkpoints, LoRA files, the latent cache, generation, and what they cost."""

from psdpo_kit.wan.model import (
    DEFAULT_MODEL,
    DTYPES,
    NATIVE_CLIPS,
    TEXT_ROWS,
    PretrainedWan,
    pad_text,
)

__all__ = ["DEFAULT_MODEL", "DTYPES", "NATIVE_CLIPS", "TEXT_ROWS", "PretrainedWan", "pad_text"]
