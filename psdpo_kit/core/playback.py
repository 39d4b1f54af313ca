"""Decode the frames that a player displays at given times, and reject truncated or corrupt files.

FFmpeg's best-effort timestamps and fps filter cannot replace this. They switch from pts to dts only
after an out-of-order frame, which repeats and drops frames of H.264 in AVI, ASF and MPEG-PS, and of
packed Xvid. They also drop everything after the timestamps restart in a concatenated file.
"""

__lazy_modules__ = ["av", "av.container", "av.stream", "av.video.frame"]

import contextlib
import itertools
import os
import re
import statistics
import struct
import uuid
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import av
from av.container import InputContainer
from av.stream import Disposition
from av.video.frame import PictureType

from psdpo_kit.core.errors import UserError, require

MAX_SIDE = 8192
MAX_GAP = 10  # Seconds. As in ffmpeg, a longer gap in a TS or MPEG file is a discontinuity.
HEAD_BYTES, TAIL_BYTES = 2**20, 2**17  # The tail covers the largest Ogg page or PES packet.
TS_SUFFIXES = ".ts", ".mts", ".m2ts"
ASF_FILE_PROPERTIES = uuid.UUID("8cabdca1-a947-11cf-8ee4-00c00c205365").bytes_le
# Allow only containers that hold their own frames. FFmpeg would open whatever a playlist names.
LOCAL_ONLY = {
    "format_whitelist": "mov,matroska,gif,apng,webp_anim,avi,mpegts,mpeg,flv,ogg,asf",
    "protocol_whitelist": "none",
}


@contextlib.contextmanager
def handle_read_errors(path: Path) -> Iterator[None]:
    """Convert FFmpeg's errors to a UserError that names the file."""
    try:
        yield
    except (av.FFmpegError, OSError) as error:
        raise UserError(f"{path} is not a readable video ({error.strerror})") from None


def read_head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(HEAD_BYTES)


def has_packed_b_frames(head: bytes) -> bool:
    """Detect DivX and Xvid's packed bitstream as FFmpeg's decoder does, by its user data."""
    return bool(re.search(rb"\0\0\x01\xb2DivX\d+(b|Build)\d+p", head))


def has_valid_tail(format_name: str, tail: bytes) -> bool:
    """Return whether a file in a format without a length field ends on a complete unit."""
    match format_name:
        case "gif":
            return b"\0;" in tail[-64:]
        case "apng":
            return b"IEND" in tail[-64:]
        case "mpegts":  # The last packets start with the sync byte, in TS, M2TS or DVB's framing.
            layouts = (188, 188), (188, 192), (204, 204)
            return any(tail[-start::-stride][:3] == b"GGG" for start, stride in layouts)
        case "mpeg":  # The last PES packet has its stated length.
            packets = re.finditer(rb"(?s)\0\0\x01[\xbd-\xef](..)", tail)
            ends = [packet.end() + int.from_bytes(packet[1]) for packet in packets]
            return not ends or ends[-1] <= len(tail)
        case "ogg":  # The last page has the end-of-stream flag, and all of its segments.
            page = tail[tail.rfind(b"OggS\0") :]
            is_last = len(page) > 26 and page[5] & 4 > 0
            return is_last and len(page) >= 27 + page[26] + sum(page[27 : 27 + page[26]])
    return True


def sample_frames(path: Path, count: int, fps: float) -> Iterator[tuple[av.VideoFrame, float]]:
    """Yield the frame on screen at each time k / fps, for k < count, and its pixel aspect ratio."""
    options = dict(LOCAL_ONLY)
    if path.suffix.lower() in TS_SUFFIXES:
        options["merge_pmt_versions"] = "1"  # Concatenated files may renumber the same stream.
    with (
        handle_read_errors(path),
        path.open("rb") as file,
        av.open(file, "r", container_options=options) as container,
    ):
        reader = StreamReader(path, container)
        aspect = float(reader.stream.sample_aspect_ratio or 1)
        tolerance = reader.get_time_tolerance(fps)
        index = 0
        for frame, end_time in reader.decode_with_end_times(1 / fps):
            while not index or index / fps < end_time - tolerance:
                yield frame, aspect
                if (index := index + 1) == count:
                    return
        reader.check_truncation()
        require(index, f"{path} has no frames")


