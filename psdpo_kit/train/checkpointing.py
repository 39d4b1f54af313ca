"""A run's output directory: the checks before resuming, checkpoints, exports and signals."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import importlib.util
import io
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.optim import Optimizer

from psdpo_kit import cost, migrations
from psdpo_kit.core import console, devices, distributed, provenance, storage
from psdpo_kit.core.errors import UserError, raise_if_errors, require
from psdpo_kit.train import data as datasets
from psdpo_kit.train import model
from psdpo_kit.train.config import BaseConfig, check_config, is_unedited
from psdpo_kit.train.data import Dataset, RowVideos, Schedule
from psdpo_kit.wan import generation, lora
from psdpo_kit.wan.cache import TensorCache

CHECKPOINT, RECORD, LATEST_LORA = "checkpoint.safetensors", "config.json", "lora.safetensors"
TRAIN_LOG, VALIDATION_LOG = "metrics.jsonl", "validation.jsonl"
LIBRARIES = "torch", "diffusers", "peft", "transformers", "av"
# These settings may change when a run resumes.
MUTABLE_SETTINGS = (
    "out", "steps", "device", "fast", "recompute", "save_every", "val_data", "cache_dir", "tracker",
    "sample_prompts", "dry_run", "allow_code_change", "allow_other_stretch", "max_error_ratio",
    "merge_lora",
)  # fmt: skip
# These are compared by content, and not by path.
CONTENT_SETTINGS = "data", "columns", "video_dir", "model", "transformer", "init_lora"

ReferenceStore = tuple[TensorCache, str]  # A cache for the reference's errors, and its identity.


class State(NamedTuple):
    """What an output directory records of its checkpoint. A new run is at step 0."""

    step: int
    settings: dict[str, Any]  # config.json
    data_hash: str  # Of the rows of every step so far.
    code_hash: str  # Of the script that took the last step.
    shapes: Mapping[str, torch.Size]  # Of the trained weights.


@dataclasses.dataclass(frozen=True)
class Plan[C: BaseConfig]:
    """What is known of a run without decoding a video or downloading weights."""

    cfg: C
    state: State
    data: Dataset
    schedule: Schedule
    init: lora.LoraStateDict  # --init-lora's tensors.
    planner: cost.TrainingPlanner


@dataclasses.dataclass(frozen=True)
class Run[C: BaseConfig](Plan[C]):
    """A Plan whose videos and model have been checked and identified."""

    videos: RowVideos
    settings: dict[str, Any]  # The config, with the model's digests.
    code_hash: str
    reference_store: ReferenceStore


@contextlib.contextmanager
def lock_run(cfg: BaseConfig) -> Iterator[None]:
    """Check the settings, select the device and lock cfg.out. A dry run writes nothing."""
    check_config(cfg)
    is_installed = cfg.tracker == "none" or importlib.util.find_spec(cfg.tracker)
    require(is_installed, f"--tracker {cfg.tracker} needs `pip install {cfg.tracker}`.")
    devices.select_device(cfg.device)
    devices.check_precision(cfg.precision)
    devices.release_memory()  # An earlier run in this process may have left its model behind.
    with contextlib.nullcontext() if cfg.dry_run else storage.lock_directory(cfg.out):
        yield


def read_checkpoint(directory: Path) -> dict[str, Tensor]:
    tensors = storage.load_tensors(directory / CHECKPOINT) or {}
    require(
        tensors and not migrations.is_zeroed_checkpoint(tensors),
        f"{directory / CHECKPOINT} is corrupt. Start a new run from a LoRA, with --init-lora.",
    )
    return tensors


def read_state(cfg: BaseConfig, script: provenance.Script) -> State:
    """Return the state of the run in cfg.out. Reject changed code, and other programs' files."""
    out = cfg.out
    if not (out / CHECKPOINT).exists():
        check_unused_directory(out)
        return State(0, {}, "", "", {})
    metadata = storage.read_tensor_metadata(out / CHECKPOINT)
    is_known = metadata.get("format", "1") in map(str, range(1, storage.FORMAT_VERSION + 1))
    require(is_known, f"{out / CHECKPOINT} is not in a format that this release reads.")
    weights = ((key, x) for key, x in read_checkpoint(out).items() if key.endswith("/weight"))
    shapes = {key.removesuffix("/weight"): weight.shape for key, weight in weights}
    require("seen" in metadata, f"{out / CHECKPOINT} was not created by psdpo. Change --out.")
    code = script.hash_definitions()
    record = storage.read_record(out / RECORD)
    settings = migrations.migrate_run_record(record, code, is_unedited(script))
    changed = sorted({name for name, _ in settings["code"].items() ^ code.items()})
    require(
        not changed or cfg.allow_code_change,
        f"the code has changed since {out} was trained: {', '.join(changed)}. Its script then was "
        f"{settings.get('script')}. Change --out, or pass --allow-code-change to resume anyway.",
    )
    step, data_hash = int(metadata["step"]), metadata["seen"]
    return State(step, settings, data_hash, metadata.get("code", ""), shapes)


