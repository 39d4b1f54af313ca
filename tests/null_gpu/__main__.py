"""`make gpu-dry`: the real commands at full size, and then most of gpu-check, on the null GPU."""

import subprocess
import sys
import tempfile
from pathlib import Path

import tyro

import null_gpu
from experiments import full_size, gpu_check


def run_cases(cases, work_directory):
    """Print a table of the peaks, and return the number of cases that failed."""
    print(f"| Job | GPU | Peak of each stage, GiB | Estimate | Host RAM |\n{'| --- ' * 5}|")
    failures = 0
    for name, case in cases.items():
        environment = null_gpu.environment(
            work_directory / "mock", case.gpu_size, kernels=case.builds_kernels
        )
        result = full_size.run_in_subprocess(name, work_directory, environment)
        failures += "failed" in result
        print(f"| {name} | {case.gpu_size} GB | {full_size.format_summary(result)} |", flush=True)
    return failures


def rehearse_gpu_check(parts, work_directory):
    """Run gpu-check with its asserts compiled away, so that every line runs without values."""
    environment = null_gpu.environment(work_directory / "mock", 80)
    environment |= {"PYTHONOPTIMIZE": "1", "PYTEST_ADDOPTS": "--assert=plain -p no:cacheprovider"}
    environment |= {"PYTHONPYCACHEPREFIX": str(work_directory / "bytecode")}
    command = [
        sys.executable,
        "-m",
        "experiments.gpu_check",
        *parts,
        "--out",
        work_directory / "gpu-check",
    ]
    return subprocess.run(command, env=environment).returncode


def main(only: tyro.conf.Positional[tuple[str, ...]] = ()):
    """Run everything, or only the jobs and the parts of gpu-check whose names hold these words."""
    if reason := null_gpu.get_unavailable_reason():
        sys.exit(f"error: {reason}.")

    def is_chosen(name):
        return all(word in name.split() for word in only)

    cases = {name: case for name, case in full_size.CASES.items() if is_chosen(name)}
    # Labelling and the demo branch on values, and text generation would never end.
    parts = [part for part in gpu_check.PARTS if part not in ("labelling", "demo")]
    parts = [part for part in parts if is_chosen(f"gpu-check {part}")]
    if not cases and not parts:
        sys.exit(f"error: no job's name holds {' and '.join(only)}.")
    with tempfile.TemporaryDirectory() as work_directory:
        failures = run_cases(cases, Path(work_directory)) if cases else 0
        failures += rehearse_gpu_check(parts, Path(work_directory)) if parts else 0
    print("These figures are from a mock. Peaks are lower bounds, and times mean nothing.")
    sys.exit(bool(failures))


tyro.cli(main)