class StreamReader:
    """Reads the video stream of an open file once, from its start."""

    def __init__(self, path: Path, container: InputContainer) -> None:
        self.path = path
        self.container = container
        self.head = read_head(path)
        self.is_discontinuous = container.format.flags & av.format.Flags.ts_discont.value
        self.demuxed_seconds = 0.0  # The latest end time of any stream's packets so far.
        self.packets: Iterator[av.Packet] = container.demux()
        self.stream = self.select_stream()
        require(codec := self.stream.codec_context, f"{path} is in a codec that FFmpeg cannot read")
        codec.thread_count = 1  # Callers already decode several videos at once.
        self.check_size(codec.width, codec.height)

    def select_stream(self) -> av.VideoStream:
        """Prefer a stream with several frames, as cover art may be unmarked, then the default."""
        candidates = self.container.streams.video
        videos = [x for x in candidates if not x.disposition & Disposition.attached_pic]
        require(videos, f"{self.path} has no video stream")
        first = list(itertools.islice(self.packets, 500 if len(videos) > 1 else 0))
        self.packets = itertools.chain(first, self.packets)
        counts = Counter(packet.stream_index for packet in first if packet.size)
        return max(videos, key=lambda x: (counts[x.index] > 1, x.disposition & Disposition.default))

    def check_size(self, width: int, height: int) -> None:
        require(max(width, height) <= MAX_SIDE, f"{self.path} is over {MAX_SIDE} px")

    def get_time_tolerance(self, fps: float) -> float:
        """Return how many seconds late a frame may start, and still count as on time."""
        if abs(float(self.stream.average_rate or 0) / fps - 1) < 0.02:
            return 0.25 / fps  # The rate already matches, so jitter must not drop any frames.
        # A GIF rounds times to hundredths of a second, and WebM to thousandths.
        return 0.006 if self.container.format.name == "gif" else 0.002

    def read_packets(self) -> Iterator[av.Packet]:
        """Yield the stream's packets from its first keyframe, where a player would start."""
        has_keyframe = False
        for packet in self.packets:
            if packet.pts is not None:
                end_time = float((packet.pts + (packet.duration or 0)) * packet.time_base)
                self.demuxed_seconds = max(self.demuxed_seconds, end_time)
            # An empty packet, as Theora uses to repeat a frame, would flush the decoder.
            is_selected = packet.size > 0 and packet.stream is self.stream
            if is_selected and (has_keyframe := has_keyframe or packet.is_keyframe):
                yield packet
        if self.is_discontinuous:  # TS, MPEG-PS and Ogg can return a partial last packet.
            self.check_truncation()
        yield av.Packet()  # This flushes the decoder.

    def decode_packet(self, packet: av.Packet) -> list[av.VideoFrame]:
        with contextlib.suppress(av.InvalidDataError):
            frames = self.stream.decode(packet)
            if not any(frame.is_corrupt or frame.decode_error_flags for frame in frames):
                return frames
        raise UserError(f"{self.path} is truncated or corrupt")

    def decode_with_gaps(self) -> Iterator[tuple[av.VideoFrame, float | None]]:
        """Yield each frame with the seconds since the previous one, if both have timestamps.

        B-frames are stored out of order, so valid pts must sometimes decrease between packets. If
        they never do, as in AVI, or if one packet holds two frames, only the dts are usable.
        """
        previous_pts = previous_frame = None
        is_packed = has_packed_b_frames(self.head)
        is_reordered = has_b_frames = False
        for packet in self.read_packets():
            if packet.pts is not None:
                is_reordered |= previous_pts is not None and packet.pts < previous_pts
                previous_pts = packet.pts
            for frame in self.decode_packet(packet):
                self.check_size(frame.width, frame.height)
                has_b_frames |= frame.pict_type == PictureType.B
                clock = "dts" if is_packed or (has_b_frames and not is_reordered) else "pts"
                start, end = getattr(previous_frame, clock, None), getattr(frame, clock)
                has_gap = start is not None and end is not None
                yield frame, float((end - start) * self.stream.time_base) if has_gap else None
                previous_frame = frame

    def decode_with_end_times(self, default_gap: float) -> Iterator[tuple[av.VideoFrame, float]]:
        """Yield each frame with the time at which it leaves the screen, from the first frame."""
        frames = self.decode_with_gaps()
        current, _ = next(frames, (None, None))
        if current is None:
            return
        time = 0.0
        gaps: list[float] = []
        for frame, gap in frames:
            # A timestamp can be missing, and timestamps restart where files were concatenated.
            if gap is None or gap < 0 or (self.is_discontinuous and gap > MAX_GAP):
                gap = statistics.median(gaps[-9:] or [default_gap])
            gaps.append(gap)
            time += gap
            yield current, time
            current = frame
        duration = float(current.duration * self.stream.time_base)
        yield current, time + (duration or (gaps[-1] if gaps else default_gap))

    def check_truncation(self) -> None:
        """Reject a fully demuxed file that is shorter than its header or its last unit implies."""
        format_name, message = self.container.format.name, f"{self.path} is truncated"
        with self.path.open("rb") as file:
            size, expected = file.seek(0, os.SEEK_END), self.get_expected_size()
            require(size >= expected, f"{message} at {size:,} of {expected:,} bytes")
            file.seek(max(0, size - TAIL_BYTES))
            require(has_valid_tail(format_name, file.read()), message)
        is_estimated = self.container.duration_estimation_method == "bitrate"
        if format_name in ("matroska,webm", "flv") and not is_estimated:
            # The duration is that of the longest stream, which may be the audio.
            duration = (self.container.duration or 0) / av.time_base
            message += f" at {self.demuxed_seconds:.1f} of {duration:.1f} s"
            require(self.demuxed_seconds > duration - 0.25, message)

    def get_expected_size(self) -> int:
        """Return the minimum file size that the header or the index implies.

        FFmpeg hides the truncation of AVI and WMV, by shortening or dropping their duration.
        """
        if self.head.startswith(b"RIFF"):  # AVI or WebP.
            (size,) = struct.unpack_from("<I", self.head, 4)
            return 0 if size == 0xFFFFFFFF else size + 8  # A live recording has no size.
        offset = self.head.find(ASF_FILE_PROPERTIES, 0, -100)
        if self.container.format.name == "asf" and offset >= 0:
            size, flags = struct.unpack_from("<40xQ40xI", self.head, offset)
            return 0 if flags & 1 else size  # The first flag marks a live recording.
        return max((entry.pos + entry.size for entry in self.stream.index_entries), default=0)