def check_unused_directory(out: Path) -> None:
    """A new run may replace only the record and the logs of a run that never saved."""
    has_lora = (out / LATEST_LORA).exists() or any(out.glob("lora-*.safetensors"))
    require(not has_lora, f"{out} holds a LoRA and no checkpoint. Change --out.")
    with contextlib.suppress(UserError, OSError, TypeError):
        if {"format", "switch_step", "versions"} <= set(storage.read_json(out / RECORD)):
            return
    for path in out / RECORD, out / TRAIN_LOG, out / VALIDATION_LOG:
        require(not path.exists(), f"{path} was not created by the trainer. Change --out.")


def plan_run[C: BaseConfig](
    cfg: C, state: State, data: Dataset, schedule: Schedule, lora_config: Any, splits_pairs: bool
) -> Plan[C]:
    """Reject settings that differ from the checkpoint's, read --init-lora, and log the cost."""
    weights = model.inspect_lora(data.pretrained, lora_config)
    init = {}
    if state.step:
        settings = dataclasses.asdict(cfg)
        stored = settings | state.settings if cfg.allow_code_change else state.settings
        ignored = MUTABLE_SETTINGS + CONTENT_SETTINGS
        provenance.check_same_settings(cfg.out, stored, settings, ignored)
        if differing := state.shapes.items() ^ {(name, x.shape) for name, x in weights.items()}:
            raise UserError(
                f"{cfg.out} trained a LoRA with other layers or ranks, such as "
                f"{min(differing)[0]}. Change --out, and start from it with --init-lora."
            )
        if cfg.init_lora:
            init = migrations.recover_init_lora(
                cfg.out, state.settings, read_checkpoint, data.pretrained
            )
    if cfg.init_lora and not init:
        lora.check_expert(cfg.init_lora, cfg.expert)
        init = lora.load_lora(cfg.init_lora, data.pretrained)
    planner = cost.TrainingPlanner(cfg, data.pretrained, weights, init, cfg.fast and splits_pairs)
    if is_finished(cfg, state):
        console.log_info(f"{cfg.out} has finished its {state.step} steps. Raise --steps for more.")
    else:
        numbered = (path for path in cfg.out.glob("lora-*.safetensors") if path.stem[5:].isdigit())
        future = (path for path in numbered if int(path.stem[5:]) > state.step)
        get_ledger(cfg).check(*future, fix="Move it.")
        log_cost(cfg, state, data, schedule, planner)
    return Plan(cfg, state, data, schedule, init, planner)


def log_cost(
    cfg: BaseConfig, state: State, data: Dataset, schedule: Schedule, planner: cost.TrainingPlanner
) -> None:
    clip = data.pretrained.resolve_clip(cfg)
    steps = schedule.steps - state.step
    saves = math.ceil(steps / cfg.save_every)
    rows = [data.rows[index] for index in data.list_used_rows(schedule)]
    videos, prompts = {path for row in rows for path in row.videos}, {row.prompt for row in rows}
    work = cost.RemainingWork(steps, saves, len(data.rows) - data.train_count, len(videos), prompts)
    total = planner.estimate_cost(clip, work)
    if data.sample_prompts:
        settings = datasets.resolve_sample_settings(cfg, data.pretrained)
        sampling = cost.GenerationPlanner(data.pretrained, settings, planner.adapter_bytes)
        tiled = sampling.select_tiling(None, was_tiled=False)
        sampling.check_fit(tiled, suggest_options=False)
        sample_prompts = data.sample_prompts * (saves + (not state.step))
        total = total.add(sampling.estimate_cost(sample_prompts, tiled))
    console.log_info(str(total))
    if cfg.dry_run:  # A real run checks its videos' actual lengths, which may be shorter.
        planner.check_fit(clip)


