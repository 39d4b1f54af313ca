"""Run tasks over rows in several processes, store each result, and resume after a kill."""

import contextlib
import functools
import itertools
import json
import statistics
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from psdpo_kit import migrations
from psdpo_kit.core import console, distributed, manifest, provenance, storage, video
from psdpo_kit.core.errors import UserError, raise_if_errors, require
from psdpo_kit.core.manifest import Record, Row
from psdpo_kit.core.storage import OutputLedger
from psdpo_kit.core.video import ClipSpec
from psdpo_kit.label.judges import FatalError, NoAnswerError

MAX_BATCH_VIDEOS = 8  # A video is compared only within a group of this size.
MAX_CONSECUTIVE_ERRORS = 16  # The run stops when the judge fails on this many rows in sequence.


class FrameCache:
    """Decodes each video of a batch once, and exactly as the trainer will."""

    def __init__(self, clip: ClipSpec) -> None:
        read_video = functools.partial(video.read_video, clip=clip, keep_orientation=True)
        self.decode = functools.cache(read_video)
        self.probe = functools.cache(lambda path: video.probe_video(path, 1, clip.fps))
        self.requested_clip = clip

    def get_clip(self, paths: Sequence[Path]) -> ClipSpec:
        """Return the clip that the trainer will use from a row with these videos."""
        probes = {x: self.probe(x)._replace(frames=len(self.decode(x))) for x in paths}
        return min(video.get_row_clips(self.requested_clip, probes))

    def read(self, path: Path, clip: ClipSpec) -> np.ndarray:
        frames: np.ndarray = self.decode(path)
        # A square video takes the orientation of the other video in its row.
        if frames.shape[1:3] != (clip.height, clip.width):
            return video.read_video(path, clip)
        return frames[: clip.frames]

    def map[T](
        self, function: Callable[[list[np.ndarray]], list[T]], rows: Sequence[Row]
    ) -> list[list[T]]:
        """Call `function` once, on the distinct videos, and return each row's videos' results."""
        keys = [[(path, self.get_clip(row.videos)) for path in row.videos] for row in rows]
        distinct = list(dict.fromkeys(itertools.chain.from_iterable(keys)))
        results = dict(zip(distinct, function([self.read(*key) for key in distinct]), strict=True))
        return [[results[key] for key in row_keys] for row_keys in keys]


class Worker(NamedTuple):
    run: Callable[[Sequence[Row], FrameCache], list[Record]]  # The rows have one prompt.
    threads: int


class Task(NamedTuple):
    name: str
    identity: Record  # Everything that a result depends on, apart from its row.
    load: Callable[[list[str]], Worker]  # It is given the pending prompts, in order.
    is_reusable: bool = True


