"""Read what earlier releases stored. No other module knows an older format.

Format 1 is release 0.1.0, and format 2 is release 0.2.0. Both wrote `"format": 1` in JSON records.
"""

import contextlib
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from psdpo_kit import wan
from psdpo_kit.core import distributed, provenance, storage, video
from psdpo_kit.core.errors import UserError, require
from psdpo_kit.wan import lora

# Format 2 keyed results on hashes of its source, through ast.unparse. Early patch releases of
# Python 3.12 and 3.13 quote f-strings differently, so some of those hashes have two values.
FORMAT_2_READER = "6b74c9dd8f446edc3a69fd56d1b7d10c"


# Models, latents and generated videos -------------------------------------------------------------


def list_format_2_readers(reader_version: int) -> list[str]:
    """Return format 2's hash of the video reader, if it gave the frames that this version gives."""
    return [FORMAT_2_READER] if reader_version == 1 else []


def migrate_cache_entry(path: Path, old_paths: Iterable[Path]) -> None:
    """Move a cache entry from an earlier key to its current one."""
    for old_path in old_paths:
        with contextlib.suppress(FileNotFoundError):  # Another process may have moved it.
            if old_path.exists():
                path.parent.mkdir(exist_ok=True)
                old_path.replace(path)


def hash_model_format_1(directory: Path) -> str:
    """Format 1 identified a model by its configs and the first row of every tensor."""
    hasher = hashlib.sha256()
    for path in sorted(directory.glob("*.json")):
        hasher.update(path.read_bytes())
    for path in sorted(directory.glob("*.safetensors")):
        with safe_open(path, "pt") as weights:
            for name in weights.keys():  # noqa: SIM118
                tensor = weights.get_slice(name)
                row = tensor[:1] if len(tensor.get_shape()) > 1 else weights.get_tensor(name)
                hasher.update(name.encode() + row.float().numpy().tobytes())
    return hasher.hexdigest()[:32]


def migrate_model_digests(record: dict[str, Any], pretrained: wan.PretrainedWan) -> dict[str, Any]:
    """Return the record with the model's current hashes, if it has format 1's of the same model."""
    stored = record.get("model_digest")
    if not stored or stored == pretrained.digests or pretrained.single_files:
        return record
    expected = {part: hash_model_format_1(pretrained.directory / part) for part in stored}
    return record | {"model_digest": pretrained.digests} if stored == expected else record


def migrate_generation_record(record: dict[str, Any]) -> dict[str, Any]:
    """Add the settings that a generation.json predates, with the values that it ran with."""
    if record["format"] == storage.FORMAT_VERSION:
        return record
    added = {"shift": None, "tiled_vae": False, "lora_low_digest": None}
    return added | {"guidance_low": None, "guidance_reuse": 0.0} | record


def find_superseded_defaults(
    record: Mapping[str, Any], options: Mapping[str, object], pretrained: wan.PretrainedWan
) -> dict[str, Any]:
    """Return the earlier defaults that a directory began with, and that `options` leave unset."""
    defaults: dict[str, tuple] = {"negative_prompt": ("",)}
    if pretrained.boundary and record.get("guidance_low") is None:  # These were the 1.3B's.
        defaults |= {"sampling_steps": (50,), "guidance": (5, 6)}
        defaults |= {"shift": (None,), "guidance_low": (None,)}
    unset = record.keys() & {name for name in defaults if options[name] is None}
    return {name: record[name] for name in unset if record[name] in defaults[name]}


def adopt_format_1_manifests(ledger: storage.OutputLedger, contents: Mapping[Path, str]) -> None:
    """Format 1 had no ledger. A manifest counts as psdpo's if rewriting it loses no row."""
    for path, content in contents.items():
        is_unrecorded = path.exists() and not ledger.list_markers(path)
        new_lines = set(content.encode().splitlines())
        if is_unrecorded and new_lines.issuperset(path.read_bytes().splitlines()):
            ledger.adopt(path)


# Training runs ------------------------------------------------------------------------------------

FORMAT_2_TRAINER = "85311b781eef56944f87905481049405"  # The hash of its unedited psdpo_min.py.
FORMAT_1_SETTINGS = {"warmup_steps": 0, "sft_weight": 0.0, "shift": None, "val_share": 0.0}


