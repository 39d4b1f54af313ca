"""Convert between video files and clips of a given size. Frames are uint8 RGB, (T, H, W, 3)."""

__lazy_modules__ = ["av", "av.video.reformatter", "numpy"]

import contextlib
import io
import math
import shlex
import struct
from collections.abc import Iterator, Mapping
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.video.reformatter import ColorTrc, Interpolation, VideoReformatter

from psdpo_kit.core import playback, storage
from psdpo_kit.core.errors import UserError, require

MAX_SIDE = playback.MAX_SIDE
LIMITS = {"frames": 4093, "height": MAX_SIDE, "width": MAX_SIDE, "fps": 240}
# HDR's reference white of 203 nits becomes white, and the highlights above it are compressed.
HDR_TO_SDR = (
    "zscale=t=linear:npl=203,format=gbrpf32le,zscale=p=bt709,tonemap=mobius:param=0.7:desat=0,"
    "zscale=t=bt709:m=bt709:r=tv,format=yuv420p"
)


class ClipSpec(NamedTuple):
    """The part of a video that a model receives: its first frames, at this size and rate."""

    frames: int
    height: int
    width: int
    fps: float

    def match_orientation(self, *videos: "ClipSpec") -> "ClipSpec":
        """Return this clip in the videos' orientation, by swapping height and width if needed."""
        is_portrait = {v.height > v.width for v in videos if v.height != v.width}
        require(len(is_portrait) < 2, "one video is portrait and another landscape")
        swap = is_portrait == {self.height < self.width}
        return self._replace(height=self.width, width=self.height) if swap else self


def check_clip_limits(clip: ClipSpec) -> None:
    for name, value in clip._asdict().items():
        limit = LIMITS[name]
        require(0 < value <= limit, f"--{name}={value} must be above 0 and at most {limit:,}.")


def round_frame_count(count: int) -> int:
    """Round a frame count down to 4k + 1. Wan's VAE would silently drop the other frames."""
    return count - (count - 1) % 4


def get_row_clips(clip: ClipSpec, probes: Mapping[Path, ClipSpec]) -> list[ClipSpec]:
    """Return the clip of each video in a row, given the requested clip and the videos' probes.

    All have the same orientation. The shortest, which is their `min`, is the row's common clip.
    """
    oriented = clip.match_orientation(*probes.values())._replace(fps=float(clip.fps))
    stills = [path for path, x in probes.items() if round_frame_count(x.frames) == 1]
    if 0 < len(stills) < len(probes):
        raise UserError(
            f"{stills[0]} is a still or has under 5 frames at {clip.fps:g} fps, "
            "so only the first frame of the other video would be used"
        )
    return [oriented._replace(frames=round_frame_count(x.frames)) for x in probes.values()]


def get_reader_version(path: Path) -> int:
    """Return the version of the code that decides this file's frames, for stored results' keys.

    Version 2 corrected the timing of packed B-frames, and rejects truncated TS, MPEG-PS and Ogg.
    """
    try:
        head = playback.read_head(path) if path.is_file() else b""
    except OSError:
        return 1
    is_ts = path.suffix.lower() in playback.TS_SUFFIXES or head[:377:188] == b"GGG"
    is_ps_or_ogg = head.startswith((b"\0\0\x01\xba", b"OggS"))
    return 2 if is_ts or is_ps_or_ogg or playback.has_packed_b_frames(head) else 1


def sample_frame_indices(total: int, count: int) -> np.ndarray:
    """Return the indices of up to `count` evenly spaced frames, from the first to the last."""
    return np.linspace(0, total - 1, min(count, total)).round().astype(int)


