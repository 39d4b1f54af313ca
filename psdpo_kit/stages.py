"""Run and measure the stages of recipe_min.py. A stage is one command of another script.

On a GPU or under torchrun, a stage runs in new processes, which release all memory when they exit.
A single CPU process runs it in the caller, which saves importing the libraries again.
"""

import contextlib
import functools
import importlib.util
import io
import math
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple

import torch
import tyro
from tqdm import tqdm

from psdpo_kit import cost, migrations
from psdpo_kit.core import console, devices, distributed, manifest, storage
from psdpo_kit.core.console import handle_cli_errors, log_info
from psdpo_kit.core.devices import DeviceName
from psdpo_kit.core.errors import format_option, raise_if_errors, require
from psdpo_kit.core.pages import check_page_path
from psdpo_kit.core.provenance import derive_seed, hash_values
from psdpo_kit.train.config import BaseConfig, check_config, parse_config
from psdpo_kit.wan import DEFAULT_MODEL, PretrainedWan
from psdpo_kit.wan.generation import MAX_VIDEOS, draw_prompts
from psdpo_kit.wan.sampling import GenerationConfig, resolve_sampling_config

__all__ = [  # noqa: RUF022
    "Options", "split_options", "get_group", "select", "parse_options", "parse_sampling",
    "parse_training", "Stage", "list_gpus", "calibrate_estimates", "format_cost", "check_free_disk",
    "run_stages", "read_recipe_record", "write_manifest", "SHIPPED_PROMPTS", "draw_prompts",
    "DEFAULT_MODEL", "DeviceName", "GenerationConfig", "PretrainedWan", "cost", "manifest",
    "storage", "check_page_path", "derive_seed", "hash_values", "format_option", "log_info",
    "require", "raise_if_errors", "handle_cli_errors", "MAX_VIDEOS",
]  # fmt: skip

SHIPPED_PROMPTS = [Path(__file__).parent / f"prompts/{x}.txt" for x in ("train", "evaluation")]
RESERVED_OPTIONS = "out", "prompts", "columns", "count", "candidates", "lora", "against", "dry_run"
TORCHRUN = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
BATCH_GAP = 0.05  # Seconds. Items that a progress bar counts closer together are one batch.

type Options = dict[str, Any]  # By name. None omits an option, and a list gives its values.


class Stage(NamedTuple):
    name: str
    kind: Literal["generate", "label", "train", "score", "report"]
    script: Path
    command: Sequence[object]  # The subcommand and its positional arguments.
    options: Options
    seconds: float = 0  # For all of the stage, on all processes.
    completed: float = 0  # The fraction that an earlier run has done.
    disk: int = 0  # Bytes.
    peak_memory: int = 0  # Bytes in the preflight: on the first GPU, or else resident.
    is_parallel: bool = True
    prepare: Callable[[], None] | None = None  # Writes the stage's input file.

    @property
    def out(self) -> Path:
        return Path(self.options["out"])

    @property
    def lora(self) -> Path:
        return self.out / "lora.safetensors"

    @property
    def has_checkpoint(self) -> bool:
        return (self.out / "checkpoint.safetensors").exists()

    @property
    def remaining_seconds(self) -> float:
        return self.seconds * max(0, 1 - self.completed)


def split_options(args: Sequence[str], groups: Sequence[str]) -> tuple[list[str], Options]:
    """Separate the options of the form --GROUP.NAME, with their values, from the other words."""
    console.handle_version_option(args)
    console.check_repeated_options(args)
    others: list[str] = []
    forwarded: Options = {}
    values = others
    for word in args:
        name, equals, value = word.partition("=")
        if name.startswith(tuple(f"--{group}." for group in groups)):
            forwarded[name[2:].replace("-", "_")] = values = [value] if equals else []
        else:
            values = others if name.startswith("--") else values
            values.append(word)
    return others, forwarded


def get_group(options: Options, group: str, fixed: Collection[str]) -> Options:
    """Return one group's options without their prefix. Refuse those that the recipe sets."""
    given = {key.partition(".")[2]: x for key, x in options.items() if key.startswith(f"{group}.")}
    reserved = given.keys() & {*fixed, *RESERVED_OPTIONS}
    names = sorted(format_option(f"{group}.{name}") for name in reserved)
    require(not names, f"the recipe sets {', '.join(names)}. Use its own option, from --help.")
    return given


def select(options: Options, *names: str) -> Options:
    return {name: value for name, value in options.items() if name in names}


def format_arguments(options: Options, *positional: object) -> list[str]:
    words = list(positional)
    for name, value in options.items():
        if isinstance(value, bool):
            words.append(format_option(name if value else f"no_{name}"))
        elif value is not None:
            words += [format_option(name), *(value if isinstance(value, list) else [value])]
    return list(map(str, words))