def migrate_run_record(
    record: dict[str, Any], code: dict[str, str], is_unedited: bool
) -> dict[str, Any]:
    """Return a config.json in the current format. `code` hashes the script that is running."""
    if record["format"] == storage.FORMAT_VERSION:
        return record
    if "code" not in record:  # Format 1 recorded no code, and misread some --init-lora files.
        added = {"expert": None, "code": code, "init_from_export": bool(record["init_lora"])}
        return FORMAT_1_SETTINGS | added | record
    is_same = is_unedited and provenance.hash_values(record["code"]) == FORMAT_2_TRAINER
    difference = {} if is_same else {"an edit to this script or to that of release 0.2.0": ""}
    return record | {"code": code | difference}


def is_zeroed_checkpoint(tensors: Mapping[str, Tensor]) -> bool:
    """Format 1 has no checksum. But an A matrix starts random, and a step count is at least 1."""
    return not all(x.any() for k, x in tensors.items() if k.endswith(("A.weight/weight", "/step")))


def migrate_optimizer_state(
    tensors: Mapping[str, Tensor], names: list[str], optimizer: torch.optim.Optimizer
) -> dict[str, Any] | None:
    """Format 1 stores AdamW's three tensors beside each weight. Return None for later formats."""
    if "optimizer" in tensors:
        return None
    parts = "step", "exp_avg", "exp_avg_sq"
    state = dict(enumerate({x: tensors[f"{name}/{x}"].clone() for x in parts} for name in names))
    layout = {"name": "AdamW", "groups": [names]}
    return {"layout": layout, "state": optimizer.state_dict() | {"state": state}}


def adopt_format_1_demo(ledger: storage.OutputLedger, copies: Iterable[Path], gif: Path) -> None:
    """Format 1 had no ledger. The demo's files are recognised as copies from its trials."""
    for path in filter(Path.exists, copies):
        originals = map(provenance.hash_file, path.parent.glob(f"try-*/{path.name}"))
        if provenance.hash_file(path) in originals:
            ledger.adopt(path)
    if any(gif.parent.glob("try-*")) and not ledger.list_markers(gif):
        ledger.adopt(gif)
    distributed.barrier()


def matches_checkpoint(path: Path, checkpoint: Mapping[str, Tensor]) -> bool:
    """Return whether a LoRA file ends in the ranks that the checkpoint has trained."""
    a = next(x for name, x in checkpoint.items() if name.endswith("lora_A.weight/weight"))
    return any(torch.equal(x[-len(a) :], a) for x in (storage.load_tensors(path) or {}).values())


def adopt_format_1_loras(
    directory: Path, step: int, read_checkpoint: Callable[[Path], Mapping[str, Tensor]]
) -> None:
    """Format 1 has no ledger, so its LoRAs are recognised by the checkpoint's weights."""
    ledger = storage.OutputLedger(directory / storage.LEDGER_NAME)
    for path in directory / "lora.safetensors", directory / f"lora-{step:06}.safetensors":
        is_unrecorded = path.exists() and not ledger.list_markers(path)
        if is_unrecorded and matches_checkpoint(path, read_checkpoint(directory)):
            ledger.adopt(path)


def recover_init_lora(
    directory: Path,
    record: Mapping[str, Any],
    read_checkpoint: Callable[[Path], Mapping[str, Tensor]],
    pretrained: wan.PretrainedWan,
) -> lora.LoraStateDict:
    """Return --init-lora as format 1 read it, from one of its exports. Other runs get {}."""
    if not record["init_from_export"]:
        return {}
    checkpoint = read_checkpoint(directory)
    numbered = sorted(directory.glob("lora-??????.safetensors"), reverse=True)
    paths = list(filter(Path.exists, [*numbered, directory / "lora.safetensors"]))
    require(paths, f"{directory} needs one of its LoRA files to resume, and has none.")
    ledger = storage.OutputLedger(directory / storage.LEDGER_NAME)
    verified = (x for x in paths if ledger.may_replace(x) or matches_checkpoint(x, checkpoint))
    init = lora.load_lora(next(verified, paths[0]), pretrained)
    for name in filter(lambda name: f"{name}/weight" in checkpoint, list(init)):
        axis = int(".lora_B." in name)
        rank = init[name].shape[axis] - checkpoint[f"{name}/weight"].shape[axis]
        init[name] = init[name].narrow(axis, 0, rank)
    return {name: weight.contiguous() for name, weight in init.items() if weight.numel()}


def hash_init_lora(path: Path | None, record: Mapping[str, Any]) -> dict[str, object]:
    """Return config.json's entries for --init-lora. A run of format 1 keeps its plain hash."""
    from_export = record.get("init_from_export", False)
    digest = path and (provenance.hash_file if from_export else lora.hash_lora)(path)
    return {"init_lora_digest": digest, "init_from_export": from_export}


