"""Test manifests, prompt lists, file I/O, model downloads and the launcher's variables."""

import datetime
import errno
import fcntl
import json
import os
import socket
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pyarrow.parquet
import pytest
from huggingface_hub import errors as hub_errors
from PIL import Image

from psdpo_kit.core import console, devices, hub, manifest, provenance, storage
from psdpo_kit.core.errors import UserError, get_command_name

ROOT = Path(__file__).parent.parent
PROMPT = '水, "falls"; fast'
HEADER = "prompt,chosen,rejected,sem_chosen,sem_rejected"
QUOTED = '"水, ""falls""; fast"'
CLEAN = f"{HEADER}\n{QUOTED},my clips/é.mp4,b.mp4,0.25,-0.5\n"
LINE = json.dumps(
    dict(zip(HEADER.split(","), [PROMPT, "my clips/é.mp4", "b.mp4", 0.25, -0.5], strict=True))
)


def serialize_parquet(*rows):
    stream = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), stream)
    return stream.getvalue().to_pybytes()


def read_pairs(directory, name, content):
    (directory / "my clips").mkdir(exist_ok=True)
    for path in "my clips/é.mp4", "b.mp4":
        (directory / path).touch()
    (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return manifest.read_manifest(directory / name, manifest.PAIRS, scored=True)


@pytest.mark.parametrize(
    "name, content",
    [
        ("clean.csv", CLEAN),
        ("bom.CSV", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        (
            "german.csv",
            f"sep=;\n{HEADER.replace(',', ';')}\n{QUOTED};my clips\\é.mp4;b.mp4;0,25;-0,5\n;;;;\n",
        ),
        (
            "tabs.tsv",
            f"{HEADER.replace(',', chr(9))}\n{QUOTED}\tmy clips/é.mp4\tb.mp4\t2.5E-1\t\u22120.5",
        ),
        (
            "titled.csv",
            "My pairs,,,,\n\n"
            + CLEAN.replace("prompt,chosen", '"Prompt", CHOSEN ').replace("sem_", "Sem ")
            + "\n,,,,\n",
        ),
        ("quoted.csv", '"Notes, if; any; at; all; so; far",' + CLEAN.replace("\n", "\n,", 1)),
        ("two-line-header.csv", '"Notes,\nif any",' + CLEAN.replace("\n", "\n,", 1)),
        ("clean.jsonl", LINE),
        ("lines.json", LINE),
        ("array.json", json.dumps([json.loads(LINE)], indent=1)),
        ("table.parquet", serialize_parquet(json.loads(LINE))),
        ("notepad.jsonl", f"\ufeff\r\n{LINE.replace('0.25', json.dumps('0.25'))}\r\n\r\n"),
    ],
    ids=lambda value: value if len(value) < 25 else "",
)
def test_all_table_formats_parse_to_same_row(tmp_path, name, content):
    (row,) = read_pairs(tmp_path, name, content)
    assert (row.prompt, row.scores) == (PROMPT, (0.25, -0.5))
    assert row.videos == (tmp_path / "my clips/é.mp4", tmp_path / "b.mp4")


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.csv", CLEAN.encode("gbk"), "save it as UTF-8"),
        ("a.csv", CLEAN.encode("utf-16"), "save it as UTF-8"),
        ("a.csv", CLEAN.replace("0.25", "0,25"), "row 2: more cells than columns"),
        ("a.csv", CLEAN + '"open,b.mp4\n', "row 3: not valid CSV"),
        ("a.csv", CLEAN.replace("sem_chosen", "chosen"), "more than one column named chosen"),
        ("a.csv", CLEAN.replace("prompt", "text"), "no column named prompt"),
        ("a.csv", HEADER, "no rows"),
        ("a.jsonl", f"{LINE}\n\n[1]", "row 3: not a JSON object"),
        ("a.jsonl", LINE.replace("0.25", "true"), "not a finite number"),
        ("a.jsonl", LINE.replace("b.mp4", "http://127.0.0.1:9/b.mp4"), "not URLs"),
        ("a.jsonl", LINE.replace("fast", "x" * 20_000), "limit of 20,000"),
        ("a.jsonl", LINE + " " * 1_000_000, "limit of 1,000,000"),
        ("a.jsonl", LINE.replace("b.mp4", r"clips\cup.mp4"), "row 1: .* with / or double"),
        ("a.jsonl", LINE.replace("b.mp4", r"videos\new.mp4"), "row 1: .* with / or double"),
        ("a.json", f"[{LINE}]".replace("b.mp4", r"C:\users\b.mp4"), "with / or double"),
        ("a.json", f"[\n{LINE},\n]", r"neither one JSON array .* \(line \d\)"),
        ("a.json", f"[{LINE}, 1]", "row 2: not a JSON object"),
        ("a.parquet", serialize_parquet(json.loads(LINE))[:-20], "cannot be read as Parquet"),
        (
            "a.parquet",
            serialize_parquet(json.loads(LINE) | {"chosen": {"bytes": b"a"}}),
            "embedded video",
        ),
    ],
    ids=lambda _: "",
)
def test_invalid_table_error_names_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read_pairs(tmp_path, name, content)


