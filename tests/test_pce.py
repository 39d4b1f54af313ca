"""Test PCE's equations and levels, and its commands against a mock judge server."""

import contextlib
import io
import json
import random
import re
import shutil
import signal
import threading
import time
import zipfile
from pathlib import Path

import av
import judge_server
import numpy as np
import pytest
import torch
import tyro
from conftest import (
    ROOT,
    SMALL,
    get_column,
    load_edited_script,
    run_command,
    run_training,
)
from forking import run_distributed
from hypothesis import given
from hypothesis import strategies as st

import eval_min
import pce_min
from miniwan import world
from pce_min import Expected, VideoFeatures
from psdpo_kit import migrations
from psdpo_kit.core import distributed, manifest, provenance, storage, video
from psdpo_kit.core.errors import UserError
from psdpo_kit.label import ClipOptions, Labeller, judges, models, pairs, server_judge, wisa
from psdpo_kit.label.journal import MAX_CONSECUTIVE_ERRORS, Journal, Task, Worker
from psdpo_kit.label.labeller import JUDGE_VERSION, SCORER_VERSION
from psdpo_kit.label.server_judge import ServerModel

POURING = Expected("", moves=True, high_depth=False, high_flow=True)
SLEEPING = Expected("", moves=False, high_depth=False, high_flow=False)
HOSTILE = "</script><img src=x onerror=alert(1)> {{ 7*7 }}"


def build_features(name, change=50.0, flow=1.0, depth=0.01):
    metrics = {"pixel change": change, "flow magnitude": flow, "flow variance": flow**2}
    return VideoFeatures(judges.SampledFrames(name, [0], 1), metrics | {"depth instability": depth})


class ScriptedModel(judges.VisionLanguageModel):
    """Looks up its probabilities by the name of the video that is shown first."""

    def __init__(self, **probabilities):
        self.probabilities = probabilities

    def predict(self, questions):
        names = [question[3].frames for question in questions]
        tokens = [
            list(zip([" A", "B", "C"], self.probabilities[name], strict=True)) for name in names
        ]
        return [judges.Reply(x, max(x, key=lambda token: token[1])[0]) for x in tokens]


def decide_pair(a, b, expected=POURING, /, **probabilities):
    return pce_min.decide(ScriptedModel(**probabilities), "", expected, [(a, b)])[0][:3]


def test_equations_11_to_13_by_hand():
    # The speeds are 5 and 1 in the first frame, and 2 and 2 in the second.
    flow = torch.tensor([[[[3.0, 0]], [[4, 1]]], [[[0, 0]], [[2, 2]]]])
    assert pce_min.flow_metrics(flow) == {"flow magnitude": 2.5, "flow variance": 2}
    # The second map is the first one rescaled, and the third is flat.
    depth = torch.tensor([[[0.0, 1, 2]], [[10, 30, 50]], [[7, 7, 7]]])
    assert pce_min.depth_metrics(depth) == {"depth instability": 0.25}


def build_texture(height, width):
    """Return a smooth random image, as uint8 (height, width, 3)."""
    coarse = torch.rand(1, 3, 24, 48, generator=torch.Generator().manual_seed(0))
    image = torch.nn.functional.interpolate(coarse, (height, width), mode="bilinear")
    return (255 * image[0]).byte().movedim(0, 2).contiguous().numpy()


def test_dis_flow_is_in_original_pixels():
    image = build_texture(480, 960)
    frames = np.stack([image[:, 6 * t : 6 * t + 832] for t in range(3)])
    metrics = pce_min.flow_metrics(models.estimate_dis_flow(frames))
    assert metrics["flow magnitude"] == pytest.approx(6, rel=0.05)


def test_static_video_never_beats_moving_video():
    still = build_features("a", change=1, flow=0)
    moving = build_features("b")
    assert decide_pair(still, moving) == (1, 1.0, 1)
    assert decide_pair(still, still) == (None, 0.1, 1)
    assert decide_pair(still, moving, SLEEPING, a=(0, 0, 1), b=(0, 0, 1)) == (None, 0.1, 3)
    assert decide_pair(still, moving, SLEEPING, a=(1, 0, 0), b=(0, 1, 0)) == (None, 0.1, 2)
    # Where the prompt implies no motion, the judge may still choose between two static videos.
    assert decide_pair(still, build_features("b", 2, 0), SLEEPING, a=(1, 0, 0), b=(0, 1, 0)) == (
        0,
        1.0,
        2,
    )


def test_the_oracle_never_prefers_a_frozen_video():
    scenes = list(world.SCENES.values())[::7]
    tracks = world.simulate(scenes, [world.LAWFUL] * len(scenes), random.Random(0))
    clips = world.render(scenes, tracks, world.SMALL_SIZE)
    frozen = [clip[[at] * len(clip)].numpy() for clip in clips for at in (0, -1)]
    assert world.LAWFUL not in map(pce_min.OracleJudge().measure, frozen)


def test_level_2_precedes_level_3():
    slow = build_features("a")
    quick = build_features("b", flow=3)
    tie = {"a": (0.1, 0.1, 0.8), "b": (0.1, 0.1, 0.8)}
    assert decide_pair(slow, quick, a=(0.8, 0.1, 0.1), b=(0.2, 0.7, 0.1)) == (0, 1.0, 2)
    assert decide_pair(slow, quick, a=(0.9, 0.05, 0.05), b=(0.45, 0.05, 0.5))[1] == 0.1
    assert decide_pair(slow, quick, **tie) == (1, 0.5, 3)
    assert decide_pair(slow, build_features("b", depth=0.1), **tie) == (0, 0.5, 3)
    assert (
        decide_pair(slow, build_features("b", depth=0.1), POURING._replace(high_depth=True), **tie)[
            0
        ]
        == 1
    )
    assert decide_pair(slow, build_features("b", flow=1.05), **tie) == (1, 0.1, 3)


