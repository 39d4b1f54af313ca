"""Read each benchmark's prompts, and run its official scorer, from the user's copy of it.

A benchmark's prompts become items. An item has the benchmark's "prompt", the "text" to generate
from, the file "names" of its videos, and a "group" list of the categories that it counts towards.
"""

import os
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from psdpo_kit.core import console, distributed, hub, provenance
from psdpo_kit.core.errors import UserError, require
from psdpo_kit.core.manifest import Record

# An interpreter prints its version, and the directories that name its packages and their versions.
PRINT_ENVIRONMENT = """
import os, sys
names = [name for path in sys.path if os.path.isdir(path) for name in os.listdir(path)]
print(sys.version, sorted(name for name in names if name.endswith(("-info", ".egg", ".egg-link"))))
"""


def find_file(source: Path | None, name: str) -> Path:
    """Return the file with this name that is nearest to the top of --source."""
    if source is None:
        raise UserError(f"--source must name your copy of the benchmark, which holds {name}.")
    matches = [source] if source.is_file() and source.name == name else list(source.rglob(name))
    require(matches, f"{source} holds no {name}.")
    return min(matches, key=lambda path: (len(path.parts), path)).absolute()


def list_code_files(directory: Path) -> list[Path]:
    """List the code and the YAML settings under a directory, except in virtual environments."""
    paths = []
    for parent, subdirectories, names in os.walk(directory):
        if "pyvenv.cfg" in names or "conda-meta" in subdirectories:
            subdirectories.clear()
        else:
            paths += [Path(parent, name) for name in names if name.endswith((".py", ".yaml"))]
    return paths


def hash_contents(root: Path, paths: list[Path]) -> str:
    """Hash files by their bytes and their paths relative to `root`."""
    hashes = {p.relative_to(root).as_posix(): hub.hash_weights(p) for p in paths if p.is_file()}
    return provenance.hash_values(hashes)


def list_pending(results: dict[str, Path], unit: str) -> list[str]:
    """Return the names of the results that have no file yet, and log how many are reused."""
    if reused := [path for path in results.values() if path.exists()]:
        hint = f"Delete {reused[0].parent} to redo them."
        console.log_info(f"Reused the results of {len(reused)} of {len(results)} {unit}. {hint}")
    return [name for name, path in results.items() if path not in reused]


@dataclass(frozen=True)
class OfficialScorer:
    """Where VBench's or VideoPhy-2's official scorer is installed."""

    source: Path | None = None  # A checkout of VBench or of videophy, which holds the scorer.
    python: Path | None = None  # The Python interpreter of that checkout's environment.
    rater: Path | None = None  # A download of videophysics/videophy_2_auto, for VideoPhy-2.
    check: bool = False  # Only test that the scorer runs, on the first two videos that exist.

    def check_options(self, benchmark: str | None, against: Path | None) -> None:
        """Refuse options that do not suit the benchmark that is being scored."""
        is_official = benchmark in ("vbench", "videophy2")
        require(is_official or not self.check, "--check needs a run of vbench or videophy2.")
        message = "the official scorers run in one process. Do not use torchrun."
        require(not is_official or distributed.WORLD_SIZE == 1, message)
        if not is_official and (self.source or self.python or self.rater):
            options = "--source, --python and --rater"
            require(not against, f"--against does not run an official scorer, so drop {options}.")
            console.log_info(f"This run has no official scorer, so {options} are unused.")

    def find_interpreter(self) -> Path:
        if not (path := self.python and shutil.which(self.python)):
            raise UserError("--python must name the interpreter of the scorer's environment.")
        return Path(path).absolute()

    def hash_installation(self, root: Path, code_files: list[Path]) -> Record:
        """Identify the scorer by its code, which is under `root`, and by its environment."""
        interpreter = self.find_interpreter()
        result = subprocess.run([interpreter, "-c", PRINT_ENVIRONMENT], stdout=subprocess.PIPE)
        require(result.returncode == 0, f"--python={self.python} does not run Python code.")
        environment = provenance.hash_values(provenance.hash_file(interpreter), result.stdout)
        return {"source_digest": hash_contents(root, code_files), "python_digest": environment}

    def run_script(
        self, script: Path, cwd: Path, *arguments: object, launcher: Sequence[str] = ()
    ) -> None:
        """Run one of the scorer's scripts. Its output goes to the terminal."""
        command = [self.find_interpreter(), *launcher, script, *arguments]
        status = subprocess.run([*map(str, command)], cwd=cwd).returncode
        require(status == 0, f"{script.name} failed with status {status}. Its output is above.")