def iterate_video_versions(
    videos: dict[int, list[Any]], cache: Any, clip: video.ClipSpec
) -> Iterator[dict[int, list[Any]]]:
    """Yield a run's VideoSources, and then the same with the lengths that format 1 had cached."""

    def restore_length(source: Any) -> Any:
        key = provenance.hash_values("probe", source.digest, clip.frames, float(clip.fps))
        entry = cache.get(key)
        frames = source.clip.frames if entry is None else video.round_frame_count(int(entry[0]))
        return source._replace(clip=source.clip._replace(frames=frames))

    yield videos
    yield {index: list(map(restore_length, sources)) for index, sources in videos.items()}


@contextlib.contextmanager
def explain_format_1_errors(directory: Path, step: int, code_hash: str) -> Iterator[None]:
    """Say how to continue if a video that format 1 misread is now rejected."""
    try:
        yield
    except UserError as error:
        if not step or code_hash:
            raise
        raise UserError(
            f"{error}\nRelease 0.1.0 started {directory}, and misread some videos. If that is the "
            f"cause, continue in a new --out, with --init-lora {directory / 'lora.safetensors'}."
        ) from None


# Verdicts and semantic scores ---------------------------------------------------------------------

FORMAT_2_FRAME_READER = "9e63ae5c5ca90538cd4c2ef9a9128dff"
FORMAT_2_JUDGES = (  # The script, the local judge and the served judge.
    ("fe9877cc694df9f57fcd5a483af70527", "48c126a78c7794ed4387286c78f025df",
     "a2b699e5a759830b0c4fd1f0344864eb"),
    ("2178096cf2223efaf59c96d7efe51e6a", "9861ac8026d8345e3f36ef8703fa6c36",
     "9a3a047ae9cd76df006bbcc69b20f11c"),
)  # fmt: skip
FORMAT_2_ORACLE_MODELS = "a5a33450347a411e42b5ac6db4ee3449", "95ba9bb360005986960e270e9b0690ee"
FORMAT_2_SCORER_CODE = "f868995063c4ed99fb3785a9eaed7474", "f321b132fb63cc58eda165e01ce8102f"
FORMAT_2_DIALECTS: tuple[tuple[dict, str, int], ...] = (  # The first two ask for probabilities.
    ({"temperature": 0, "logprobs": True, "top_logprobs": 20}, "max_tokens", 0),
    ({"temperature": 0, "logprobs": True, "top_logprobs": 5}, "max_tokens", 0),
    ({"temperature": 0}, "max_tokens", 0),
    ({"temperature": 0}, "max_tokens", 4096),
    ({}, "max_completion_tokens", 4096),
)
# The hashes of today's code that gives format 2's results: the unedited script and the versions.
FORMAT_2_EQUIVALENT_CODE = {
    "ca0b49e7ce8078a5958b6be33ec12e37": "PCE",
    "22b68c86e78ee38c76dd10e6e599aa64": "semantic_score",
    "44573e329d24dee302d17901735968bb": "the oracles",
}


def adopt_format_1_outputs(ledger: storage.OutputLedger, paths: Iterable[Path]) -> None:
    """Format 1 marked the outputs of labelling by their contents alone, without their names."""
    for path in filter(Path.is_file, paths):
        if (ledger.directory / f"wrote-{provenance.hash_file(path)}").exists():
            ledger.adopt(path)
    distributed.barrier()