probabilities = st.tuples(*[st.floats(0.04, 1)] * 3)


@given(probabilities, probabilities, st.floats(0, 12), st.floats(0, 3))
def test_swapping_the_videos_never_changes_the_verdict(first, second, change, flow):
    a, b = build_features("a", change, flow), build_features("b")
    winner, *rest = decide_pair(a, b, a=first, b=second)
    swapped, *others = decide_pair(b, a, a=first, b=second)
    assert rest == others and swapped == (None if winner is None else 1 - winner)


@given(st.floats(0.51, 1), st.floats(0.51, 1))
def test_position_bias_lowers_confidence(p, q):
    assert (
        decide_pair(
            build_features("a"), build_features("b", flow=9), a=(p, 1 - p, 0), b=(q, 0, 1 - q)
        )[1]
        == 0.1
    )


def test_an_unreadable_reply_or_a_preamble_is_a_failure(server):
    model = ServerModel("model", server.url)
    replies = ["A ball falls.", "I cannot say.", "", {"Sorry": 0.99, "A": 0.01}]
    replies += [({"Video": 0.87, "A": 0.12, "B": 0.01}, "Video B"), ({"A": 1}, "A ball falls")]
    for reply in replies:
        server.answer = lambda *_, reply=reply: reply
        with pytest.raises(UserError, match="the judge answered"):
            model.choose([["?"]], "ABC")


def test_openai_credentials_are_not_leaked(server, monkeypatch):
    for name in "OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID":
        monkeypatch.setenv(name, "openai-secret")
    monkeypatch.setenv("OPENAI_ADMIN_KEY", "openai-secret")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-A: openai-secret\nAuthorization: openai-secret")
    for name in "NO_PROXY", "no_proxy":
        monkeypatch.delenv(name, raising=False)
    with judge_server.serving() as proxy:
        for name in "HTTP_PROXY", "http_proxy", "ALL_PROXY":
            monkeypatch.setenv(name, proxy.url.removesuffix("/v1"))
        ServerModel("model", server.url)
        assert server.requests and not proxy.requests and "openai-secret" not in server.headers
    monkeypatch.setenv("PSDPO_JUDGE_KEY", "psdpo-test-key")
    ServerModel("model", server.url)
    assert "Bearer psdpo-test-key" in server.headers
    ServerModel("model", server.url.replace("//", "//me:word@"))
    assert "Basic bWU6d29yZA==" in server.headers and "openai-secret" not in server.headers


QUIRKS = {
    "Gemini": lambda r: 400 if "logprobs" in r else None,
    "Azure": lambda r: 400 if r["top_logprobs"] > 5 else None,
    "reasoning": lambda r: 400 if {"max_tokens", "temperature", "logprobs"} & r.keys() else None,
    "hidden thinking": lambda r: "" if r["max_tokens"] < 500 else None,
    "open thinking": lambda r: "<think>A or B" + "</think>B" * (r["max_tokens"] > 500),
}


@pytest.mark.parametrize("name", QUIRKS)
def test_server_request_formats(server, name):
    server.quirk = QUIRKS[name]
    server.answer = lambda *_: {"B": 0.75, "A": 0.25}
    probabilities = ServerModel("model", server.url).choose([["?"]], "ABC")[0].probabilities
    assert probabilities == pytest.approx([0.25, 0.75, 0] if name == "Azure" else [0, 1, 0])


def test_text_only_reply_and_retries(server):
    replies = iter([503, 429, "**B.** It floats."])
    server.answer = lambda *_: next(replies)
    assert ServerModel("model", server.url).choose([["?"]], "ABC")[0].probabilities == [0, 1, 0]


def compress_frames(path, frames):
    """Return the frames after heavy compression, with a key frame every 12 frames."""
    height, width, _ = frames[0].shape
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 16, {"crf": "30", "g": "12"})
        stream.codec_context.height, stream.codec_context.width = height, width
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
    return video.read_video(path, video.ClipSpec(len(frames), height, width, 16))