def test_prompt_list_accepts_bom_and_crlf(tmp_path):
    (path := tmp_path / "prompts.txt").write_bytes(f"\ufeff{PROMPT} \r\n\r\nsecond".encode())
    assert manifest.read_prompts(path) == [PROMPT, "second"]


def get_manifest_error(path, kind, **options):
    with pytest.raises(UserError) as error:
        manifest.read_manifest(path, kind, must_exist=False, **options)
    return str(error.value)


def test_directory_of_clips_with_captions(tmp_path, capsys):
    (tmp_path / "more").mkdir()
    Image.new("RGB", (8, 8)).save(tmp_path / "still.webp")
    Image.new("RGBA", (8, 8), (0, 0, 0, 9)).save(tmp_path / "extended header.webp")
    for name in "a.1.mp4", "more/b.MOV", "._a.1.mp4", "a.1.jpg", "notes.txt":
        (tmp_path / name).touch()
    assert "no video with a .txt caption" in get_manifest_error(tmp_path, manifest.CLIPS)
    (tmp_path / "a.1.txt").write_bytes(f"\ufeff{PROMPT}\r\n".encode())
    assert "more/b.MOV: its caption b.txt is missing" in get_manifest_error(
        tmp_path, manifest.CLIPS
    )
    (tmp_path / "more/b.MOV.txt").write_text("second")
    rows = [(row.prompt, *row.videos) for row in manifest.read_manifest(tmp_path, manifest.CLIPS)]
    assert rows == [(PROMPT, tmp_path / "a.1.mp4"), ("second", tmp_path / "more/b.MOV")]
    assert "without a video: 1, such as notes.txt" in capsys.readouterr().out
    assert "--objective sft" in get_manifest_error(tmp_path, manifest.PAIRS)
    first, second = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    first.save(tmp_path / "notes.apng", save_all=True, append_images=[second])
    storage.write_file(tmp_path / "notes.txt", "third")
    assert manifest.read_manifest(tmp_path, manifest.CLIPS)[-1].videos == (tmp_path / "notes.apng",)
    first.save(tmp_path / "a.1.webp", save_all=True, append_images=[second])
    assert "a.1.mp4: it shares its caption with a.1.webp" in get_manifest_error(
        tmp_path, manifest.CLIPS
    )


