"""Download and hash pretrained models, named by a hub id, a local directory or "miniwan"."""

__lazy_modules__ = ["huggingface_hub", "huggingface_hub.errors", "safetensors"]

import contextlib
import re
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from safetensors import SafetensorError, safe_open

from psdpo_kit.core import distributed, provenance, storage
from psdpo_kit.core.errors import UserError, require

BUILT_IN = {"miniwan": Path(__file__).parents[2] / "miniwan/model"}
# Options for every transformers model. On a GPU, it would download kernels from the hub by default.
NO_REMOTE_CODE = {"use_safetensors": True, "trust_remote_code": False, "use_kernels": False}
MODEL_FILES = ["*.json", "*.safetensors", "*.model", "*.txt", "*.jinja"]
MIN_CACHED_BYTES = 2**26  # The hash of a smaller file is not worth caching.


def find_local_directory(name: str) -> Path | None:
    directory = BUILT_IN.get(name, Path(name))
    return directory if directory.is_dir() else None


def download_model(name: str, patterns: list[str], revision: str | None = None) -> Path:
    """Return the model's directory. From a hub repository, download the files that match."""
    if directory := find_local_directory(name):
        return directory
    require(not Path(name).exists(), f"{name} is a file, but a model is a directory or a hub id.")
    require(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name), f"no such directory: {name}.")
    try:
        path = huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=patterns)
    except GatedRepoError:
        raise UserError(f"{name} is gated. Accept its terms, and run `hf auth login`.") from None
    except RepositoryNotFoundError:
        cause = f"{name} is neither a local directory nor a hub repository"
        raise UserError(f"{cause}. If it is private, run `hf auth login`.") from None
    except Exception as error:  # The hub raises its own errors, httpx's, Xet's and OSError.
        root = error.__cause__ or error  # An outage is the cause of a "not in the cache" error.
        cause = f"{type(root).__name__}: {' '.join(str(root).split())[:300].rstrip('.')}"
        raise UserError(f"could not download {name} ({cause}). A rerun resumes it.") from None
    return Path(path)


def hash_weights(path: Path) -> str:
    """Return a file's hash. A large file is read once, and again only if it has been modified."""
    # In the hub's cache, a large file links to blobs/<SHA-256>. That can link on to the shared
    # store's blobs/<2 hex>/<Xet hash>, whose name is another hash, so each link is checked in turn.
    target, stat = path, path.stat()  # This raises an error for a dangling link or a loop.
    while target.is_symlink():
        target = target.parent / target.readlink()
        if target.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", target.name):
            return target.name[:32]
    if stat.st_size < MIN_CACHED_BYTES:
        return provenance.hash_file(path)
    # Any write changes the ctime, which a program cannot reset as it can the mtime.
    key = path.resolve(), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    cache_file = Path(constants.HF_ASSETS_CACHE, "psdpo", provenance.hash_values(key))
    if cache_file.exists():
        return cache_file.read_text()
    digest = provenance.hash_file(path)
    with contextlib.suppress(UserError):  # With a read-only home, it is hashed each time.
        storage.write_file(cache_file, digest)
    return digest


def check_safetensors(path: Path) -> None:
    try:
        with safe_open(path, "pt"):
            pass
    except SafetensorError as error:
        raise UserError(f"{path} is corrupt ({error}). Download it again.") from None


def hash_model_directory(directory: Path) -> str:
    """Identify a model by every byte of its weights, its configs and its tokenizer."""
    paths = sorted(path for pattern in MODEL_FILES for path in directory.glob(pattern))
    for path in directory.glob("*.safetensors"):
        check_safetensors(path)
    digests = distributed.prefetch_map(hash_weights, paths, distributed.get_worker_count())
    return provenance.hash_values(dict(zip((path.name for path in paths), digests, strict=True)))


def hash_model(name: str) -> str:
    """Identify a local or a hub model by its content. A hub model is downloaded if necessary."""
    return hash_model_directory(download_model(name, MODEL_FILES))