def parse_options(command: Callable, options: Options, *positional: object) -> None:
    """Check a subcommand's options, and do not run it."""
    parser = functools.wraps(command)(lambda *_, **__: None)
    tyro.cli(parser, args=format_arguments(options, *positional))


def parse_sampling(options: Options, pretrained: PretrainedWan) -> GenerationConfig:
    config = tyro.cli(GenerationConfig, args=format_arguments(options))
    resolve_sampling_config(config, pretrained, {})  # This checks the values.
    return config


def parse_training(script: Path, options: Options, process_count: int) -> tuple[BaseConfig, float]:
    """Return a trainer's checked settings, and its speed-up. Each process takes whole rows."""
    config = parse_config(load_script(script).Config, format_arguments(options), lambda: False)
    check_config(config)
    return config, config.batch_size / math.ceil(config.batch_size / process_count)


@functools.cache
def load_script(path: Path) -> ModuleType:
    """Import a script by its path. An edited copy may have the same name as the original."""
    spec = importlib.util.spec_from_file_location(f"script_{hash_values(path)}", path)
    require(spec and path.is_file(), f"{path} is not a Python file.")
    assert spec and spec.loader
    sys.path.append(str(path.absolute().parent))  # It may import the modules beside it.
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def read_recipe_record(out: Path, model: str) -> dict[str, Any]:
    path = out / "recipe.json"
    if not path.exists():
        return {"defaults": migrations.read_format_2_defaults(out, model)}
    record = storage.read_record(path)
    return record | {"defaults": record["defaults"] | {"size": tuple(record["defaults"]["size"])}}


def write_manifest(path: Path, records: Sequence[manifest.Record]) -> None:
    ledger = storage.OutputLedger(path.parent / storage.LEDGER_NAME)
    ledger.write(path, manifest.serialize_manifest(records, path))


def list_gpus(device: str) -> list[str]:
    """Return the visible GPUs' names. The caller plans on the CPU, and takes no GPU memory."""
    require(distributed.WORLD_SIZE == 1, "the recipe starts torchrun itself. Use --num-processes.")
    devices.select_device("cpu")
    is_used = device in ("auto", "cuda") and torch.cuda.is_available()
    return list(map(torch.cuda.get_device_name, range(is_used and torch.cuda.device_count())))


def format_cost(stages: Sequence[Stage], hardware: str, download: int) -> str:
    rows = [(x.name, x.remaining_seconds, x.peak_memory) for x in stages if x.remaining_seconds]
    rows.append(("Total", sum(row[1] for row in rows), max(x.peak_memory for x in stages)))
    lines = [f"Remaining time, {hardware}:"]
    for name, seconds, memory in rows:
        peak = f"  peak memory {memory / 2**30:.1f} GiB" if memory else ""
        lines.append(f"  {name:52}{cost.format_duration(seconds):>14}{peak}")
    disk = f"{sum(x.disk for x in stages) / 1e9:,.1f} GB of videos and latents"
    lines.append(f"Disk, estimated: {disk}, and {download / 1e9:.0f} GB of downloads.")
    return "\n".join(lines)


def check_free_disk(out: Path, stages: Sequence[Stage]) -> None:
    required = sum(x.disk * max(0, 1 - x.completed) for x in stages) / 1e9
    free = shutil.disk_usage(out).free / 1e9
    require(required <= free, f"{out} needs about {required:.1f} GB more, and has {free:.1f} GB.")


def calibrate_estimates(
    stages: Sequence[Stage], preflight: Sequence[Stage], process_count: int, is_isolated: bool
) -> list[Stage]:
    """Run the preflight, and scale each stage's estimate by the speed measured for its kind."""
    path = preflight[0].out.parent / "measurements.json"
    measured = storage.read_json(path) if path.exists() else {}
    for stage in preflight:  # On a rerun, only the judges are checked again.
        if stage.name not in measured or stage.kind in ("label", "score"):
            log_info(f"Preflight. {stage.name}")
            measured.setdefault(stage.name, run_stage(stage, process_count, is_isolated, None))
            storage.write_json(path, measured)

    def scale(stage: Stage) -> Stage:
        samples = [(x.seconds, *measured[x.name]) for x in preflight if x.kind == stage.kind]
        # Compilation and downloads only add time, so the smallest measurement is the best.
        ratio = min(work / estimate for estimate, work, _, _ in samples)
        seconds = min(total - work for _, work, total, _ in samples) + ratio * stage.seconds
        return stage._replace(seconds=seconds, peak_memory=int(max(x[3] for x in samples)))

    return [scale(stage) if stage.seconds else stage for stage in stages]


class Progress(NamedTuple):
    """The projected seconds of the whole run, and of what remains when a stage starts."""

    total_seconds: float
    stage_seconds: float
    later_seconds: float

    def describe(self, elapsed: float) -> str:
        remaining = max(0, self.stage_seconds - elapsed) + self.later_seconds
        left = cost.format_duration(remaining)
        return f"[run {1 - remaining / self.total_seconds:.0%}, {left} left]"