def test_missing_columns_error_and_column_mapping(tmp_path):
    (path := tmp_path / "metadata.csv").write_text("My clips\nFile Name,text\n" + "a.mp4,cup\n" * 9)
    message = get_manifest_error(path, manifest.CLIPS)
    assert (
        "Expected: prompt, video\n  Found: file_name, text\n" in message and "--columns" in message
    )
    assert "row" not in message.replace(str(path), "") and "sft" not in message
    assert "--objective sft" in get_manifest_error(path, manifest.PAIRS, scored=True)
    row = manifest.read_manifest(
        path, manifest.CLIPS, False, False, ["prompt=text", "video=File Name"]
    )[0]
    assert (row.videos, row.fields) == ((tmp_path / "a.mp4",), {"prompt": "cup", "video": "a.mp4"})
    assert manifest.read_prompts(path, ["prompt=text"]) == ["cup"] * 9

    path.write_text("prompt,win,lose\ncup,a.mp4,b.mp4\n")
    assert "sft" not in get_manifest_error(path, manifest.PAIRS)
    message = get_manifest_error(
        path, manifest.PAIRS, scored=True, columns=["chosen=win", "rejected=lose"]
    )
    assert "--columns chosen=win rejected=lose --out scored.jsonl" in message


@pytest.mark.parametrize(
    "columns, message",
    [
        ("text", "takes NAME=COLUMN"),
        ("prompt=text,video=file", "takes NAME=COLUMN"),
        ("text=prompt", "NAME is one of prompt, video,"),
        ("prompt=text prompt=file", "gives prompt twice"),
        ("rewards=a,a", "names a column twice"),
        ("prompt=txet video=file", "no column named txet"),
    ],
)
def test_invalid_column_mapping_is_rejected(tmp_path, columns, message):
    (path := tmp_path / "a.jsonl").write_text('{"text": "cup", "file": "a.mp4"}')
    assert message in get_manifest_error(path, manifest.CLIPS, columns=columns.split())


def test_column_mapping_gathers_videos_and_rewards(tmp_path):
    record = {"prompt": "cup", "File1": "a.mp4", "File2": "b.mp4", "a": 0.25, "b": 0.75}
    record |= {"day": datetime.date(2025, 1, 2), "picture": b"\xff"}
    (path := tmp_path / "set.parquet").write_bytes(serialize_parquet(record))
    columns = "videos=File1,File2", "rewards=a,b"
    (row,) = manifest.read_manifest(path, manifest.CANDIDATES, must_exist=False, columns=columns)
    assert (row.videos, row.rewards) == ((tmp_path / "a.mp4", tmp_path / "b.mp4"), (0.25, 0.75))
    assert json.loads(manifest.serialize_manifest([row.fields], path))["day"] == "2025-01-02"


def test_rewards_require_one_finite_number_per_video(tmp_path):
    def write_rewards(*cells):
        rows = [f'cup;["a.mp4", "b.mp4"];{cell}' for cell in cells]
        (path := tmp_path / "a.csv").write_text("\n".join(["prompt;videos;rewards", *rows]))
        return path

    rows = manifest.read_manifest(
        write_rewards("[0, -1.5]", ""), manifest.CANDIDATES, must_exist=False
    )
    assert [row.rewards for row in rows] == [(0, -1.5), ()]
    path = write_rewards("[1, 2, 3]", "[1, NaN]", "[true, 1]", "0", '["1,100", 950]')
    message = get_manifest_error(path, manifest.CANDIDATES)
    assert message.split("\n  ")[1:] == [
        "row 2: it has 3 rewards for 2 videos",
        "row 3: a reward is nan, not a finite number",
        "row 4: a reward is True, not a finite number",
        "row 5: rewards is not like [0.7, 0.2]",
        "row 6: the comma in 1,100 may mark thousands; drop it or use a point",
    ]


def test_relative_path_resolves_symlink_only_if_necessary(tmp_path):
    (tmp_path / "disk/runs").mkdir(parents=True)
    (runs := tmp_path / "runs").symlink_to(tmp_path / "disk/runs")
    assert manifest.get_relative_path(runs / "c/a.mp4", tmp_path / "pairs.jsonl") == "runs/c/a.mp4"
    assert manifest.get_relative_path(tmp_path / "a.mp4", runs / "pairs.jsonl") == "../../a.mp4"