@pytest.mark.parametrize("event", ["frost", "drift", "small object"])
def test_a_slow_or_small_event_is_not_static(tmp_path, event):
    image = build_texture(240, 432) // 2
    frames = np.stack([image[:, :416]] * 81)
    for at, frame in enumerate(frames):
        if event == "frost":  # One region brightens by a third of a level in each frame.
            frame[100:160, 180:260] += at // 3
        elif event == "drift":  # The image moves by a twentieth of a pixel in each frame.
            frame[:] = image[:, at // 20 :][:, :416]
        else:  # A dot, smaller than one patch, falls by half a pixel in each frame.
            frame[100 + at // 2 : 106 + at // 2, 200:206] = 255
    change = pce_min.measure_pixel_change(compress_frames(tmp_path / "slow.mp4", frames))
    assert change["pixel change"] > 2 * pce_min.STATIC


def test_compressed_frozen_video_is_static(tmp_path):
    grain = np.random.default_rng(0).integers(0, 24, (480, 832, 1), np.uint8)
    frames = compress_frames(tmp_path / "frozen.mp4", [build_texture(480, 832) // 2 + grain] * 33)
    assert 0 < pce_min.measure_pixel_change(frames)["pixel change"] < pce_min.STATIC


# The commands -------------------------------------------------------------------------------------


def read_argument_help(main):
    """Run main(["--help"]), and return each argument's name and its help without the default."""
    output = io.TextIOWrapper(io.BytesIO(), "utf-8")  # tyro draws its boxes only in UTF-8.
    with contextlib.redirect_stdout(output), pytest.raises(SystemExit):
        main(["--help"])
    output.seek(0)
    actual = []
    for box in re.findall(r"╭.*?\n(.*?)╰", output.read(), re.S):
        body = re.split(r"│ ─+ │\n", box)[-1]  # A group's description ends with a rule.
        lines = "\n".join(line[2:].rstrip(" │") for line in body.splitlines())
        for entry in re.split(r"\n(?=\S)", lines):
            name, *description = re.split(r"\s{2,}", entry)
            words = re.sub(r"\((required|default:.*)\)$", "", " ".join(description)).strip()
            actual.append((name, words))
    return actual


def find_undocumented(arguments):
    """Return the arguments that lack help. tyro gives such a positional its one-word name."""
    return [name for name, words in arguments if len(words.split()) < 2]


def test_an_argument_without_help_is_noticed():
    def example(path: str, /, described: int, bare_option_with_a_long_name: int = 1):
        """Do nothing.

        Args:
            described: This one has help.
        """

    arguments = read_argument_help(lambda args: tyro.cli(example, args=args))
    assert find_undocumented(arguments) == ["STR", "--bare-option-with-a-long-name INT"]


@pytest.mark.parametrize("script", [pce_min, eval_min])
def test_every_argument_of_every_command_has_help(script, monkeypatch):
    commands = {}
    with monkeypatch.context() as patch:
        patch.setattr(script.kit, "run_subcommand", lambda actual, _: commands.update(actual))
        script.main([])
    assert len(commands) >= 5
    for name in commands:
        arguments = read_argument_help(lambda args, name=name: script.main([name, *args]))
        assert len(arguments) > 2 and not find_undocumented(arguments), name
        # A field with no comment would inherit that of the field above, so repeats count too.
        assert len({words for _, words in arguments}) == len(arguments), name
        assert "columns prompt" in dict(arguments).get("--data PATH", "columns prompt"), name


@pytest.fixture
def candidates(tmp_path):
    """Write four videos. The brightness judge prefers bright to dim, and both to the static one."""
    for name, level, speed in ("dim", 60, 3), ("bright #1", 160, 3), ("static", 200, 0):
        frames = np.full((9, 32, 48, 3), level, np.uint8)
        for at, frame in enumerate(frames):
            frame[8:20, speed * at : speed * at + 12] = 255
        video.write_video(tmp_path / f"{name}.mp4", frames, 8)
    (tmp_path / "twin.mp4").write_bytes((tmp_path / "dim.mp4").read_bytes())
    rows = [
        {"prompt": HOSTILE, "videos": ["dim.mp4", "bright #1.mp4", "static.mp4"]},
        {"prompt": "a ball", "videos": ["dim.mp4", "twin.mp4"]},
    ]
    manifest.write_manifest(tmp_path / "candidates.jsonl", rows)
    return tmp_path / "candidates.jsonl"


SIZE = "--frames", 9, "--height", 32, "--width", 48, "--fps", 8


@pytest.fixture
def judging(server):
    return "--judge-url", server.url, "--flow", "dis", "--depth", "none", *SIZE


@pytest.fixture
def scoring(scorer):
    return "--scorer", scorer, *SIZE


@pytest.fixture
def options(judging, scorer):
    return *judging, "--scorer", scorer


def label(candidates, options, out=None):
    out = out or candidates.with_name("pairs.jsonl")
    run_command(pce_min, "label", "--data", candidates, "--out", out, *options)
    return out


def count_comparisons(server):
    """Count the questions about two videos. A pair takes two."""
    return sum("Which video" in text for text in server.requests)


def test_label_writes_and_reuses_verdicts(
    candidates, options, scoring, server, monkeypatch, capsys
):
    decoded = []
    read = video.read_video
    monkeypatch.setattr(
        video, "read_video", lambda path, *a, **k: decoded.append(path) or read(path, *a, **k)
    )
    out = label(candidates, options, candidates.parent / "elsewhere/pairs.jsonl")
    rows = manifest.read_manifest(out, manifest.PAIRS, scored=True)
    actual = [(*(path.stem for path in row.videos), row.fields["level"]) for row in rows]
    assert actual == [("bright #1", "dim", 2), ("dim", "static", 1), ("bright #1", "static", 1)]
    assert rows[0].scores == (rows[2].scores[0], rows[1].scores[0])  # A score follows its video.
    assert [m["pixel change"] > 50 for m in rows[1].fields["metrics"]] == [True, False]
    assert "it said" not in out.read_text()  # Explanations are only on request.
    verdicts = storage.read_log(out.with_suffix(".verdicts.jsonl"))
    assert get_column(verdicts, "confidence") == [1, 1, 1, 0.1]
    printed = capsys.readouterr().out
    assert (
        "level 1: 2, level 2: 1, level 3: 0" in printed
        and "1 pairs of a video and a copy" in printed
    )
    assert len(decoded) == 5  # Once for each row that names a video.
    assert sum("Which fits" in text for text in server.requests) == 2
    assert count_comparisons(server) == 4

    before = out.read_bytes()
    assert label(candidates, options, out).read_bytes() == before
    assert label(candidates, options, out.with_name("new.jsonl")).read_bytes() == before
    assert (
        count_comparisons(server) == 4
        and capsys.readouterr().out.count("Reused 8 of 8 results") == 2
    )
    for row in rows:
        assert row.fields["video_digests"] == [provenance.hash_file(path) for path in row.videos]
        assert row.fields["stretch"] == {"frames": 9, "height": 32, "width": 48, "fps": 8}
    with pytest.raises(SystemExit, match="not created by psdpo"):
        run_command(pce_min, "score", "--data", out, "--out", out, *scoring)
    out.write_bytes(before.replace(b"dim", b"twin"))
    with pytest.raises(SystemExit, match="not created by psdpo"):
        label(candidates, options, out)


def test_verdicts_and_scores_are_cached_separately(candidates, options, server, monkeypatch):
    out = label(candidates, options)
    cut = storage.read_log(label(candidates, (*options, "--caption", "cut")))
    assert set(get_column(cut, "caption_mode")) == {"cut"} and count_comparisons(server) == 4

    monkeypatch.delattr(models, "load_scorer")
    label(candidates, (*options, "--judge", "another"))
    assert set(get_column(storage.read_log(out), "labelled_by")) == {"another"}
    assert count_comparisons(server) == 8


def test_failure_is_isolated_and_retried(candidates, options, server, monkeypatch):
    monkeypatch.setenv("PSDPO_JUDGE_KEY", "sk-secret")
    directory = candidates.parent
    good = (directory / "static.mp4").read_bytes()
    (directory / "static.mp4").write_bytes(b"corrupt")
    server.answer = lambda text, images: (
        401 if "a ball" in text else judge_server.prefer_brighter(text, images)
    )
    with pytest.raises(
        SystemExit, match=r"(?s)3 rows failed.*row 1.*static.mp4.*row 2.*401"
    ) as failure:
        label(candidates, options)
    assert len(storage.read_log(directory / "pairs.jsonl")) == 1
    written = b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())
    assert "sk-secret" not in str(failure.value) and b"sk-secret" not in written

    (directory / "static.mp4").write_bytes(good)
    server.answer = judge_server.prefer_brighter
    complete = label(candidates, options).read_bytes()
    assert complete.count(b"\n") == 3

    (directory / "static.mp4").unlink()
    with pytest.raises(SystemExit, match="2 rows failed"):
        label(candidates, options)
    assert (directory / "pairs.jsonl").read_bytes() == complete
    assert len(storage.read_log(directory / "pairs.verdicts.jsonl")) == 4


def test_a_model_that_does_not_load_is_an_error(candidates, options, tmp_path):
    with pytest.raises(SystemExit, match="could not load"):
        label(candidates, (*options, "--depth", tmp_path))


def test_judge_score_and_agree(candidates, options, judging, scoring, capsys):
    directory = candidates.parent
    for a, b, winner in ("dim", "bright #1", directory / "bright #1.mp4"), ("dim", "twin", None):
        judge_pair = (
            "judge",
            directory / f"{a}.mp4",
            directory / f"{b}.mp4",
            "--prompt",
            "p",
            *options,
        )
        run_command(pce_min, *judge_pair, "--json")
        assert json.loads(capsys.readouterr().out)["winner"] == (winner and str(winner))
        run_command(pce_min, *judge_pair)
        printed = capsys.readouterr().out
        assert ("it said: B. <b>It floats" in printed) == bool(winner)
        assert printed.startswith(str(winner or "No winner")) and "Semantic scores: " in printed

    lines = [
        "bright #1.mp4,dim.mp4",
        "dim.mp4,bright #1.mp4",
        "dim.mp4,static.mp4",
        "dim.mp4,twin.mp4",
    ]
    (votes := directory / "votes.csv").write_text(
        "chosen,rejected,prompt,note\n" + "".join(f"{x},p,mine\n" for x in lines)
    )
    run_command(pce_min, "score", "--data", votes, "--out", directory / "scored.jsonl", *scoring)
    rows = manifest.read_manifest(directory / "scored.jsonl", manifest.PAIRS, scored=True)
    assert rows[0].scores == rows[1].scores[::-1] and rows[1].fields["note"] == "mine"

    capsys.readouterr()
    run_command(pce_min, "agree", "--data", votes, *judging)
    rates = [line[16:].split()[0] for line in capsys.readouterr().out.splitlines()[1:]]
    assert rates == ["0.0%", "25.0%", "25.0%", "50.0%"]
    with pytest.raises(SystemExit, match="a model labelled every pair"):
        run_command(pce_min, "agree", "--data", label(candidates, options), *judging)


def test_from_prompts_to_a_lora_on_miniwan_in_two_processes(tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("\n".join(world.TRAIN_PROMPTS[:5] * 2))
    generating = "generate", "--prompts", prompts, "--model", "miniwan", "--out", tmp_path / "c"
    generating += *SMALL, "--guidance", 4
    run_command(pce_min, *generating)
    videos = {path: path.read_bytes() for path in tmp_path.glob("c/videos/*.mp4")}
    assert len(set(videos.values())) == 20
    next(iter(videos)).unlink()
    run_command(pce_min, *generating)
    assert all(path.read_bytes() == content for path, content in videos.items())
    with pytest.raises(SystemExit, match=r"--guidance was 4\.0 and is now 2\.0"):
        run_command(pce_min, *generating, "--guidance", 2)

    # The weights might give no pair a winner, so four rows get a lawful and a faulty video.
    candidates = tmp_path / "c/candidates.jsonl"
    rows = manifest.read_manifest(candidates, manifest.CANDIDATES)
    for index, row in enumerate(rows[:4]):
        scenes = [world.SCENES[row.prompt]] * 2
        faults = [world.LAWFUL, "floats"] if index % 2 else ["floats", world.LAWFUL]
        tracks = world.simulate(scenes, faults, random.Random(0))
        clips = world.render(scenes, tracks, world.SMALL_SIZE)
        for path, clip in zip(row.videos, clips, strict=True):
            video.write_video(path, clip.numpy(), world.FPS)

    one = label(candidates, (), tmp_path / "one.jsonl")
    shutil.rmtree(tmp_path / "c" / pairs.JOURNAL_NAME)
    two = "label", "--data", candidates, "--out", tmp_path / "two.jsonl"
    run_distributed(2, "pce_min", *two)
    assert (tmp_path / "two.jsonl").read_bytes() == one.read_bytes()
    labelled = manifest.read_manifest(one, manifest.PAIRS)
    lawful = [row.videos[1 - index % 2] for index, row in enumerate(rows[:4])]
    assert [row.videos[0] for row in labelled[:4]] == lawful
    assert all(row.fields["metrics"] == [{"physics": 1}, {"physics": 0}] for row in labelled)
    assert len(run_training(one, tmp_path / "run", "--steps", 3, "--switch-step", 0)) == 3


def test_wisa_draws_evenly_from_a_partial_download(candidates, tmp_path):
    download = tmp_path / "wisa"
    good = (tmp_path / "dim.mp4").read_bytes()
    records = []
    storage.write_file(download / "data/videos/1.zip", b"half a download")
    with zipfile.ZipFile(download / "data/videos/0.zip", "w") as archive:
        for kind in sorted(wisa.PHENOMENA):
            for n in range(30 if kind == "reflection" else 5):
                records.append(
                    {"video_name": f"{kind}{n}.mp4", "captions": kind, "label": f"{kind.title()} "}
                )
                if n < 4 or kind == "reflection":
                    archive.writestr(f"long/128_split/0/{kind}{n}.mp4", good if n else b"corrupt")
    storage.write_json(download / "data/wisa-80k.json", records)
    drawn = []
    for name, seed in ("a", 0), ("b", 0), ("c", 1):
        out = tmp_path / f"{name}.jsonl"
        run_command(
            pce_min, "wisa", "--source", download, "--count", 34, "--seed", seed, "--out", out
        )
        rows = manifest.read_manifest(out, manifest.CLIPS)
        drawn.append([row.videos[0].name for row in rows])
        assert all(row.videos[0].read_bytes() == good for row in rows)
        assert len(rows) == 34 and {row.prompt for row in rows} == wisa.PHENOMENA
        assert sum(row.prompt == "reflection" for row in rows) <= 3
    assert drawn[0] == drawn[1] != drawn[2]

    for path in out, rows[0].videos[0]:
        path.write_bytes(b"mine")
        with pytest.raises(SystemExit, match=f"{path.name} (exists|was modified)"):
            run_command(pce_min, "wisa", "--source", download, "--out", out)
        assert path.read_bytes() == b"mine"
        path.unlink()


def test_many_candidates_are_each_decoded_and_measured_once(tmp_path, monkeypatch):
    names = [f"{n}.mp4" for n in range(48)]
    for level, name in enumerate(names):
        video.write_video(tmp_path / name, np.full((17, 32, 32, 3), 2 * level, np.uint8), 8)
    row = {"prompt": world.TRAIN_PROMPTS[0], "videos": names}
    manifest.write_manifest(tmp_path / "candidates.jsonl", [row])
    decoded, measured, read = [], [], video.read_video
    monkeypatch.setattr(video, "read_video", lambda *a, **k: decoded.append(a[0]) or read(*a, **k))
    monkeypatch.setattr(pce_min.OracleJudge, "measure", lambda *a: measured.append(1) or "floats")
    label(tmp_path / "candidates.jsonl", ("--judge", "miniwan", "--height", 32, "--width", 32))
    assert len(decoded) == len(measured) == 48
    assert len(storage.read_log(tmp_path / "pairs.verdicts.jsonl")) == 72


def test_video_is_in_at_most_three_pairs():
    assert [len(pairs.select_pairs(count)) for count in (2, 3, 4, 5, 8, 64)] == [1, 3, 6, 7, 12, 96]
    for count in range(5, 40):
        actual = pairs.select_pairs(count)
        met = np.bincount(np.ravel(actual), minlength=count)
        assert met.min() >= 2 and met.max() <= 3
        assert all(b - a < 8 for a, b in actual)


def test_rewards_rank_a_row_without_a_judge(candidates, scoring, monkeypatch):
    monkeypatch.delattr(Labeller, "model")
    row = {"text": "p", "videos": ["dim.mp4", "static.mp4", "twin.mp4"], "a": 0, "B": 2.5, "c": 0}
    manifest.write_manifest(candidates, [row])
    out = label(candidates, (*scoring, "--columns", "prompt=text", "rewards=a,B,c"))
    rows = manifest.read_manifest(out, manifest.PAIRS, scored=True)
    actual = [[path.stem for path in row.videos] for row in rows]
    assert actual == [["static", "dim"], ["static", "twin"]]
    assert rows[0].scores == rows[1].scores and rows[0].fields["labelled_by"] == "rewards"
    assert rows[0].fields["video_digests"][0] == provenance.hash_file(rows[0].videos[0])

    # New scores must not make the old winners look as if they were chosen from the new videos.
    shutil.copy(out.with_name("bright #1.mp4"), out.with_name("twin.mp4"))
    with pytest.raises(SystemExit, match=r"(?s)have changed since.*row 2: .*twin"):
        run_command(pce_min, "score", "--data", out, "--out", out.with_name("s.jsonl"), *scoring)


def test_agree_leaves_out_the_pairs_that_were_not_blind(tmp_path, capsys):
    (data := tmp_path / "p.csv").write_text(
        "prompt,chosen,rejected,blind\n1,a,b,true\n2,a,b,FALSE\n3,a,b,\n"
    )
    assert [row.prompt for row in pairs.read_human_labels(pairs.DataSource(data))] == ["1", "3"]
    assert "Skipped 1 of 3 pairs" in capsys.readouterr().out


def test_an_unsuitable_judge_is_refused_before_any_video_is_read(
    candidates, options, server, monkeypatch
):
    monkeypatch.delattr(video, "read_video")
    checks = {
        "did not see the first image": lambda t, images: judge_server.answer_probe(t, images[1:]),
        "a test with 18 images.*rejected": lambda _, images: 400 if len(images) > 17 else "A",
        "interleave-mm-strings": lambda t, x: (
            "A" if "has green" in t else judge_server.answer_probe(t, x)
        ),
        "answered 'Okay": lambda *_: "Okay, the user",
    }
    for message, server.check in checks.items():
        with pytest.raises(SystemExit, match=message):
            label(candidates, options)


def test_the_model_that_the_server_confirms_is_recorded(candidates, options, server):
    server.model = "model-2025"
    assert set(get_column(storage.read_log(label(candidates, options)), "labelled_by")) == {
        "model-2025"
    }
    model = ServerModel("model", server.url)
    server.model = None
    with pytest.raises(UserError, match="was model-2025 and is now model"):
        model.choose([["?"]], "ABC")
    server.listed = [{"id": "loaded"}]  # As SGLang does, it now repeats any name in its replies.
    assert set(get_column(storage.read_log(label(candidates, options)), "labelled_by")) == {
        "loaded"
    }


# What makes a stored result stale -----------------------------------------------------------------


def hash_identities(directory, script=pce_min, **settings):
    scoring = script.ScorerConfig(settings.pop("scorer", "miniwan"))
    judging = script.JudgeConfig(**{"judge": "miniwan", "depth": "none"} | settings)
    labeller = script.make_labeller(directory, judging, scoring, ClipOptions())
    return np.array(
        [provenance.hash_values(labeller.get_identity(task)) for task in ("verdict", "scores")]
    )


def list_changed_tasks(before, after):
    return [task for task, x in zip(("verdict", "scores"), before != after, strict=True) if x]


def test_edit_invalidates_only_its_task(tmp_path, monkeypatch, server):
    settings = {"judge": "model", "judge_url": server.url, "scorer": str(tmp_path / "scorer")}
    storage.write_file(tmp_path / "scorer/config.json", "1")
    before = hash_identities(tmp_path, **settings)
    for *edit, tasks in [
        ("# Compression alone", "# Noise alone", []),
        ("candidates: int = 2", "candidates: int = 3", []),
        ("CLEAR_LEAD = 0.2", "CLEAR_LEAD = 0.3", ["verdict"]),
        ("texts.T).mean(1)", "texts.T).amax(1)", ["scores"]),
    ]:
        script = load_edited_script(tmp_path, edit, script="pce_min.py")
        assert list_changed_tasks(before, hash_identities(tmp_path, script, **settings)) == tasks
    for name, tasks in ("JUDGE_VERSION", ["verdict"]), ("SCORER_VERSION", ["scores"]):
        with monkeypatch.context() as patch:
            patch.setattr(f"psdpo_kit.label.labeller.{name}", 0)
            assert list_changed_tasks(before, hash_identities(tmp_path, **settings)) == tasks
    before = hash_identities(tmp_path)
    monkeypatch.setattr(pce_min.OracleJudge, "version", "other oracles")
    assert list_changed_tasks(before, hash_identities(tmp_path)) == ["verdict"]


def test_custom_judge_identity_covers_imports(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "custom_judge.py").write_text("import custom_helper\nclass Judge: pass")
    (helper := tmp_path / "custom_helper.py").write_text("LIMIT = 1")
    monkeypatch.setitem(pce_min.JUDGES, "custom", __import__("custom_judge").Judge)
    before = hash_identities(tmp_path, judge="custom")
    helper.write_text("LIMIT = 2")
    assert list_changed_tasks(before, hash_identities(tmp_path, judge="custom")) == ["verdict"]


def test_a_model_is_identified_by_its_files_or_by_its_server(tmp_path, server):
    paths = {name: str(tmp_path / name) for name in ("judge", "depth", "scorer")}
    for name in paths:
        storage.write_file(tmp_path / name / "config.json", "1")
    before = hash_identities(tmp_path, **paths)
    for name, task in ("judge", "verdict"), ("depth", "verdict"), ("scorer", "scores"):
        storage.write_file(tmp_path / name / "config.json", "2")
        assert list_changed_tasks(before, before := hash_identities(tmp_path, **paths)) == [task]

    def served(url):
        return hash_identities(tmp_path, judge="model", judge_url=url)

    before = served(server.url)
    assert not list_changed_tasks(before, served(server.url.replace("//", "//me:word@") + "/"))
    assert list_changed_tasks(before, served(server.url + "/other")) == ["verdict"]
    server.listed = [{"id": "model", "root": "another/model"}]
    assert list_changed_tasks(before, served(server.url)) == ["verdict"]


# Finished work is not lost ------------------------------------------------------------------------


def run_journal(directory, work, count, workers=2):
    """Run `work` on range(count). Return the journal and the finished rows' results."""
    rows = [manifest.Row(f"row {n}", str(n), (), (), {}) for n in range(count)]
    journal = Journal(directory)
    identity = {"code": {}, "models": {}}
    worker = Worker(lambda rows, _: [{"number": work(int(x.prompt))} for x in rows], workers)
    results = journal.run(rows, [Task("task", identity, lambda _: worker)], None)
    return journal, [result["number"] for _, result in results]


def test_interrupt_saves_rows_and_skips_hung_row(tmp_path, monkeypatch):
    monkeypatch.setattr(distributed, "INTERRUPT_TIMEOUT", 0)
    release = threading.Event()

    def work(number):
        if number == 0:
            deadline = time.monotonic() + 20
            while len(Journal(tmp_path).read_results()) < 20 and time.monotonic() < deadline:
                time.sleep(0.005)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            release.wait(20)
        return number

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job has none.
    try:
        with pytest.raises(KeyboardInterrupt):
            run_journal(tmp_path, work, 20)
        assert run_journal(tmp_path, lambda number: "redone", 20)[1] == ["redone", *range(1, 20)]
    finally:
        release.set()
        signal.signal(signal.SIGINT, before)


def test_timed_out_request_is_retried(server, monkeypatch):
    model = ServerModel("model", server.url)
    monkeypatch.setenv("PSDPO_JUDGE_TIMEOUT", "0.3")
    model.client, _ = server_judge.create_client(server.url)
    release = threading.Event()

    def hang(*_):
        server.answer = lambda *_: "B"
        release.wait(20)
        return "A"

    server.answer = hang
    assert model.choose([["?"]], "ABC")[0].probabilities == [0, 1, 0]
    release.set()


def test_corrupt_journal_line_is_skipped(tmp_path):
    journal, _ = run_journal(tmp_path, lambda number: number, 5, workers=1)
    identity, *lines = journal.log.read_bytes().splitlines()
    lines[1] = b"\0" * 20 + b"\n\n[]\n{}"
    lines[2] = lines[2].replace(b'"number": 2', b'"number": 7')
    journal.log.write_bytes(b"\n".join([identity, *lines])[:-5])
    assert run_journal(tmp_path, lambda number: "new", 5)[1] == [0, "new", "new", 3, "new"]


def test_consecutive_judge_errors_abort_run(tmp_path):
    tried = []

    def work(number):
        tried.append(number)
        if number < 20:
            raise UserError("a bad video")  # These say nothing about the judge.
        if number < 20 + MAX_CONSECUTIVE_ERRORS:
            raise judges.NoAnswerError("no reply")
        time.sleep(0.5 if len(tried) == 37 else 0)  # The stop may come one row late.
        return number

    journal, _ = run_journal(tmp_path, work, 50, workers=1)
    assert len(tried) <= 37 and "16 consecutive" in journal.failures[-1]
    assert run_journal(tmp_path, work, 50, workers=1)[1] == list(range(36, 50))


# Servers' quirks ----------------------------------------------------------------------------------


def test_verdict_without_logprobs_is_not_certain(candidates, options, server, capsys):
    server.quirk = QUIRKS["Gemini"]
    record = storage.read_log(label(candidates, options))[0]
    assert (record["level"], record["confidence"]) == (2, 0.5)
    assert (
        "no log-probabilities" in record["reason"]
        and "no log-probabilities" in capsys.readouterr().err
    )


@pytest.mark.parametrize("quirk", ["LMDeploy", "GLM-V"])
def test_omitted_or_boxed_answer_token(server, monkeypatch, quirk):
    top = [
        {"token": x, "logprob": np.log(p)} for x, p in zip("ABC", (0.7, 0.25, 0.05), strict=True)
    ]
    steps = [top[0] | {"top_logprobs": top[quirk == "LMDeploy" :]}]
    if quirk == "GLM-V":
        steps = [{"token": "<|begin_of_box|>"}, *steps, {"token": "<|end_of_box|>"}]
    text = "".join(step["token"] for step in steps)
    choice = {"message": {"content": text}, "logprobs": {"content": steps}}
    monkeypatch.setattr(judge_server, "build_choice", lambda *_: choice)
    (answer,) = ServerModel("model", server.url).choose([["?"]], "ABC")
    assert answer == (pytest.approx([0.7, 0.25, 0.05]), False)


def test_model_swap_keeps_no_verdict_of_new_model(candidates, options, server):
    def swap(text, brightnesses):
        if "Which video" in text:
            server.listed = [{"id": "model", "root": "second"}]
        return judge_server.prefer_brighter(text, brightnesses[::-1])

    server.listed, server.answer = [{"id": "model", "root": "first"}], swap
    with pytest.raises(SystemExit, match=r"first.*is now.*second"):
        label(candidates, options)
    server.listed, server.answer = [{"id": "model", "root": "first"}], judge_server.prefer_brighter
    assert storage.read_log(label(candidates, options))[0]["chosen"] == "bright #1.mp4"


def test_transient_start_up_errors_keep_verdicts(candidates, options, server):
    server.listed = [{"id": "model", "root": "weights"}]
    label(candidates, options)
    statuses, errors = iter([503]), iter([400, 400])
    server.get_list_status, server.quirk = lambda: next(statuses, 200), lambda _: next(errors, None)
    label(candidates, options)
    server.get_list_status = lambda: 503
    with pytest.raises(SystemExit, match="did not list its models"):
        label(candidates, options)
    assert count_comparisons(server) == 4


# Custom judges, options and stored results --------------------------------------------------------

PLUGIN = """
def reward(frames, prompt):
    return frames.mean()

class Minimal:
    def measure(self, frames):
        return frames.mean()

    def verdict(self, prompt, a, b):
        return {"winner": b > a, "confidence": 1}

class NoConfidence(Minimal):
    def verdict(self, prompt, a, b):
        return {"winner": 0}

class Empty:
    pass
"""


def label_with_plugin(candidates, name, source=PLUGIN):
    storage.write_file(path := candidates.with_name("plugin.py"), source)
    return label(candidates, ("--judge", f"{path}:{name}", "--scorer", f"{path}:reward", *SIZE))


@pytest.mark.parametrize("name", ["reward", "Minimal"])
def test_custom_judge_is_reused_only_with_version(candidates, capsys, name):
    for suffix in "", f"{name}.version = reward.version = 1":
        for _ in range(2):
            capsys.readouterr()
            records = storage.read_log(label_with_plugin(candidates, name, PLUGIN + suffix))
        assert get_column(records, "chosen") == ["bright #1.mp4", "static.mp4", "static.mp4"]
        assert ("Reused 8 of 8" if suffix else "no `version`") in capsys.readouterr().out


def test_invalid_custom_judge_is_rejected(candidates):
    cases = {"Empty": "measure and verdict", "NoConfidence": '"confidence"', "x": "no callable 'x'"}
    for name, message in cases.items():
        with pytest.raises(SystemExit, match=message):
            label_with_plugin(candidates, name)


def test_changed_labels_keep_previous_file_and_name_cause(candidates, options, capsys):
    before = label(candidates, options).read_bytes()
    label(candidates, (*options, "--caption", "cut"))
    (backup,) = candidates.parent.glob("pairs.previous-*.jsonl")
    assert backup.read_bytes() == before
    assert "--caption was 'whole' and is now 'cut'" in capsys.readouterr().out


def test_winner_column_and_video_directory(candidates, scoring, capsys):
    rows = "".join(f"p,dim.mp4,static.mp4,{vote}\n" for vote in ("left", "right", "same"))
    storage.write_file(data := candidates.parent / "table/votes.csv", f"prompt,a,b,vote\n{rows}")
    options = "--columns", "videos=a,b", "winner=vote", "--winner-values", "left", "right"
    out = label(data, (*scoring, *options, "--video-dir", candidates.parent))
    assert get_column(storage.read_log(out), "chosen") == ["../dim.mp4", "../static.mp4"]
    assert "Skipped 1 of 3 pairs, which are ties" in capsys.readouterr().out


def test_limits_and_full_disk_are_named(candidates, scoring, options, monkeypatch):
    for option in "--fps", "--frames":
        with pytest.raises(SystemExit, match=f"{option}=5000"):
            label(candidates, (*scoring, option, 5000))
    append_log = storage.append_log
    monkeypatch.setattr(storage, "append_log", lambda _, x: append_log(Path("/dev/full"), x))
    with pytest.raises(SystemExit, match=r"(?i)space|disk is full"):
        label(candidates, options)


def test_miniature_model_has_no_default_judge(candidates):
    record = {"model": "old/miniwan/model", "frames": 9, "height": 32, "width": 48, "fps": 8}
    storage.write_record(candidates.with_name("generation.json"), record)
    with pytest.raises(SystemExit, match="no default --judge"):
        label(candidates, ())


def test_format_2_results_are_reused(tmp_path, capsys):
    """After an edit of pce_min.py that keeps its results, update FORMAT_2_EQUIVALENT_CODE."""
    labeller = pce_min.make_labeller(
        tmp_path, pce_min.JudgeConfig(), pce_min.ScorerConfig(), ClipOptions()
    )
    versions = {pce_min.PCE: JUDGE_VERSION, pce_min.semantic_score: SCORER_VERSION}
    for root, version in versions.items():
        digest = provenance.hash_values(labeller.hash_code(root, None, version))
        assert digest in migrations.FORMAT_2_EQUIVALENT_CODE
    directory = shutil.copytree(ROOT / "tests/format_2/label", tmp_path / "old")
    before = (directory / "pairs.jsonl").read_bytes()
    assert (
        label(directory / "candidates.jsonl", ("--judge", "miniwan", *SMALL)).read_bytes() == before
    )
    assert "Reused 2 of 2" in capsys.readouterr().out


@pytest.mark.parametrize("has_probabilities", [True, False])
def test_format_2_served_verdict_needs_logprobs(tmp_path, server, has_probabilities):
    config = pce_min.JudgeConfig("model", server.url, flow="dis", depth="none")
    server.quirk = server.quirk if has_probabilities else QUIRKS["Gemini"]
    labeller = pce_min.make_labeller(
        tmp_path, config, pce_min.ScorerConfig(), ClipOptions(17, 32, 32, 8.0)
    )
    identity = labeller.get_identity("verdict") | {"judge_url": "http://127.0.0.1:18123/v1"}
    stored = Journal(ROOT / "tests/format_2/label/.psdpo-labels").read_results()
    assert len(migrations.migrate_results(stored, "verdict", identity)) == has_probabilities
    identity["code"]["CLEAR_LEAD"] = "edited"
    assert not migrations.migrate_results(stored, "verdict", identity)