def open_run[C: BaseConfig](plan: Plan[C], script: provenance.Script) -> Run[C]:
    """Check the videos, reject a changed model or changed data, and write config.json."""
    cfg, state, data = plan.cfg, plan.state, plan.data
    clip = data.pretrained.resolve_clip(cfg)
    has_work = not is_finished(cfg, state)
    check_memory = functools.cache(plan.planner.check_fit) if has_work else lambda _: None
    with migrations.explain_format_1_errors(cfg.out, state.step, state.code_hash):
        videos = datasets.probe_rows(data, data.list_used_rows(plan.schedule), clip, check_memory)
        if cfg.objective != "sft":
            check_distinct_videos(data, videos, state)
            datasets.check_labels(cfg, data, videos)
        digests = migrations.hash_init_lora(cfg.init_lora, state.settings)
        digests["model_digest"] = data.pretrained.digests
        if state.step:
            stored = migrations.migrate_model_digests(state.settings, data.pretrained)
            provenance.check_same_settings(cfg.out, stored, digests)
            steps = range(1, state.step + 1)
            versions = migrations.iterate_video_versions(videos, data.cache, clip)
            require(
                any(hash_steps(plan, version, steps) == state.data_hash for version in versions),
                f"--data differs from what {cfg.out} was trained on. Change --out.",
            )
            state = state._replace(data_hash=hash_steps(plan, videos, steps))
    if state.step:
        migrations.adopt_format_1_loras(cfg.out, state.step, read_checkpoint)
        numbered = get_numbered_path(cfg, state.step)
        if numbered.exists() and get_ledger(cfg).may_replace(numbered):
            write_latest_lora(cfg, numbered.read_bytes())  # A kill may have come between the two.
    settings, code = dataclasses.asdict(cfg) | digests, script.hash_definitions()
    if has_work:
        name = f"script-{provenance.hash_values(script.text)[:8]}.py"
        if distributed.is_main_process() and not (cfg.out / name).exists():
            storage.write_file(cfg.out / name, script.text)
        libraries = {library: importlib.metadata.version(library) for library in LIBRARIES}
        origin = {"versions": libraries, "script": name, "code": code}
        storage.write_record(cfg.out / RECORD, settings | origin)
    store = data.cache, provenance.hash_values(digests)
    planned = cfg, state, data, plan.schedule, plan.init, plan.planner
    return Run(*planned, videos, settings, provenance.hash_values(code), store)


def check_distinct_videos(data: Dataset, videos: RowVideos, state: State) -> None:
    """A video paired with its copy has no gradient but rounding noise. A resumed run only warns."""
    errors = [
        f"{data.rows[index].location}: {rejected.path.name} is a copy of {chosen.path.name}"
        for index, (chosen, rejected) in videos.items()
        if chosen.digest == rejected.digest
    ]
    if not state.step:
        raise_if_errors(errors, "some pairs have the same video twice. Remove them")
    elif errors:
        console.log_info(f"{len(errors):,} pairs have the same video twice, such as {errors[0]}.")


def hash_steps(plan: Plan[Any], videos: RowVideos, steps: range, digest: str = "") -> str:
    """Extend the hash of the earlier steps by everything that these steps' rows are made of."""

    @functools.cache
    def identify_row(index: int) -> tuple[object, ...]:
        contents = [(source.digest, source.clip) for source in videos[index]]
        prompt = plan.data.rows[index].prompt
        return provenance.hash_values(prompt, contents), *plan.data.fields[index].values()

    for step in steps:
        rows = [identify_row(index) for index in plan.schedule[step]]
        digest = provenance.hash_values(digest, provenance.hash_values(rows))
    return digest