def write_votes(directory, *winners):
    lines = [f"{n}a.mp4,{n}b.mp4,cup,{winner}" for n, winner in enumerate(winners)]
    (path := directory / "votes.csv").write_text("\n".join(["path_A,path_B,prompt,MQ", *lines]))
    return path


VOTE_COLUMNS = "videos=path_A,path_B", "winner=MQ"


@pytest.mark.parametrize(
    "winners, options",
    [
        (["A", "b", "same", ""], {}),
        (["leftvote", "rightvote", "tievote", "A"], {"winner_values": ("leftvote", "rightvote")}),
        (["1.0", "0.0", "0.5", "-1"], {"winner_values": ("1", "0")}),
    ],
)
def test_winner_column_becomes_rewards_and_ties_are_reported(tmp_path, capsys, winners, options):
    path = write_votes(tmp_path, *winners)
    rows = manifest.read_manifest(path, manifest.CANDIDATES, False, False, VOTE_COLUMNS, **options)
    assert [row.rewards for row in rows] == [(1, 0), (0, 1), (0.5, 0.5), (0.5, 0.5)]
    log = capsys.readouterr().out
    assert "wins 1 rows, and the second 1. Ties" in log and f"{winners[2]!r}: 1" in log


def test_invalid_winner_options_are_rejected(tmp_path):
    path = write_votes(tmp_path, "left", "right", "right")
    message = get_manifest_error(path, manifest.CANDIDATES, columns=VOTE_COLUMNS)
    assert "'right': 2, 'left': 1" in message and "--winner-values FIRST SECOND" in message
    message = get_manifest_error(path, manifest.CANDIDATES, winner_values=("a", "A"))
    assert "two different values" in message
    columns = "chosen=path_A", "rejected=path_B", "winner=MQ"  # This would ignore the winner.
    assert "label` reads a winner" in get_manifest_error(path, manifest.PAIRS, columns=columns)
    record = {"prompt": "cup", "videos": ["a.mp4", "b.mp4", "c.mp4"], "winner": "A"}
    (path := tmp_path / "a.jsonl").write_text(json.dumps(record))
    assert "must have 2 videos, not 3" in get_manifest_error(path, manifest.CANDIDATES)
    path.write_text(json.dumps(record | {"rewards": [1, 2, 3]}))
    assert manifest.read_manifest(path, manifest.CANDIDATES, False, False)[0].rewards == (1, 2, 3)


@pytest.mark.parametrize("kind", [manifest.PAIRS, manifest.CANDIDATES])
def test_hint_for_two_video_columns_suggests_winner(tmp_path, kind):
    message = get_manifest_error(write_votes(tmp_path, "A", "B"), kind)
    assert "label --columns videos=path_a,path_b winner=COLUMN" in message
    assert "chosen=path" not in message and "chosen=chosen_path" not in message


@pytest.mark.parametrize(
    "fields, is_tie",
    [
        ({"rewards": [0.5, 0.5]}, True),
        ({"winner": "same"}, True),
        ({"rewards": [1, 0]}, False),
        ({"winner": "B"}, False),
        ({}, False),
    ],
)
def test_repeated_video_is_accepted_only_as_tie(tmp_path, fields, is_tie):
    records = [{"videos": ["a.mp4", "b.mp4"], "winner": "A"}, {"videos": ["a.mp4"] * 2} | fields]
    manifest.write_manifest(path := tmp_path / "a.jsonl", [x | {"prompt": "cup"} for x in records])
    if is_tie:
        rows = manifest.read_manifest(path, manifest.CANDIDATES, must_exist=False)
        assert [row.rewards for row in rows] == [(1, 0), (0.5, 0.5)]
    else:
        assert "row 2: it names the same video" in get_manifest_error(path, manifest.CANDIDATES)


