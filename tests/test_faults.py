"""Test that each long command, killed repeatedly, gives the same result as an uninterrupted run."""

import random
import shutil
import signal
import zipfile

from conftest import SMALL, build_train_args, write_pairs
from forking import CONTEXT, run_until_killed, start_process, wait_for_exit

from miniwan import world
from psdpo_kit.core import storage

KILL_COUNT = 8
SHORT_CLIPS = "--frames", 5, "--batch-size", 2
RUN_NAMES = "killed", "uninterrupted"


def start_command(script, args, directory, kill_at=None):
    """Return the command's process, and its live count of file system changes in `directory`."""
    change_count = CONTEXT.RawValue("i")
    arguments = script, [str(x) for x in args], str(directory), change_count, kill_at
    return start_process(run_until_killed, *arguments), change_count


def read_outputs(directory):
    """Return the content of each file, except under the hidden top-level names."""
    paths = {str(x.relative_to(directory)): x for x in sorted(directory.rglob("*")) if x.is_file()}
    return {name: path.read_bytes() for name, path in paths.items() if not name.startswith(".")}


def count_written_bytes(directory):
    files = (path for path in directory.rglob("*") if path.is_file() and path.suffix != ".partial")
    return sum(path.stat().st_size for path in files)


def run_with_and_without_kills(script, build_args, directory):
    """Return the outputs of a run that is killed KILL_COUNT times, and of an uninterrupted one."""
    killed, uninterrupted = (directory / name for name in RUN_NAMES)
    process, change_count = start_command(script, build_args(uninterrupted), uninterrupted)
    assert wait_for_exit(process) == 0
    start_bytes, end_bytes = count_written_bytes(killed), count_written_bytes(uninterrupted)
    rng, has_mid_run_kill = random.Random(0), False
    for _ in range(KILL_COUNT):
        kill_at = rng.randint(2, max(3, change_count.value // 5))
        exit_code = wait_for_exit(start_command(script, build_args(killed), killed, kill_at)[0])
        if exit_code == 0:
            break
        assert exit_code == -signal.SIGKILL
        has_mid_run_kill |= start_bytes < count_written_bytes(killed) < end_bytes
    assert has_mid_run_kill, "no kill occurred between the command's first write and its last"
    assert wait_for_exit(start_command(script, build_args(killed), killed)[0]) == 0
    return read_outputs(killed), read_outputs(uninterrupted)


def test_train_resumes_after_kills(pairs, tmp_path):
    def build_args(out):
        options = "--steps", 8, "--save-every", 1, "--cache-dir", out / ".cache"
        return build_train_args(pairs, out, *SHORT_CLIPS, *options)

    actual, expected = run_with_and_without_kills("psdpo_min", build_args, tmp_path)
    for outputs, name in zip((actual, expected), RUN_NAMES, strict=True):
        log = storage.read_log(tmp_path / name / "metrics.jsonl")
        outputs["metrics.jsonl"] = [row | {"seconds": 0} for row in log]
        # config.json names the run, and the order of a safetensors header's metadata is random.
        del outputs["config.json"], outputs["checkpoint.safetensors"]
    assert actual == expected and len(actual) == 8 + 3


def test_generate_and_label_resume_after_kills(tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("\n".join(world.TRAIN_PROMPTS[:6]))

    def build_generate_args(out):
        options = "--model", "miniwan", "--sampling-steps", 1, "--candidates", 3, *SMALL
        return "generate", "--prompts", prompts, *options, "--out", out

    actual, expected = run_with_and_without_kills("pce_min", build_generate_args, tmp_path / "g")
    assert actual == expected and len(actual) == 18 + 2  # The videos and two records.

    def build_label_args(out):
        return "label", "--data", out / ".data/candidates.jsonl", "--out", out / "p.jsonl"

    for name in RUN_NAMES:  # Verdicts are stored with the data, so each run has a copy.
        shutil.copytree(tmp_path / "g/killed", tmp_path / name / ".data")
    actual, expected = run_with_and_without_kills("pce_min", build_label_args, tmp_path)
    assert actual == expected and actual["p.verdicts.jsonl"].count(b"\n") == 18


def test_score_resumes_after_kills(pairs, scorer, tmp_path):
    def build_args(out):
        data = out / ".data/pairs.jsonl"
        return "score", "--scorer", scorer, *SMALL, "--data", data, "--out", out / "p.jsonl"

    for name in RUN_NAMES:
        shutil.copytree(
            pairs.parent, tmp_path / name / ".data", ignore=shutil.ignore_patterns(".*")
        )
    actual, expected = run_with_and_without_kills("pce_min", build_args, tmp_path)
    assert actual == expected and actual["p.jsonl"].count(b"\n") == 8


def test_wisa_resumes_after_kills(pairs, tmp_path):
    def build_args(out):
        return "wisa", "--source", tmp_path / "wisa", "--out", out / "clips.jsonl"

    names = [f"{index}.mp4" for index in range(150)]
    entries = [{"video_name": name, "captions": name, "label": "melting"} for name in names]
    storage.write_json(tmp_path / "wisa/wisa-80k.json", entries)
    with zipfile.ZipFile(tmp_path / "wisa/0.zip", "w") as archive:
        for name in names:
            archive.write(pairs.with_name("0-true.mp4"), name)
    actual, expected = run_with_and_without_kills("pce_min", build_args, tmp_path)
    assert actual == expected and len(actual) == len(names) + 1


def test_eval_generate_and_score_resume_after_kills(tmp_path):
    def build_generate_args(out):
        options = "--benchmark", "miniwan", "--subset", 3, "--sampling-steps", 1, *SMALL
        return "generate", *options, "--out", out

    actual, expected = run_with_and_without_kills("eval_min", build_generate_args, tmp_path)
    assert actual == expected and len(actual) == 12 + 2

    def build_score_args(out):
        return "score", out, "--against", tmp_path / "baseline" / out.name

    for name in RUN_NAMES:
        shutil.copytree(tmp_path / name, tmp_path / "baseline" / name)
    actual, expected = run_with_and_without_kills("eval_min", build_score_args, tmp_path)
    # Each directory's scores name its own baseline.
    scores = expected["scores.json"].replace(b"baseline/uninterrupted", b"baseline/killed")
    assert actual == expected | {"scores.json": scores} and b"win rate" in scores


def test_concurrent_runs_share_one_cache(tmp_path):
    data = write_pairs(tmp_path / "data")
    commands = [
        start_command("psdpo_min", build_train_args(data, tmp_path / x, *SHORT_CLIPS), tmp_path)
        for x in "ab"
    ]
    assert [wait_for_exit(process) for process, _ in commands] == [0, 0]
    assert len({(tmp_path / name / "lora.safetensors").read_bytes() for name in "ab"}) == 1