class Journal:
    """Stores results in a directory. Each process appends to a new log, so it needs no lock.

    A result's key is the hash of its row's prompt and video files, followed by its task's digest.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.log = directory / f"{uuid.uuid4().hex}.jsonl"
        self.lock = threading.Lock()
        self.failures: list[str] = []

    def write_result(self, key: str, result: Record) -> None:
        with self.lock:
            self.directory.mkdir(parents=True, exist_ok=True)
            checksum = provenance.hash_values(key, result)[:8]
            storage.append_log(self.log, {"key": key, "result": result, "check": checksum})

    def read_results(self) -> dict[str, Record]:
        """Read every log, skipping corrupt lines."""
        return {
            line["key"]: line["result"]
            for log in sorted(self.directory.glob("*.jsonl"))
            for line in storage.read_log(log)
            if line.get("check") == provenance.hash_values(line.get("key"), line.get("result"))[:8]
        }

    def run(
        self, rows: Sequence[Row], tasks: Sequence[Task], clip: ClipSpec
    ) -> list[tuple[Row, Record]]:
        """Run the tasks that have no stored result. Return each complete row with its results."""
        row_keys = hash_rows(rows)
        stored = self.read_results()
        run_id = distributed.all_gather_items([uuid.uuid4().hex])[0]  # This is also a barrier.
        keys = ((task.name, task.identity, task.is_reusable or run_id) for task in tasks)
        digests = [provenance.hash_values(*key) for key in keys]
        pending: set[str] = set()
        for task, digest in zip(tasks, digests, strict=True):
            migrated = migrations.migrate_results(stored, task.name, task.identity)
            stored = {key + digest: result for key, result in migrated.items()} | stored
            missing = [key for key in row_keys if key + digest not in stored]
            self.explain_missing(task, missing, stored)
            pending.update(missing)
        if reused := sum(key + digest in stored for key in row_keys for digest in digests):
            names = ", ".join(task.name for task in tasks)
            count = f"{reused:,} of {len(tasks) * len(rows):,} results ({names})"
            console.log_info(f"Reused {count}. To redo them, delete {self.directory}")
        # A prompt's rows all go to one process, which then parses it and decodes its videos once.
        shard = {
            key: row
            for key, row in zip(row_keys, rows, strict=True)
            if key in pending
            and provenance.derive_seed(row.prompt) % distributed.WORLD_SIZE == distributed.RANK
        }
        errors = self.run_shard(shard, dict(zip(digests, tasks, strict=True)), stored, clip)
        errors = dict(distributed.all_gather_items(list(errors.items())))
        stored |= self.read_results()
        results = []
        for key, row in zip(row_keys, rows, strict=True):
            if key in errors:
                self.failures.append(f"{row.location}: {errors[key]}")
            if all(key + digest in stored for digest in digests):
                items = (item for digest in digests for item in stored[key + digest].items())
                results.append((row, dict(items)))
        return results

    def explain_missing(self, task: Task, missing: list[str], stored: dict[str, Record]) -> None:
        """Log which input has changed since the stored results of a task, if there are any."""
        tasks = {key: x for key, x in stored.items() if x.get("task") == task.name}
        if not task.is_reusable:
            causes = ["the custom judge or scorer has no `version` attribute"]
        elif missing and stored and (tasks or not any("task" in x for x in stored.values())):
            if digests := [digest for digest in tasks for key in missing if key + digest in stored]:
                previous = tasks[statistics.mode(digests)]
                causes = describe_changes(previous["identity"], task.identity)
            elif {key[:32] for key in stored}.isdisjoint(missing):
                causes = ["their prompts or videos are new, or have changed"]
            else:
                causes = ["they are unfinished, or an earlier release used other settings or code"]
        else:
            return
        console.log_info(f"Computing {len(missing):,} results ({task.name}): {'; '.join(causes)}.")

    def run_shard(
        self,
        rows: dict[str, Row],
        tasks: dict[str, Task],
        stored: dict[str, Record],
        clip: ClipSpec,
    ) -> dict[str, str]:
        """Run this process's rows, and return the errors of those that failed."""
        # Rows that went unanswered before come last, so that they cannot abort every run.
        keys = sorted(rows, key=stored.__contains__)
        workers = {}
        for digest, task in tasks.items():
            if prompts := [rows[key].prompt for key in keys if key + digest not in stored]:
                workers[digest] = task.load(list(dict.fromkeys(prompts)))
                self.write_result(digest, {"task": task.name, "identity": task.identity})

        def run_batch(batch: list[str], frames: FrameCache) -> dict[str, UserError]:
            """If a batch fails, retry its rows one by one, so that only the invalid ones fail."""
            try:
                for digest, worker in workers.items():
                    if missing := [key for key in batch if key + digest not in stored]:
                        results = worker.run([rows[key] for key in missing], frames)
                        for key, result in zip(missing, map(convert_to_json, results), strict=True):
                            self.write_result(key + digest, result)
                            stored[key + digest] = result
                return {}
            except FatalError:
                raise
            except UserError as error:
                failure = type(error)(str(error))  # The traceback would keep the frames in memory.
            if len(batch) > 1:
                return {key: error for x in batch for key, error in run_batch([x], frames).items()}
            if isinstance(failure, NoAnswerError):
                self.write_result(batch[0], {"unanswered": str(failure)})
            return {batch[0]: failure}

        errors: dict[str, str] = {}
        if not workers:
            return errors
        batches = group_rows({key: rows[key] for key in keys})
        threads = next(iter(workers.values())).threads
        outcomes = distributed.map_unordered(
            lambda batch: run_batch(batch, FrameCache(clip)), batches, threads
        )
        done_count = consecutive = 0
        with (
            contextlib.closing(outcomes),
            console.create_progress_bar(None, "pairs", len(keys)) as bar,
        ):
            for batch, failures in outcomes:
                errors |= {key: str(error) for key, error in failures.items()}
                for key in batch:
                    is_unanswered = isinstance(failures.get(key), NoAnswerError)
                    consecutive = consecutive + is_unanswered if key in failures else 0
                done_count += len(batch)
                bar.update(len(batch))
                if consecutive >= MAX_CONSECUTIVE_ERRORS:
                    errors[batch[-1]] += (
                        f". Aborted after {consecutive} consecutive judge errors; "
                        f"{len(keys) - done_count:,} rows were skipped"
                    )
                    break
        return errors

    def raise_if_failed(self) -> None:
        heading = f"{len(self.failures):,} rows failed, and the next run will retry them"
        raise_if_errors(self.failures, heading)