def test_parquet_shards_with_path_structs_and_video_directory(tmp_path):
    data, videos = tmp_path / "data", tmp_path / "videos"
    for index in 1, 0:
        record = {"prompt": "cup", "video": {"bytes": None, "path": f"{index}.mp4"}}
        storage.write_file(data / f"train-0000{index}-of-00002.parquet", serialize_parquet(record))
        storage.write_file(videos / f"{index}.mp4", "")
    rows = manifest.read_manifest(data, manifest.CLIPS, video_directory=videos)
    assert [row.videos for row in rows] == [(videos / "0.mp4",), (videos / "1.mp4",)]
    assert rows[1].location == "data, train-00001-of-00002.parquet, row 1"
    with pytest.raises(UserError, match=r"no such video: .*0\.mp4; .*--video-dir"):
        manifest.read_manifest(data, manifest.CLIPS)
    message = get_manifest_error(data, manifest.CLIPS, video_directory=tmp_path / "absent")
    assert "no such --video-dir" in message
    storage.write_file(data / "test-00000-of-00001.parquet", serialize_parquet(record))
    assert "several splits: test, train" in get_manifest_error(data, manifest.CLIPS)


def test_prompt_list_skips_comments_and_rejects_tabs(tmp_path, capsys):
    (path := tmp_path / "prompts.txt").write_text("first\t\n# gravity\n  #off\n\tball #2\n")
    assert manifest.read_prompts(path) == ["first", "ball #2"]
    assert "skipped # comments: 2, from row 2" in capsys.readouterr().out
    path.write_text("first\n7\tsecond\n")
    with pytest.raises(UserError, match=r"row 2: it contains a tab; .*\.tsv"):
        manifest.read_prompts(path)


def test_oversized_prompt_list_is_rejected_without_reading(tmp_path, monkeypatch):
    with (path := tmp_path / "prompts.txt").open("wb") as file:
        file.truncate(8_000_000_000)  # A sparse file.
    monkeypatch.setattr(Path, "read_text", lambda *_: pytest.fail("the file was read"))
    with pytest.raises(UserError, match=r"8,000,000,000 bytes\. The limit for text is 1 GiB"):
        manifest.read_prompts(path)
    path.unlink()


def test_lock_deletes_only_temporary_files_of_write_file(tmp_path, monkeypatch):
    user_files = [".download.partial", f".{'a' * 32}.partial", "videos/.a.mp4.partial", ".lock"]
    for name in user_files:
        storage.write_file(tmp_path / name, "the user's")
    with monkeypatch.context() as patch:  # A kill before the rename has this effect.
        patch.setattr(Path, "replace", lambda *_: None)
        patch.setattr(Path, "unlink", lambda *_: None)
        for name in "a.json", "videos/a.mp4":
            storage.write_file(tmp_path / name, "incomplete")
    assert len(list(tmp_path.rglob("*.partial"))) == 5
    with storage.lock_directory(tmp_path):
        assert len(list(tmp_path.rglob("*.partial"))) == 3
    assert all((tmp_path / name).read_text() == "the user's" for name in user_files)


