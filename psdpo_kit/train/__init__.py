"""What psdpo_min.py, and any copy of it, imports. Later releases keep the names in `__all__`.

docs/editing.md describes them. Each function's docstring gives its contract.
"""

from psdpo_kit.core.console import handle_cli_errors
from psdpo_kit.core.devices import DeviceName
from psdpo_kit.core.distributed import RANK, shard_items
from psdpo_kit.core.errors import UserError
from psdpo_kit.core.manifest import Row
from psdpo_kit.core.provenance import Script, derive_seed
from psdpo_kit.train.checkpointing import (
    ReferenceStore,
    Run,
    SignalHandler,
    State,
    export_lora,
    get_lora_path,
    has_elapsed,
    has_pending_export,
    is_finished,
    is_numbered_step,
    load_checkpoint,
    lock_run,
    open_run,
    plan_run,
    read_state,
    report_result,
    save_checkpoint,
)
from psdpo_kit.train.config import BaseConfig, parse_config
from psdpo_kit.train.data import (
    EncodedDataset,
    Schedule,
    collate,
    encode_dataset,
    read_dataset,
    resolve_clip,
    to_device,
)
from psdpo_kit.train.metrics import (
    MetricLogger,
    all_reduce_gradients,
    average_metrics,
    check_divergence,
    load_probe_batches,
    load_validation_batches,
    log_summary,
    suspects_divergence,
)
from psdpo_kit.train.model import add_loras, inspect_lora, scale_lora, write_merged_transformer
from psdpo_kit.wan import DEFAULT_MODEL, DTYPES, pad_text

__all__ = [  # noqa: RUF022
    # Settings and the command line
    "BaseConfig", "parse_config", "handle_cli_errors", "UserError", "Script", "DeviceName",
    "DEFAULT_MODEL", "DTYPES",
    # Data
    "Row", "read_dataset", "resolve_clip", "Schedule", "encode_dataset", "EncodedDataset",
    "collate", "to_device", "pad_text", "derive_seed",
    # LoRAs
    "add_loras", "scale_lora", "inspect_lora", "write_merged_transformer",
    # Several processes
    "RANK", "shard_items", "all_reduce_gradients", "average_metrics", "has_elapsed",
    # Resuming and saving
    "lock_run", "read_state", "State", "plan_run", "open_run", "Run", "ReferenceStore",
    "load_checkpoint", "save_checkpoint", "export_lora", "is_numbered_step", "has_pending_export",
    "is_finished", "get_lora_path", "report_result", "SignalHandler",
    # Monitoring
    "log_summary", "MetricLogger", "load_validation_batches", "load_probe_batches",
    "suspects_divergence", "check_divergence",
]  # fmt: skip
