"""Errors that the user can fix, and the command and option names that their messages quote."""

__lazy_modules__ = ["safetensors"]

import contextlib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from safetensors import SafetensorError

INSTALLED_COMMANDS = {
    "psdpo_min": "psdpo-train",
    "pce_min": "psdpo-pce",
    "eval_min": "psdpo-eval",
    "recipe_min": "psdpo-recipe",
}


class UserError(Exception):
    """The input is invalid. A command prints the message, which names the cause and the fix."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def raise_if_errors(errors: Sequence[str], heading: str, max_listed: int = 200) -> None:
    """Raise one UserError that lists the first `max_listed` errors, if there are any."""
    remainder = [f"and {len(errors) - max_listed:,} more"] if len(errors) > max_listed else []
    require(not errors, "\n  ".join([f"{heading}:", *errors[:max_listed], *remainder]))


@contextlib.contextmanager
def handle_load_errors(name: str) -> Iterator[None]:
    """Convert a failure to load a pretrained model to a UserError that names the model."""
    try:
        yield
    except (OSError, ValueError, ImportError, KeyError, SafetensorError) as error:
        raise UserError(f"could not load {name}: {' '.join(str(error).split())[:300]}") from None


def get_command_name(script: str) -> str:
    """Return the command that runs a script: its entry point, or `python NAME.py` in a checkout."""
    is_installed = Path(sys.argv[0]).stem in INSTALLED_COMMANDS.values()
    return INSTALLED_COMMANDS[script] if is_installed else f"python {script}.py"


def format_option(setting: str) -> str:
    """Return a setting's name as a command-line option."""
    return "--" + setting.replace("_", "-")