def test_file_system_without_locks_is_usable(tmp_path, monkeypatch, capsys):
    def raise_no_locks(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", raise_no_locks)
    with storage.lock_directory(tmp_path):
        assert f"{tmp_path} does not support locks" in capsys.readouterr().out


def test_read_only_directory_selects_fallback(tmp_path, monkeypatch):
    (data := tmp_path / "data").mkdir()
    cache, fallback = data / "a/cache", tmp_path / "out/cache"
    assert storage.select_writable_directory(cache, fallback) == cache
    monkeypatch.setattr(os, "access", lambda path, _: path != data)  # root ignores chmod.
    assert storage.select_writable_directory(cache, fallback) == fallback
    cache.mkdir(parents=True)
    assert storage.select_writable_directory(cache, fallback) == cache


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
def test_full_disk_error_names_file_and_cause(tmp_path):
    (log := tmp_path / "log.jsonl").symlink_to("/dev/full")
    expected = r"error: \S+log\.jsonl: No space left on device\. Free some disk space"
    with pytest.raises(SystemExit, match=expected), console.handle_cli_errors(""):
        storage.append_log(log, {"step": 1})


def test_hub_blob_is_identified_by_its_sha256_link(tmp_path, monkeypatch):
    storage.write_file(shared := tmp_path / "blobs/ff" / ("f" * 64), "weights")  # A Xet hash.
    digest = provenance.hash_file(shared)
    repository = tmp_path / "models--a--b"
    for name in "blobs", "snapshots/main":
        (repository / name).mkdir(parents=True)
    (blob := repository / "blobs" / (digest + 32 * "0")).symlink_to(f"../../blobs/ff/{shared.name}")
    (path := repository / "snapshots/main/a.safetensors").symlink_to(f"../../blobs/{blob.name}")
    assert hub.hash_weights(shared) == digest
    monkeypatch.setattr(provenance, "hash_file", lambda _: pytest.fail("the file was read"))
    assert hub.hash_weights(path) == digest


RESPONSE = SimpleNamespace(headers={}, request=None)


@pytest.mark.parametrize(
    "error, message",
    [
        (OSError(errno.ENOSPC, "No space left"), r"could not download a/b \(.*No space left\)"),
        (ConnectionError("timed out"), r"could not download a/b \(ConnectionError: timed out\)"),
        (hub_errors.GatedRepoError("", response=RESPONSE), "a/b is gated"),
        (hub_errors.RepositoryNotFoundError("", response=RESPONSE), "neither a local directory"),
    ],
)
def test_failed_download_error_names_cause(monkeypatch, error, message):
    def raise_error(*_, **__):
        if isinstance(error, ConnectionError):
            raise hub_errors.LocalEntryNotFoundError("not in the cache") from error
        raise error

    monkeypatch.setattr("huggingface_hub.snapshot_download", raise_error)
    with pytest.raises(UserError, match=message):
        hub.download_model("a/b", ["*.json"])


def test_version_option_matches_pyproject(capsys):
    with pytest.raises(SystemExit) as exit_info:
        console.run_subcommand({"a": print, "b": print}, ["a", "--version"])
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert (exit_info.value.code, capsys.readouterr().out) == (0, f"psdpo {version}\n")


def test_command_name_follows_how_process_was_started(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["bin/psdpo-recipe"])
    assert [*map(get_command_name, ["recipe_min", "pce_min"])] == ["psdpo-recipe", "psdpo-pce"]
    monkeypatch.setattr(sys, "argv", ["recipe_min.py"])
    assert get_command_name("pce_min") == "python pce_min.py"


def test_library_outside_virtual_environment_is_recognised():
    others = "/usr/lib/python3/dist-packages/a.py", "/home/a/.local/lib/site-packages/a/b.py"
    assert all(map(console.is_library_file, [json.__file__, pytest.__file__, *others]))
    assert not console.is_library_file("/home/a/project/rewards.py")


def start_python(code, **variables):
    inherited = {k: v for k, v in os.environ.items() if k not in devices.LAUNCHER_VARIABLES}
    code = f"import sys\nfrom psdpo_kit.core import console, distributed\n{code}"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        [sys.executable, "-c", code], cwd=ROOT, env=inherited | variables, **pipes
    )


@pytest.mark.parametrize(
    "variables",
    [
        {"RANK": "16", "LOCAL_RANK": "high"},
        {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"},
    ],
)
def test_rank_and_world_size_are_ignored_without_launcher(variables):
    code = "with console.handle_cli_errors(''): console.log_info(distributed.shard_items('abc'))"
    stdout, stderr = start_python(code, **variables).communicate(timeout=100)
    assert stdout == "abc\n"
    assert ("Ignoring WORLD_SIZE=2" in stderr) == ("WORLD_SIZE" in variables)


def test_waiting_for_other_ranks_is_logged():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    ranks = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2"}
    code = "import signal; signal.alarm(100); distributed.barrier()"
    with start_python(code, **ranks, **address) as process:
        is_logged = any("waiting for WORLD_SIZE=2 processes" in line for line in process.stderr)
        process.kill()
    assert is_logged