class DisplayTransform:
    """Transforms stored frames as a player does: stretched, transposed and then flipped."""

    def __init__(self, first: av.VideoFrame, aspect: float) -> None:
        self.aspect = aspect  # A pixel's width over its height.
        self.scaler = VideoReformatter()
        # The display matrix shows the stored pixel (x, y) at (a x + c y, b x + d y).
        matrix = first.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = struct.unpack_from("5i", matrix) if matrix else (1, 0, 0, 0, 1)
        self.transposed = abs(b) > abs(a)
        vertical, horizontal = (b, c) if self.transposed else (d, a)
        self.flipped_axes = tuple(axis for axis, x in enumerate((vertical, horizontal)) if x < 0)

    def get_display_size(self, frame: av.VideoFrame) -> tuple[int, int]:
        """Return a frame's height and width after the transform."""
        height, width = frame.height, round(frame.width * self.aspect)
        return (width, height) if self.transposed else (height, width)

    def scale_and_crop(self, frame: av.VideoFrame, height: int, width: int) -> np.ndarray:
        """Transform the frame, scale it to cover height x width, and crop its centre."""
        size = self.get_display_size(frame)
        scale = max(height / size[0], width / size[1])
        h, w = (math.ceil(side * scale - 1e-6) for side in size)
        stored = (h, w) if self.transposed else (w, h)
        # Without the last two flags, the colours are one or two levels too dark.
        flags = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
        scaled = self.scaler.reformat(frame, *stored, "rgb24", interpolation=flags, threads=1)
        rgb = scaled.to_ndarray()
        upright = np.flip(rgb.swapaxes(0, 1) if self.transposed else rgb, self.flipped_axes)
        top, left = (h - height) // 2, (w - width) // 2
        return upright[top : top + height, left : left + width]


def check_not_hdr(path: Path, frame: av.VideoFrame) -> None:
    """Reject HLG and PQ. PyAV lacks zscale, and its scale filter desaturates their colours."""
    if frame.color_trc in (ColorTrc.ARIB_STD_B67, ColorTrc.SMPTE2084):
        old = path.absolute()  # Otherwise, ffmpeg could parse the name as an option or a URL.
        new = old.with_name(f"{old.stem}-sdr.mp4")
        command = shlex.join(["ffmpeg", "-i", str(old), "-vf", HDR_TO_SDR, "-crf", "12", str(new)])
        raise UserError(f"{path} is HDR. Convert it, and use the new file: {command}")


def decode_frames(
    path: Path, count: int, fps: float
) -> Iterator[tuple[av.VideoFrame, DisplayTransform]]:
    """Yield up to `count` frames at this rate, each with the video's display transform."""
    transform = None
    for frame, aspect in playback.sample_frames(path, count, fps):
        check_not_hdr(path, frame)
        transform = transform or DisplayTransform(frame, aspect)
        yield frame, transform


def probe_video(path: Path, frames: int, fps: float) -> ClipSpec:
    """Return how many of the first `frames` frames a video has, and its display size.

    This decodes the video, because the counts in a file's header are often wrong.
    """
    decoded = decode_frames(path, frames, fps)
    sizes = [transform.get_display_size(frame) for frame, transform in decoded]
    return ClipSpec(len(sizes), *sizes[0], fps)


def read_video(path: Path, clip: ClipSpec, keep_orientation: bool = False) -> np.ndarray:
    """Read at most clip.frames frames. `keep_orientation` may swap its height and width."""
    frames: list[np.ndarray] = []
    for frame, transform in decode_frames(path, clip.frames, clip.fps):
        if keep_orientation and not frames:
            size = transform.get_display_size(frame)
            clip = clip.match_orientation(ClipSpec(1, *size, clip.fps))
        with playback.handle_read_errors(path):  # FFmpeg cannot convert every colour space.
            frames.append(transform.scale_and_crop(frame, clip.height, clip.width))
    return np.stack(frames)


def encode_video(frames: np.ndarray, fps: float) -> bytes:
    """Return an MP4 that browsers can play. Its colours are tagged BT.601, which readers assume."""
    buffer = io.BytesIO()
    with contextlib.closing(av.open(buffer, "w", "mp4")) as container:
        rate = Fraction(fps).limit_denominator(1001)
        # Without cpu-independent, x264's AVX-512 code gives other pixels for the same frames.
        options = {"crf": "12", "colorspace": "smpte170m", "x264-params": "cpu-independent=1"}
        options["chroma_sample_location"] = "center"  # FFmpeg's conversion from RGB puts it there.
        stream = container.add_stream("libx264", rate, options)
        codec = stream.codec_context
        codec.height, codec.width = frames.shape[1:3]
        codec.pix_fmt = "yuv420p"
        codec.thread_count = 1  # Otherwise, the bytes would depend on the number of cores.
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
    return buffer.getvalue()


def write_video(path: Path, frames: np.ndarray, fps: float) -> None:
    storage.write_file(path, encode_video(frames, fps))
