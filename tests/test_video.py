"""Test reading and writing videos, in the containers and codecs that users have."""

import http.server
import shlex
import shutil
import subprocess
import threading
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from psdpo_kit.core import video
from psdpo_kit.core.errors import UserError
from psdpo_kit.core.video import ClipSpec
from psdpo_kit.label.journal import FrameCache

# Small videos, and in frames.npz the frames that release 0.2.0 read from them.
GOLDEN_DIRECTORY = Path(__file__).parent / "format_2/video"
CODEC_OPTIONS = {
    "mpeg2video": {"bf": "2", "qmax": "4"},
    "libvpx": {"g": "4"},
    "libx264": {"bf": "2", "x264-params": "b-adapt=0:scenecut=0", "g": "8", "qp": "4"},
    "mpeg4": {"bf": "2", "qmax": "4"},
    "libvpx-vp9": {"g": "8", "lossless": "1"},
}
NEEDS_FFMPEG = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="there is no ffmpeg program")


def write_timed_video(
    path,
    times,
    codec="libx264",
    pixel_format="yuv420p",
    size=(48, 64),
    rotation=0,
    rate=8,
    **options,
):
    """Write a video whose frame i has grey level 10 i, with a white top left corner.

    `times` are in milliseconds. The last frame lasts 1 / `rate` seconds.
    """
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, rate)
        encoder = stream.codec_context
        encoder.height, encoder.width, encoder.pix_fmt = *size, pixel_format
        encoder.time_base = Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(rotation)
        for index, time in enumerate(times):
            image = np.full((*size, 3), 10 * index % 250, np.uint8)
            image[: size[0] // 3, : size[1] // 3] = 255
            frame = av.VideoFrame.from_ndarray(image, "rgb24")
            frame.pts, frame.time_base = time, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def decode_indices(frames):
    return np.round(frames[:, -4:, -4:].mean((1, 2, 3)) / 10).astype(int).tolist()


@pytest.mark.parametrize(
    "name, options",
    [
        ("a vidéo.mp4", {}),
        ("ten bits.mp4", {"pixel_format": "yuv420p10le"}),
        ("grey.mkv", {"codec": "ffv1", "pixel_format": "gray"}),
        ("odd.webm", {"codec": "libvpx-vp9", "size": (47, 63)}),
        ("a.gif", {"codec": "gif", "pixel_format": "gray"}),
        ("stream.ts", {}),
    ],
)
def test_all_formats_decode_to_same_frames(tmp_path, name, options):
    path = write_timed_video(tmp_path / name, range(0, 900, 100), **options)
    frames = video.read_video(path, ClipSpec(9, 24, 32, 10))  # The video is exactly long enough.
    assert frames.shape == (9, 24, 32, 3) and decode_indices(frames) == list(range(9))
    assert frames[:, :6, :8].min() > 235


def test_frames_are_sampled_by_time_from_first_frame(tmp_path):
    path = write_timed_video(tmp_path / "uneven.mkv", [1000, 1050, 1100, 1400, 1500, 1510, 1700])
    assert decode_indices(video.read_video(path, ClipSpec(8, 24, 32, 10))) == [
        0,
        2,
        2,
        2,
        3,
        4,
        5,
        6,
    ]


def test_rotation_is_applied(tmp_path):
    path = write_timed_video(
        tmp_path / "phone.mov", [0, 100], rotation=-90
    )  # A player turns it clockwise.
    assert video.probe_video(path, 1, 10)[1:3] == (64, 48)
    (frame,) = video.read_video(path, ClipSpec(1, 24, 32, 10), keep_orientation=True)
    assert frame.shape == (32, 24, 3) and frame[:8, -6:].min() > 235 and frame[:8, :6].max() < 20


def test_write_preserves_colours_length_and_rate(tmp_path):
    frames = np.broadcast_to(np.array([20, 200, 90], np.uint8), (81, 32, 48, 3)).copy()
    video.write_video(path := tmp_path / "a.mp4", frames, 16)
    assert np.abs(video.read_video(path, ClipSpec(999, 32, 48, 16)).astype(int) - frames).max() <= 3


@pytest.mark.parametrize("name, options", [("a.mp4", {"movflags": "faststart"}), ("a.mkv", {})])
def test_truncated_mp4_and_mkv_are_rejected(tmp_path, name, options):
    path = write_timed_video(tmp_path / name, range(0, 9000, 100), "mjpeg", "yuvj420p", **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(UserError, match=r"truncated|not a readable"):
        video.probe_video(path, 81, 10)


def test_unknown_codec_error_names_cause(tmp_path):
    path = write_timed_video(tmp_path / "a.avi", [0, 125], "ffv1")
    path.write_bytes(path.read_bytes().replace(b"FFV1", b"QQQQ"))
    with pytest.raises(UserError, match="in a codec that FFmpeg cannot read"):
        video.probe_video(path, 1, 1)


def test_oversized_video_is_rejected(tmp_path):
    with pytest.raises(UserError, match="over 8192"):
        video.probe_video(write_timed_video(tmp_path / "a.mkv", [0], "ffv1", size=(2, 8200)), 1, 1)


def test_playlist_opens_no_file_or_connection(tmp_path):
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        write_timed_video(tmp_path / "real.mp4", [0, 100])
        url = f"http://127.0.0.1:{server.server_port}/a.ts"
        playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n"
        for name, text in ("a.m3u8", playlist), ("b.mp4", "ffconcat version 1.0\nfile real.mp4\n"):
            (tmp_path / name).write_text(text)
            with pytest.raises(UserError, match="not a readable video"):
                video.probe_video(tmp_path / name, 1, 1)
        server.shutdown()
    assert not requests


@pytest.mark.parametrize(
    "name, times, options, expected",
    [
        # Wan's own 81 frames at 16 fps are all kept.
        ("wan.mp4", [round(62.5 * i) for i in range(81)], {"rate": 16}, (81, 48, 64)),
        # A palette GIF of 20 frames at 10 fps lasts 2 s.
        (
            "a.gif",
            range(0, 2000, 100),
            {"codec": "gif", "pixel_format": "rgb8", "rate": 10},
            (32, 48, 64),
        ),
        # A phone's rotated clip of three frames at 30 fps lasts 0.1 s.
        ("phone.mov", [0, 33, 67], {"rotation": -90, "rate": 30}, (2, 64, 48)),
    ],
)
def test_probe_returns_frame_count_and_display_size(tmp_path, name, times, options, expected):
    assert (
        video.probe_video(write_timed_video(tmp_path / name, times, **options), 81, 16)[:3]
        == expected
    )


def test_live_vfr_recording_is_read_to_end(tmp_path):
    times = [67 * i - 5 * (i % 2) for i in range(74)]  # The gaps are 62 and 72 ms in turn.
    path = write_timed_video(tmp_path / "live.webm", times, "libvpx-vp9", rate=15, live="1")
    with av.open(path) as container:
        assert container.duration is None and container.streams.video[0].frames == 0
    # The last frame appears at 4.886 s and leaves at 4.95 s, which is after 79 / 16 s.
    assert video.probe_video(path, 81, 16)[:3] == (80, 48, 64)


def build_grey_frames(count, size=(32, 48)):
    return [np.full((*size, 3), 10 * index, np.uint8) for index in range(count)]


def add_video(container, images, codec="libx264", rate=16, pixel_format="yuv420p", start=0, **tags):
    """Add a video stream with these colour tags, and return its packets."""
    stream = container.add_stream(codec, rate, CODEC_OPTIONS.get(codec))
    encoder = stream.codec_context
    encoder.height, encoder.width, encoder.pix_fmt = *images[0].shape[:2], pixel_format
    for name, value in tags.items():
        setattr(encoder, name, value)
    packets = []
    for index, image in enumerate(images):
        frame = av.VideoFrame.from_ndarray(image, "rgb24").reformat(format=pixel_format)
        frame.pts = start + index
        packets += stream.encode(frame)
    return packets + stream.encode()


def add_audio(container, codec, seconds):
    stream = container.add_stream(codec, 8000 if codec != "libopus" else 48000, layout="mono")
    stream.codec_context.bit_rate = 32000
    samples = np.zeros((1, stream.codec_context.sample_rate * seconds), np.int16)
    frame = av.AudioFrame.from_ndarray(samples, "s16", "mono")
    frame.sample_rate, frame.pts = stream.codec_context.sample_rate, 0
    return stream.encode(frame) + stream.encode()


def write_file(path, images, *args, audio=None, skip=0, **tags):
    """Write a video with 2 s of `audio`, and without its first `skip` packets."""
    with av.open(path, "w") as container:
        packets = add_video(container, images, *args, **tags)[skip:]
        packets += add_audio(container, audio, 2) if audio else []
        container.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return path


def read_indices(path, fps=16):
    return decode_indices(video.read_video(path, ClipSpec(81, 32, 48, fps)))


@pytest.mark.parametrize("rate", [16, 25])
@pytest.mark.parametrize(
    "name, codec", [("a.avi", "libx264"), ("a.avi", "mpeg4"), ("a.asf", "libx264")]
)
def test_b_frames_without_pts_are_timed_by_dts(tmp_path, name, codec, rate):
    path = write_file(tmp_path / name, build_grey_frames(25), codec, rate)
    assert read_indices(path) == [k * rate // 16 for k in range(400 // rate)]


@pytest.mark.parametrize(
    "name, delays, fps, expected",
    [
        ("16 fps.gif", [60, 70, 60, 60] * 4, 16, range(16)),
        ("24 fps.gif", [40, 40, 50, 40, 40, 40] * 2, 24, range(12)),
        ("comfy.webp", [62] * 17, 16, range(17)),
        *[
            (f"uneven.{kind}", [100, 300, 50, 50, 100], 10, [0, 1, 1, 1, 2, 4])
            for kind in ("gif", "webp", "png")
        ],
    ],
)
def test_animation_delays_are_followed_without_rounding_errors(
    tmp_path, name, delays, fps, expected
):
    first, *rest = map(Image.fromarray, build_grey_frames(len(delays)))
    first.save(path := tmp_path / name, save_all=True, append_images=rest, duration=delays)
    assert read_indices(path, fps) == list(expected)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(UserError, match="truncated"):
        read_indices(path, fps)


def test_jitter_drops_no_frames_at_matching_rate(tmp_path):
    times = [round(62.5 * index) + 9 * (index % 2) for index in range(17)]
    assert read_indices(write_timed_video(tmp_path / "a.mkv", times, rate=16)) == list(range(17))


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_all_display_matrices_are_applied(tmp_path, turns, mirrored):
    image = np.kron([[240, 160], [80, 0]], np.ones((16, 24)))[..., None].repeat(3, 2)
    with av.open(path := tmp_path / "a.mp4", "w") as container:
        packets = add_video(container, [image.astype(np.uint8)])
        container.streams.video[0].set_display_rotation(90 * turns, hflip=mirrored)
        container.mux(packets)
    expected = np.rot90(image, turns)[:, :: -1 if mirrored else 1]
    (frame,) = video.read_video(path, ClipSpec(1, 32, 48, 16), keep_orientation=True)
    assert np.abs(frame - expected).max() <= 3


@pytest.mark.parametrize("name", ["marked.mp4", "unmarked.mkv"])
def test_cover_art_is_skipped(tmp_path, name):
    with av.open(path := tmp_path / name, "w") as container:
        packets = add_video(
            container, build_grey_frames(1, (64, 64)), "mjpeg", pixel_format="yuvj420p"
        )
        packets += add_video(container, build_grey_frames(9))
        disposition = "attached_pic" if name == "marked.mp4" else "default"
        container.streams.video[0].disposition = av.stream.Disposition[disposition]
        container.mux(packets)
    assert read_indices(path) == list(range(9))


@pytest.mark.parametrize("start, size", [(0, (32, 48)), (9000, (32, 48)), (0, (64, 64))])
def test_concatenated_ts_files_are_read_in_sequence(tmp_path, start, size):
    first = write_file(tmp_path / "a.ts", build_grey_frames(8)).read_bytes()
    second = write_file(
        tmp_path / "b.ts", build_grey_frames(16, size)[8:], start=start
    ).read_bytes()
    (path := tmp_path / "joined.ts").write_bytes(first + second)
    assert read_indices(path) == list(range(16))


@pytest.mark.parametrize(
    "name, codec", [("a.mp4", "libx264"), ("a.ts", "libx264"), ("a.webm", "libvpx-vp9")]
)
def test_decoding_starts_at_first_keyframe(tmp_path, name, codec):
    assert read_indices(write_file(tmp_path / name, build_grey_frames(17), codec, skip=1)) == list(
        range(8, 17)
    )


@pytest.mark.parametrize(
    "name, codec, audio",
    [
        ("a.mkv", "libx264", "pcm_s16le"),
        ("a.webm", "libvpx-vp9", "libopus"),
        ("a.wmv", "wmv2", "wmav2"),
        ("a.avi", "mpeg4", "pcm_s16le"),
        ("a.flv", "libx264", "aac"),
    ],
)
def test_longer_audio_is_accepted_and_truncation_is_rejected(tmp_path, name, codec, audio):
    path = write_file(tmp_path / name, build_grey_frames(24), codec, audio=audio)
    assert read_indices(path) == list(range(24))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    with pytest.raises(UserError, match="truncated"):
        read_indices(path)
    assert video.probe_video(path, 2, 16).frames == 2  # The rest of the file is not read.


@pytest.mark.parametrize("is_full_range", [False, True])
@pytest.mark.parametrize(
    "colorspace, kr, kb", [(2, 0.299, 0.114), (1, 0.2126, 0.0722), (9, 0.2627, 0.0593)]
)
def test_colour_conversion_matches_standards(tmp_path, colorspace, kr, kb, is_full_range):
    tags = {"colorspace": colorspace, "color_range": 1 + is_full_range}  # Colour space 2 is no tag.
    path = write_file(
        tmp_path / "a.mkv", [np.full((32, 48, 3), (60, 180, 90), np.uint8)], "ffv1", **tags
    )
    with av.open(path) as container:
        y, u, v = (bytes(plane)[0] for plane in next(container.decode(video=0)).planes)
    y, gain = (y, 2) if is_full_range else ((y - 16) * 255 / 219, 2 * 255 / 224)
    red, blue = y + gain * (1 - kr) * (v - 128), y + gain * (1 - kb) * (u - 128)
    green = (y - kr * red - kb * blue) / (1 - kr - kb)
    assert (
        np.abs(video.read_video(path, ClipSpec(1, 32, 48, 16)) - np.array([red, green, blue])).max()
        < 0.6
    )


def test_write_preserves_chroma_location(tmp_path):
    frames = np.full((1, 32, 48, 3), 100, np.uint8)
    frames[:, :, 16:32] = 200, 50, 100
    video.write_video(path := tmp_path / "a.mp4", frames, 16)
    actual = video.read_video(path, ClipSpec(1, 32, 48, 16)).astype(int)
    assert np.abs(actual - actual[:, :, ::-1]).max() <= 4  # The stripe is still in the middle.


@pytest.mark.parametrize("run", [False, pytest.param(True, marks=NEEDS_FFMPEG)])
@pytest.mark.parametrize("transfer, nits", [(18, 36.4), (16, 47.4)], ids=["HLG", "PQ"])
def test_hdr_error_gives_conversion_command(tmp_path, transfer, nits, run):
    # By BT.2100, the signal 111 / 255 has these nits. White is 203 nits, and gamma is 2.4.
    expected = 255 * (nits / 203) ** (1 / 2.4)
    images = [np.full((32, 48, 3), 111, np.uint8)]
    tags = {"color_trc": transfer, "color_primaries": 9, "colorspace": 9, "color_range": 1}
    path = write_file(
        tmp_path / "my phone's.mkv", images, "ffv1", pixel_format="yuv420p10le", **tags
    )
    with pytest.raises(UserError, match="is HDR") as error_info:
        video.probe_video(path, 1, 16)
    command = shlex.split(str(error_info.value).split("new file: ")[1])
    assert command[:3] == ["ffmpeg", "-i", str(path)]
    if run:
        subprocess.run(command, check=True, capture_output=True, stdin=subprocess.DEVNULL)
        converted = video.read_video(tmp_path / command[-1], ClipSpec(1, 32, 48, 16))
        assert np.abs(converted - expected).max() <= 3


def test_square_video_follows_orientation_of_its_pair(tmp_path):
    sizes = {"square": (32, 32), "portrait": (48, 32), "landscape": (32, 48)}
    square, portrait, landscape = (
        write_file(tmp_path / f"{n}.mp4", build_grey_frames(11, sizes[n])) for n in sizes
    )
    cache = FrameCache(ClipSpec(17, 16, 32, 16))
    for other, expected in (
        (portrait, ClipSpec(9, 32, 16, 16)),
        (landscape, ClipSpec(9, 16, 32, 16)),
    ):
        assert cache.get_clip([square, other]) == expected
        for path in square, other:
            assert np.array_equal(cache.read(path, expected), video.read_video(path, expected))
    with pytest.raises(UserError, match="portrait and another landscape"):
        cache.get_clip([portrait, landscape])


def test_still_is_rejected_only_when_paired_with_longer_video():
    clip = ClipSpec(17, 32, 48, 16)
    still, short, long = (clip._replace(frames=count) for count in (4, 7, 17))
    assert video.get_row_clips(clip, {"a": short, "b": long}) == [clip._replace(frames=5), clip]
    assert video.get_row_clips(clip, {"a": still, "b": still}) == [clip._replace(frames=1)] * 2
    with pytest.raises(UserError, match=r"^photo\.mp4 is a still"):
        video.get_row_clips(clip, {"a.mp4": long, "photo.mp4": still})


@pytest.mark.parametrize(
    "name, version",
    [
        ("h264.mp4", 1),
        ("mpeg4.mp4", 1),
        ("vfr.webm", 1),
        ("portrait.gif", 1),
        ("h264.avi", 1),
        ("h264.ts", 2),
    ],
)
def test_golden_frames_and_reader_version(name, version):
    """If these frames change, get_reader_version must rise for that kind of file."""
    actual = video.read_video(
        GOLDEN_DIRECTORY / name, ClipSpec(9, 8, 12, 16), keep_orientation=True
    )
    with np.load(GOLDEN_DIRECTORY / "frames.npz") as golden:
        assert actual.shape == golden[name].shape
        error = np.abs(actual.astype(int) - golden[name])
    assert error.max() <= 1 and error.mean() < 0.1  # swscale's SIMD paths may round differently.
    assert video.get_reader_version(GOLDEN_DIRECTORY / name) == version


def test_reader_version_of_unreadable_file_is_1(tmp_path):
    (tmp_path / "empty.mp4").touch()
    for path in tmp_path, tmp_path / "absent.mp4", tmp_path / "empty.mp4", tmp_path / ("a" * 300):
        assert video.get_reader_version(path) == 1


@pytest.mark.parametrize("suffix", [".avi", ".mkv", ".mp4"])
def test_packed_b_frames_play_at_full_speed(tmp_path, suffix):
    path = GOLDEN_DIRECTORY / "packed.avi"  # From libxvid, which did not flush frames 17 and 19.
    if suffix != ".avi":
        with av.open(path) as source, av.open(path := tmp_path / f"a{suffix}", "w") as target:
            stream = target.add_stream_from_template(source.streams.video[0])
            for packet in filter(lambda packet: packet.size, source.demux()):
                packet.stream = stream
                target.mux(packet)
    assert read_indices(path) == [*range(17), 18]
    assert video.get_reader_version(path) == 2


def build_noise_frames(count):
    """Frames that each fill several TS packets."""
    return list(np.random.default_rng(0).integers(0, 256, (count, 32, 48, 3), np.uint8))


@pytest.mark.parametrize(
    "name, codec",
    [("a.ts", "libx264"), ("a.m2ts", "libx264"), ("a.mpg", "mpeg2video"), ("a.ogv", "libvpx")],
)
def test_stream_truncated_inside_packet_is_rejected(tmp_path, name, codec):
    path = write_file(tmp_path / name, build_noise_frames(25), codec, 25)
    assert video.probe_video(path, 99, 25).frames == 25 and video.get_reader_version(path) == 2
    content = path.read_bytes()
    for size in range(len(content) // 3 | 1, len(content) - 2048, len(content) // 24 * 2):
        path.write_bytes(content[:size])  # An odd size is not a packet boundary.
        with pytest.raises(UserError, match=r"truncated|not a readable video"):
            video.probe_video(path, 99, 25)


@pytest.mark.parametrize("codec", ["libx264", "mpeg2video"])
def test_ts_truncated_at_packet_boundary_yields_no_damaged_frame(tmp_path, codec):
    path = write_file(tmp_path / "a.ts", build_noise_frames(9), codec, 25)
    clip, content, rejected_count = ClipSpec(99, 32, 48, 25), path.read_bytes(), 0
    intact = {frame.tobytes() for frame in video.read_video(path, clip)}
    for size in range(188 * 30, len(content), 188 * 3):
        path.write_bytes(content[:size])
        try:
            assert {frame.tobytes() for frame in video.read_video(path, clip)} <= intact
        except UserError:
            rejected_count += 1
    assert rejected_count


@pytest.mark.parametrize(
    "name, value",
    [("frames", 4097), ("frames", 0), ("height", 8208), ("fps", 241), ("fps", float("nan"))],
)
def test_clip_limits_are_enforced(name, value):
    video.check_clip_limits(largest := ClipSpec(4093, 8192, 8192, 240))
    with pytest.raises(UserError, match=f"--{name}={value} must be above 0 and at most"):
        video.check_clip_limits(largest._replace(**{name: value}))