def describe_optimizer(weights: Mapping[str, Tensor], optimizer: Optimizer) -> dict[str, object]:
    """Return the optimiser's name, and the names of the weights in each of its groups."""
    names = {id(weight): name for name, weight in weights.items()}
    groups = [[names.get(id(x)) for x in group["params"]] for group in optimizer.param_groups]
    message = "the optimiser has weights that are not the LoRA's, and a LoRA file cannot hold them."
    require(all(map(all, groups)), message)
    return {"name": type(optimizer).__name__, "groups": groups}


def load_checkpoint(run: Run[Any], weights: Mapping[str, Tensor], optimizer: Optimizer) -> None:
    """Restore the weights and the optimiser's state in place, unless the run is new."""
    layout = describe_optimizer(weights, optimizer)  # This fails now, and not at the first save.
    if not run.state.step:
        return
    console.log_info(f"Resuming after step {run.state.step}.")
    tensors = read_checkpoint(run.cfg.out)
    for name, weight in weights.items():
        weight.data.copy_(tensors[f"{name}/weight"])
    saved = migrations.migrate_optimizer_state(tensors, list(weights), optimizer)
    if saved is None:
        content = io.BytesIO(tensors["optimizer"].numpy().tobytes())
        saved = torch.load(content, map_location="cpu", weights_only=True)
    if saved["layout"] != layout:
        name = saved["layout"]["name"]
        console.log_info(f"The optimiser changed, so {name}'s state is not used.")
        return
    if run.state.code_hash != run.code_hash:  # Loading would undo an edit to its hyperparameters.
        saved["state"]["param_groups"] = optimizer.state_dict()["param_groups"]
    optimizer.load_state_dict(saved["state"])


def save_checkpoint(
    run: Run[Any], weights: Mapping[str, Tensor], optimizer: Optimizer, step: int
) -> None:
    """Atomically replace the checkpoint by the weights and the optimiser's state after `step`."""
    moments = [x for state in optimizer.state.values() for x in state.values()]
    checked = filter(torch.is_tensor, (*weights.values(), *moments))
    has_overflow = any(x.isfinite().logical_not().any() for x in checked)
    require(not has_overflow, f"the weights overflowed by step {step}. Lower --lr or --beta.")
    if distributed.is_main_process():
        tensors = {f"{name}/weight": weight for name, weight in weights.items()}
        # An optimiser's state can be any nest of tensors and numbers, so torch serialises it.
        state = {"layout": describe_optimizer(weights, optimizer), "state": optimizer.state_dict()}
        torch.save(state, buffer := io.BytesIO())
        tensors["optimizer"] = torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)
        steps = range(run.state.step + 1, step + 1)
        metadata = {"format": str(storage.FORMAT_VERSION), "step": str(step), "code": run.code_hash}
        metadata["seen"] = hash_steps(run, run.videos, steps, run.state.data_hash)
        storage.save_tensors(run.cfg.out / CHECKPOINT, tensors, metadata)


def get_ledger(cfg: BaseConfig) -> storage.OutputLedger:
    return storage.OutputLedger(cfg.out / storage.LEDGER_NAME)


def get_numbered_path(cfg: BaseConfig, step: int) -> Path:
    return cfg.out / f"lora-{step:06}.safetensors"


def get_lora_path(cfg: BaseConfig, step: int) -> Path:
    """Return lora.safetensors or, if the user has put another file there, the numbered LoRA."""
    latest, numbered = cfg.out / LATEST_LORA, get_numbered_path(cfg, step)
    return numbered if numbered.exists() and not get_ledger(cfg).may_replace(latest) else latest


def is_numbered_step(cfg: BaseConfig, step: int) -> bool:
    """Return whether a step is a multiple of --save-every, or is the last one."""
    return step % cfg.save_every == 0 or step == cfg.steps


def has_pending_export(cfg: BaseConfig, state: State) -> bool:
    """Return whether the checkpoint's step should have a numbered LoRA, and has none."""
    is_due = state.step > 0 and is_numbered_step(cfg, state.step)
    return is_due and not get_numbered_path(cfg, state.step).exists()