def hash_rows(rows: Sequence[Row]) -> list[str]:
    """Hash each row's prompt and files, with the version of their reader if it is not the first."""
    get_version = functools.cache(video.get_reader_version)
    versions = ([get_version(path) for path in row.videos] for row in rows)
    return [
        key if set(row_versions) <= {1} else provenance.hash_values(key, row_versions)
        for key, row_versions in zip(manifest.hash_rows(rows), versions, strict=True)
    ]


def describe_changes(stored: Record, current: Record) -> list[str]:
    changes = provenance.describe_differences(stored, current, ("models", "code"))
    for group, text in ("models", "the model of {} has changed"), ("code", "{} has changed"):
        old, new = stored.get(group, {}), current.get(group, {})
        changes += [text.format(name) for name in old | new if old.get(name) != new.get(name)]
    return changes or ["the stored results were not reusable"]


def convert_to_json(result: Record) -> Record:
    """Return a result as it will be read back, with NumPy's and PyTorch's values as Python's."""
    try:
        return dict(json.loads(json.dumps(result, allow_nan=False, default=lambda x: x.tolist())))
    except ValueError:
        raise UserError("its result is not a finite number") from None
    except (AttributeError, TypeError):
        raise FatalError(f"a result cannot be stored as JSON: {result!r:.200}") from None


def group_rows(rows: Mapping[str, Row]) -> list[list[str]]:
    """Group the keys of consecutive rows that have one prompt and are connected by their videos."""
    batches: list[list[str]] = []
    prompt, paths = None, set[Path]()
    for key, row in rows.items():
        is_connected = row.prompt == prompt and not paths.isdisjoint(row.videos)
        if not is_connected or len(paths.union(row.videos)) > MAX_BATCH_VIDEOS:
            batches.append([])
            prompt, paths = row.prompt, set()
        batches[-1].append(key)
        paths.update(row.videos)
    return batches


@contextlib.contextmanager
def open_outputs(command: str, path: Path, *others: Path) -> Iterator[OutputLedger]:
    """Lock a command's output files, and fail now if it may not replace one of them."""
    require(path.suffix == ".jsonl", f"{path} should end in .jsonl.")
    outputs = OutputLedger(path.with_name(f".{path.name}.{command}"))
    with storage.lock_directory(outputs.directory):
        migrations.adopt_format_1_outputs(outputs, [path, *others])
        outputs.check(path, *others)
        yield outputs
    distributed.barrier()


@contextlib.contextmanager
def open_journal(command: str, path: Path, *others: Path) -> Iterator[Journal]:
    """Open and lock a journal beside the output file. On exit, raise an error if any row failed."""
    with open_outputs(command, path, *others) as outputs:
        journal = Journal(outputs.directory)
        yield journal
    journal.raise_if_failed()
