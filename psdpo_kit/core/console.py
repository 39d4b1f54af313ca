"""The command line's shared parts: argument checks, log messages, progress bars and error exits."""

import contextlib
import errno
import functools
import io
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import tyro
from tqdm import tqdm

from psdpo_kit.core import distributed
from psdpo_kit.core.errors import UserError, require

VERSION = "0.3.0"
KIT_DIRECTORY = Path(__file__).parent.parent
STDLIB_DIRECTORY = sysconfig.get_path("stdlib")
LOG_INTERVAL = 60  # Seconds between the updates of a progress bar that is written to a file.
PROGRESS_BAR_CLASS: ContextVar[type[tqdm]] = ContextVar("progress_bar_class", default=tqdm)


def log_info(message: str) -> None:
    """Print a message from the main process only."""
    if distributed.is_main_process() and sys.stderr.isatty():
        tqdm.write(message)  # This redraws any progress bar below the message.
    elif distributed.is_main_process():
        print(message, flush=True)


def get_progress_options(delay: float = 0) -> dict[str, Any]:
    """Return tqdm's options. In a log file, a bar appears only after LOG_INTERVAL seconds."""
    interval = 1 if sys.stderr.isatty() else LOG_INTERVAL
    return {
        "disable": not distributed.is_main_process(),
        "delay": delay if sys.stderr.isatty() else LOG_INTERVAL,
        "mininterval": interval,
        "maxinterval": 10 * interval,
        "dynamic_ncols": True,
    }


def create_progress_bar(
    items: Iterable | None, label: str, total: int, delay: float = 0, **options: Any
) -> tqdm:
    return PROGRESS_BAR_CLASS.get()(items, label, total, **get_progress_options(delay), **options)


def is_library_file(file: str) -> bool:
    """Return whether a source file belongs to Python or to an installed package."""
    is_stdlib = file.startswith("<frozen") or Path(file).is_relative_to(STDLIB_DIRECTORY)
    return is_stdlib or not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def is_raised_in_kit(error: BaseException) -> bool:
    """Return whether the innermost non-library stack frame is in the kit, and not in a script."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if Path(frame.filename).is_relative_to(KIT_DIRECTORY):
            return True
        if not is_library_file(frame.filename):
            return False
    return False


def describe_os_error(error: OSError) -> str:
    """Return the file name and the cause, without the errno."""
    message = ": ".join(str(part) for part in (error.filename, error.strerror or error) if part)
    is_disk_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    return f"{message}." + (" Free some disk space, and rerun the command." if is_disk_full else "")


@contextlib.contextmanager
def handle_cli_errors(memory_hint: str) -> Iterator[None]:
    """Exit with a one-line message on invalid input. A bug, also in a script, keeps its traceback.

    `memory_hint` names the options that reduce the command's memory use.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # The terminal's encoding may lack Δ and τ.
        sys.stdout.reconfigure(errors="replace")
    distributed.warn_if_world_size_ignored()
    try:
        yield
    except UserError as error:
        raise SystemExit(f"error: {error}") from None
    except OSError as error:
        if is_raised_in_kit(error):
            raise SystemExit(f"error: {describe_os_error(error)}") from None
        raise
    except KeyboardInterrupt:
        raise SystemExit("Stopped. Run the same command to resume from its last save.") from None
    except (MemoryError, RuntimeError) as error:
        from torch import OutOfMemoryError  # CUDA raises this. MPS and the CPU raise RuntimeError.

        is_out_of_memory = any(text in str(error) for text in ("out of memory", "allocate memory"))
        if is_out_of_memory or isinstance(error, MemoryError | OutOfMemoryError):
            raise SystemExit(f"error: out of memory. {memory_hint}") from None
        raise
    distributed.destroy_process_group()


def handle_version_option(args: Sequence[str] | None) -> None:
    """Print the version and exit if --version is in `args`, which defaults to sys.argv."""
    if "--version" in (sys.argv[1:] if args is None else args):
        print(f"psdpo {VERSION}")
        raise SystemExit(0)


def check_repeated_options(args: Sequence[str] | None) -> None:
    """Reject a repetition of the options that users expect to accumulate. tyro keeps the last."""
    words = sys.argv[1:] if args is None else args
    names = [word.partition("=")[0].replace("_", "-") for word in words]
    for name in "--lora", "--lora-low", "--init-lora":
        require(names.count(name) < 2, f"{name} is given more than once, and takes only one LoRA.")
    require(names.count("--columns") < 2, "give --columns once, with all of its names after it.")


def run_subcommand(commands: dict[str, Callable], args: Sequence[str] | None) -> None:
    """Parse the command line, and then call the selected function.

    tyro could call it too, but would report any ValueError inside it as an invalid option.
    """

    def defer_call(function: Callable) -> Callable:
        return functools.wraps(function)(lambda *a, **k: functools.partial(function, *a, **k))

    handle_version_option(args)
    check_repeated_options(args)
    subcommands = {name: defer_call(function) for name, function in commands.items()}
    description = f"psdpo {VERSION}. Each subcommand has its own --help."
    tyro.extras.subcommand_cli_from_dict(subcommands, args=args, description=description)()