def get_samples_directory(cfg: BaseConfig, step: int) -> Path:
    return cfg.out / "samples" / f"step-{step:06}"


def is_finished(cfg: BaseConfig, state: State) -> bool:
    """Return whether the last step, its numbered LoRA and any --sample-prompts are complete."""
    samples_record = get_samples_directory(cfg, state.step) / generation.RECORD_NAME
    has_pending_samples = cfg.sample_prompts and not samples_record.exists()
    return state.step == cfg.steps and not (has_pending_samples or has_pending_export(cfg, state))


def export_lora(run: Run[Any], layers: model.LoraLayers, step: int) -> None:
    """Write the numbered LoRA if it is due, and then lora.safetensors."""
    if distributed.is_main_process():
        settings = {name: x for name, x in run.settings.items() if name not in MUTABLE_SETTINGS}
        metadata = lora.build_metadata(settings, step)
        content = lora.serialize_lora(model.extract_lora(layers, run.init), metadata)
        ledger = get_ledger(run.cfg)
        if is_numbered_step(run.cfg, step) or not ledger.may_replace(run.cfg.out / LATEST_LORA):
            ledger.write(get_numbered_path(run.cfg, step), content)
        write_latest_lora(run.cfg, content)
    distributed.barrier()


def write_latest_lora(cfg: BaseConfig, content: bytes) -> None:
    path, ledger = cfg.out / LATEST_LORA, get_ledger(cfg)
    if not ledger.may_replace(path, content):
        console.log_info(f"{path} was modified or not created by this run, so it is not replaced.")
    elif not (path.exists() and ledger.list_markers(path) and path.read_bytes() == content):
        ledger.write(path, content)


def report_result(cfg: BaseConfig, step: int) -> Path:
    """Log how to use the run's LoRA, and return its path."""
    path = get_lora_path(cfg, step)
    console.log_info(f"The LoRA is {path}\n{model.format_usage(cfg, path)}")
    return path


def has_elapsed(start: float, seconds: float) -> bool:
    """Compare time.monotonic() with `start`. Every process returns the main process's answer."""
    return distributed.all_gather_items([time.monotonic() - start > seconds])[0]


class SignalHandler(contextlib.ExitStack):
    """On SIGINT or SIGTERM, call `save` with the last finished step and raise KeyboardInterrupt.

    A full-size step outlasts the 30 seconds that torchrun and Slurm allow, so it is abandoned. A
    signal is deferred only from the optimiser's update until `finish_step`. Other processes than
    the main one always defer it, so that the main one is never left waiting for them.
    """

    def __init__(self, optimizer: Optimizer, save: Callable[[int], None]) -> None:
        super().__init__()
        self.optimizer = optimizer
        self.save = save
        self.finished_step = 0
        self.is_received = self.is_deferred = False

    def __enter__(self) -> Self:
        self.enter_context(self.optimizer.register_step_pre_hook(self.defer_signals))
        if threading.current_thread() is threading.main_thread():  # No other can set a handler.
            for number in signal.SIGINT, signal.SIGTERM:
                self.callback(signal.signal, number, signal.signal(number, self.handle_signal))
        self.push(self.handle_exit)
        return self

    def defer_signals(self, *_: object) -> None:
        self.is_deferred = True

    def handle_signal(self, *_: object) -> None:
        self.is_received = True
        if not self.is_deferred and distributed.is_main_process():
            self.defer_signals()  # torchrun repeats the signal, which must not interrupt the save.
            raise KeyboardInterrupt

    def finish_step(self, step: int) -> None:
        """Record that `step` is complete and logged. All processes stop if any got a signal."""
        self.finished_step = step
        self.is_deferred = False
        if any(distributed.all_gather_items([self.is_received])):
            raise KeyboardInterrupt

    def handle_exit(self, _: object, error: BaseException | None, __: object) -> None:
        # A signal can surface as another error, from the compiler or from a lost process.
        if error and (self.is_received or isinstance(error, KeyboardInterrupt)):
            self.defer_signals()
            if self.finished_step:
                self.save(self.finished_step)
            raise KeyboardInterrupt from None