def list_format_2_identities(identity: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return format 2's identities for a task's, or none if its code may give other results."""
    if provenance.hash_values(identity["code"]) not in FORMAT_2_EQUIVALENT_CODE:
        return []
    settings = {name: value for name, value in identity.items() if name != "explain"}
    models = identity["models"]
    if "scorer" in identity:
        code = *FORMAT_2_SCORER_CODE, FORMAT_2_FRAME_READER
        scorer = models.get("--scorer", FORMAT_2_ORACLE_MODELS[1])
        return [settings | {"models": [scorer], "code": code}]
    identities = []
    for script, local_kit, server_kit in FORMAT_2_JUDGES:
        judges = [judge := models.get("--judge", FORMAT_2_ORACLE_MODELS[0])]
        if isinstance(judge, dict):
            server = identity["judge_url"], judge["name"], judge["root"]
            dialects = FORMAT_2_DIALECTS[: 2 if judge["has_probabilities"] else None]
            judges = [provenance.hash_values(*server, dialect) for dialect in dialects]
        depth = [models["--depth"]] if "--depth" in models else []
        code = script, server_kit if identity["judge_url"] else local_kit, FORMAT_2_FRAME_READER
        identities += [settings | {"models": [x, *depth], "code": code} for x in judges]
    return identities


def migrate_results(
    stored: Mapping[str, dict[str, Any]], task: str, identity: Mapping[str, Any]
) -> dict[str, dict[str, Any]]:
    """Return the journal's format 2 results that are valid for a task, by their rows' hashes."""
    digests = {provenance.hash_values(task, old) for old in list_format_2_identities(identity)}
    results = {key[:32]: result for key, result in stored.items() if key[32:] in digests}
    server = identity["models"].get("--judge")
    if isinstance(server, dict) and not server["has_probabilities"]:  # It took these as certain.
        return {k: x for k, x in results.items() if (x.get("level"), x.get("confidence")) != (2, 1)}
    return results


# Evaluation scores --------------------------------------------------------------------------------

# Format 2's hashes of its code, under the adapter and the version that give the same results.
FORMAT_2_ORACLES = "1aeda18797bbb47a137472b41b0e8e6b"
FORMAT_2_ADAPTERS = {
    ("vbench", 1): ["8acdcce53eb6e22a2f97ca4a168cdc2f", "028fe4239091608427130a1b95550dbd"],
    ("videophy", 1): ["433964b0105d6d7d961d1d32533da597"],
}
FORMAT_2_PHYGEN_STAGES = {  # The key is the hash of the unedited score_phygenbench.
    "d9f761a207042c15cd97d03b700c8cf6": ["175aa0185edbf042", "dd1bf1d59764161e"],
}


def migrate_scores(path: Path) -> dict[str, Any]:
    """Read a scores.json of any format."""
    record = storage.read_record(path)
    for section in record["scores"].values():
        if section["judge"].get("judge_digest") == FORMAT_2_ORACLES:
            section["judge"]["judge_digest"] = "1"
    return record


def adopt_format_1_scores(
    ledger: storage.OutputLedger, path: Path, record: Mapping[str, Any]
) -> None:
    """Format 1 had no ledger. Only later formats record `written_by` in a scores.json."""
    if record and not record.get("written_by"):
        ledger.adopt(path)
    distributed.barrier()


def migrate_scorer_results(
    directory: Path, judge: object, adapter: tuple[str, int], groups: object
) -> None:
    """Move format 2's results of the same official scorer to `directory`, their current key."""
    for code in FORMAT_2_ADAPTERS.get(adapter, []):
        old_directory = directory.with_name(provenance.hash_values((judge, code), groups)[:8])
        if old_directory.is_dir() and not directory.exists():
            old_directory.rename(directory)


def list_format_2_phygen_digests(judge_digests: Sequence[str], code: str) -> list[str]:
    """Return format 2's digests of a PhyGenBench judge, if `code` is the unedited stages' hash."""
    stages = FORMAT_2_PHYGEN_STAGES.get(code, [])
    return [provenance.hash_values(digest, stage) for digest in judge_digests for stage in stages]


# The output of format 2's `make lora` -------------------------------------------------------------


def read_format_2_defaults(out: Path, model: str) -> dict[str, Any]:
    """Return the recipe's Defaults with which format 2 began `out`, or nothing if it did not."""
    paths = "sft/config.json", "first/generation.json", "first/run/config.json"
    records = [storage.read_record(out / path) for path in paths if (out / path).exists()]
    if all(record["format"] == storage.FORMAT_VERSION for record in records):
        return {}
    names = "count", "sampling_steps", "steps", "batch_size", "beta", "lr"
    values = (36, 5, 25, 16, 50, 3e-3) if model == "miniwan" else (1250, 25, 750, 4, 1000, 4e-5)
    defaults: dict[str, Any] = dict(zip(names, values, strict=True)) | {"sft_weight": 0.2}
    for record in records:
        if record.get("objective") != "sft":
            defaults |= {name: record[name] for name in defaults if name in record}
    if rows := storage.read_log(out / "first/candidates.jsonl"):
        defaults |= {"count": len(rows), "candidates": len(rows[0]["videos"])}
    size = records[0]["height"], records[0]["width"]
    return {"candidates": 4} | defaults | {"size": size, "guidance_reuse": 0, "holdout_fraction": 0}