def run_stages(stages: Sequence[Stage], process_count: int, is_isolated: bool) -> None:
    for index, stage in enumerate(stages):
        later = sum(x.remaining_seconds for x in stages[index + 1 :])
        progress = Progress(sum(x.seconds for x in stages), stage.remaining_seconds, later)
        log_info(f"\n{progress.describe(0)} Stage {index + 1} of {len(stages)}. {stage.name}")
        run_stage(stage, process_count, is_isolated, progress)


def run_stage(
    stage: Stage, process_count: int, is_isolated: bool, progress: Progress | None
) -> tuple[float, float, int]:
    """Return the seconds that grow with the stage's size, all its seconds, and its peak memory."""
    start = time.monotonic()
    if stage.prepare:
        stage.prepare()
    is_distributed = stage.is_parallel and process_count > 1
    if stage.kind == "report" or not (is_distributed or is_isolated):
        work_seconds, peak_memory = run_in_process(stage, progress)
        return work_seconds, time.monotonic() - start, peak_memory
    with tempfile.TemporaryDirectory() as directory:
        task = Path(directory, "task.pickle")
        task.write_bytes(pickle.dumps((stage._replace(prepare=None), progress, sys.argv)))
        launcher = (*TORCHRUN, f"--nproc-per-node={process_count}") if is_distributed else ()
        command = sys.executable, "-P", *launcher, "-m", __name__, str(task)
        env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1"}
        worker = subprocess.Popen(command, stdin=subprocess.PIPE, env=env, start_new_session=True)
        handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            worker.wait()
        finally:
            worker.communicate()  # This closes its stdin, and waits until it has saved and exited.
            signal.signal(signal.SIGTERM, handler)
        require(not worker.returncode, f"the stage '{stage.name}' failed, with the error above.")
        work_seconds, peak_memory = storage.read_json(task.with_suffix(".json"))
    return work_seconds, time.monotonic() - start, peak_memory


def run_in_process(stage: Stage, progress: Progress | None) -> tuple[float, int]:
    bars: list[list[tuple[float, float]]] = []  # The seconds and the item count of each batch.
    start = time.monotonic()

    class StageProgressBar(tqdm):
        def __init__(self, items: Any, label: str, *args: Any, **options: Any) -> None:
            self.label, self.resumed_at = label, time.monotonic()
            self.batches: list[tuple[float, float]] = []
            bars.extend([self.batches] if options.get("leave", True) else [])  # Not nested bars.
            super().__init__(items, label, *args, **options)

        def __iter__(self) -> Iterator[Any]:
            with self:
                for item in self.iterable:
                    self.update()
                    yield item
                    self.resumed_at = time.monotonic()

        def update(self, n: float = 1) -> None:
            seconds, self.resumed_at = time.monotonic() - self.resumed_at, time.monotonic()
            earlier = self.batches.pop() if self.batches and seconds < BATCH_GAP else (0, 0)
            self.batches.append((earlier[0] + seconds, earlier[1] + n))
            if progress:
                self.desc = f"{progress.describe(self.resumed_at - start)} {self.label}"
            super().update(n)

    token = console.PROGRESS_BAR_CLASS.set(StageProgressBar)
    try:
        # The preflight's scores and LoRA mean nothing, so only its labelling is shown.
        is_shown = progress or stage.kind == "label"
        with contextlib.redirect_stdout(sys.stdout if is_shown else io.StringIO()):
            load_script(stage.script).main(format_arguments(stage.options, *stage.command))
    finally:
        console.PROGRESS_BAR_CLASS.reset(token)
    work_seconds = sum(seconds for batches in bars for seconds, _ in batches)
    if stage.kind in ("generate", "train") and bars and bars[-1]:
        seconds, count = bars[-1][-1]  # Earlier batches include the compilation.
        work_seconds = seconds / count * sum(count for _, count in bars[-1])
    if devices.get_device().type == "cuda":
        return work_seconds, torch.cuda.max_memory_reserved()
    import resource  # It is POSIX only. macOS reports bytes, and Linux KiB.

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return work_seconds, peak if sys.platform == "darwin" else 1024 * peak


def run_worker(task: Path) -> None:
    def stop_with_parent() -> None:
        os.read(0, 1)  # This returns when the parent closes the pipe, or is killed.
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=stop_with_parent, daemon=True).start()
    stage, progress, sys.argv = pickle.loads(task.read_bytes())
    result = run_in_process(stage, progress)
    if distributed.is_main_process():
        storage.write_json(task.with_suffix(".json"), result)


if __name__ == "__main__":
    run_worker(Path(sys.argv[1]))
