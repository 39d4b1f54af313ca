"""File I/O: atomic writes, logs, locks, the ledger of outputs, and checksummed tensors."""

__lazy_modules__ = ["filelock", "safetensors", "safetensors.torch", "torch"]

import contextlib
import errno
import json
import os
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from psdpo_kit.core import console, distributed, provenance
from psdpo_kit.core.errors import UserError, require

FORMAT_VERSION = 3  # Of every JSON record, checkpoint and LoRA header. See migrations.py.
MAX_TEXT_BYTES = 2**30
LEDGER_NAME = ".psdpo-wrote"
LOCK_NAME = ".psdpo-lock"
TEMPORARY_GLOB = f".psdpo-{'[0-9a-f]' * 32}.partial"
CHECKSUM_KEY = "checksum"


def write_file(path: Path, content: bytes | str, durable: bool = True) -> None:
    """Write atomically, by renaming a temporary file. If `durable`, fsync it first."""
    temporary = path.with_name(f".psdpo-{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        cause = console.describe_os_error(OSError(error.errno, error.strerror, str(path)))
        raise UserError(f"could not write {cause}") from error
    finally:
        with contextlib.suppress(OSError):  # It was renamed, or never created.
            temporary.unlink()


def remove_temporary_files(*directories: Path) -> None:
    """Delete the temporary files of killed write_file calls. The caller must hold the lock."""
    for directory in directories:
        for temporary in directory.glob(TEMPORARY_GLOB):
            temporary.unlink(missing_ok=True)


def select_writable_directory(preferred: Path, fallback: Path) -> Path:
    """Return `preferred` if it is writable or can be created, and otherwise `fallback`."""
    existing = next(filter(os.path.exists, [preferred, *preferred.absolute().parents]))
    if os.access(existing, os.W_OK | os.X_OK):
        return preferred
    console.log_info(f"{existing} is read-only. Using {fallback} instead of {preferred}.")
    return fallback


def read_text(path: Path) -> str:
    """Read a UTF-8 file, with or without a byte order mark, and reject any other encoding."""
    size = path.stat().st_size
    require(size <= MAX_TEXT_BYTES, f"{path} has {size:,} bytes. The limit for text is 1 GiB.")
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    hint = "If it is a list or a table, save it as UTF-8 (in Excel: CSV UTF-8)."
    require("\0" not in text, f"{path} is not UTF-8 text. {hint}")
    return text


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None


def write_json(path: Path, value: object) -> None:
    write_file(path, json.dumps(value, indent=2, ensure_ascii=False, default=str) + "\n")


def format_json_lines(records: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def append_log(log: Path, record: Mapping[str, Any]) -> None:
    try:
        with log.open("a", encoding="utf-8") as file:
            file.write(format_json_lines([record]))
    except OSError as error:  # A failed write has no filename.
        raise OSError(error.errno, error.strerror, str(log)) from error


def read_log(log: Path) -> list[dict[str, Any]]:
    """Read a log's valid records. A kill, a full disk or an editor may have corrupted a line."""
    records = []
    for line in log.read_bytes().split(b"\n")[:-1] if log.exists() else ():
        with contextlib.suppress(ValueError):
            records.append(json.loads(line))
    return [record for record in records if isinstance(record, dict)]


@contextlib.contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Lock a directory against other commands. The OS releases the lock of a killed process."""
    directory.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        if distributed.is_main_process():
            try:
                stack.enter_context(filelock.FileLock(directory / LOCK_NAME, blocking=False))
            except filelock.Timeout:
                raise UserError(f"another command is writing to {directory}.") from None
            except OSError as error:
                if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):  # filelock handles ENOSYS.
                    raise
                cause = f"The file system of {directory} does not support locks"
                console.log_info(f"{cause}. Run only one command at a time in that directory.")
            else:
                remove_temporary_files(directory, directory / "videos")
        distributed.barrier()
        yield


class OutputLedger:
    """Lets a command replace only the files that it wrote and that are unmodified since.

    The ledger is a directory with an empty marker file per output, named by two hashes: of the
    output's content, and of its name.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def get_marker_path(self, path: Path, digest: str) -> Path:
        return self.directory / f"wrote-{digest}-{provenance.hash_values(path.name)[:8]}"

    def list_markers(self, path: Path) -> set[Path]:
        """Return a file's markers. A file that predates the ledger has none."""
        return set(self.directory.glob(self.get_marker_path(path, "*").name))

    def may_replace(self, path: Path, content: bytes | None = None) -> bool:
        """Return whether a file is absent, is in the ledger, or already has the new `content`."""
        if not path.exists() or (content is not None and path.read_bytes() == content):
            return True
        return self.get_marker_path(path, provenance.hash_file(path)).exists()

    def check(self, *paths: Path, fix: str = "Move it, or change --out.") -> None:
        """Raise an error, before any work is done, if one of the files may not be replaced."""
        for path in paths:
            cause = f"Output file {path} was modified or not created by psdpo."
            require(self.may_replace(path), f"{cause} {fix}")

    def adopt(self, path: Path) -> None:
        """Record a file that this command is known to have written before it kept a ledger."""
        if distributed.is_main_process() and path.exists():
            write_file(self.get_marker_path(path, provenance.hash_file(path)), b"", durable=False)

    def write(self, path: Path, content: bytes | str) -> None:
        """Write a file from the main process. Its marker is written first, in case of a kill."""
        if distributed.is_main_process():
            content = content.encode() if isinstance(content, str) else content
            if not self.may_replace(path, content):
                self.check(path)
            marker = self.get_marker_path(path, provenance.hash_bytes(content))
            write_file(marker, b"")
            write_file(path, content)
            # An earlier version that the user restores later must not be replaced.
            for stale_marker in self.list_markers(path) - {marker}:
                stale_marker.unlink()


def compute_checksum(tensors: Mapping[str, Tensor]) -> int:
    checksum = 1  # Data that is all zeros must not match a checksum that was zeroed with it.
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, checksum)
    return checksum


def save_tensors(
    path: Path,
    tensors: Mapping[str, Tensor],
    metadata: dict[str, str] | None = None,
    durable: bool = True,
) -> None:
    stored = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    stored[CHECKSUM_KEY] = torch.tensor(compute_checksum(stored))
    write_file(path, safetensors.torch.save(stored, metadata), durable)


def load_tensors(path: Path) -> dict[str, Tensor] | None:
    """Return a file's tensors, or None if it is missing, or corrupt by any checksum it has."""
    try:
        tensors = safetensors.torch.load(path.read_bytes())
    except (OSError, SafetensorError):
        return None
    stored = tensors.pop(CHECKSUM_KEY, None)
    return tensors if stored is None or stored.item() == compute_checksum(tensors) else None


def read_tensor_metadata(path: Path) -> dict[str, str]:
    """Return a file's header metadata, which is empty if the file is missing or corrupt."""
    try:
        with safe_open(path, "pt") as file:
            return dict(file.metadata() or {})
    except (OSError, SafetensorError):
        return {}


def read_record(record: Path) -> dict[str, Any]:
    stored: dict[str, Any] = read_json(record)
    is_supported = isinstance(stored, dict) and stored.get("format") in range(1, FORMAT_VERSION + 1)
    require(is_supported, f"{record} is not in a format that this release reads.")
    return stored


def write_record(record: Path, settings: Mapping[str, Any]) -> None:
    distributed.barrier()  # Every rank has read the old record by now.
    if distributed.is_main_process():
        write_json(record, {"format": FORMAT_VERSION, **settings})
    distributed.barrier()
