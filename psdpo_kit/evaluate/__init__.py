"""What eval_min.py needs from the kit. Later releases keep these names and their signatures.

A metric is a dict from prompt to value, and is reported as the mean of its values.
"""

from psdpo_kit.core.console import handle_cli_errors, run_subcommand
from psdpo_kit.core.errors import require
from psdpo_kit.core.manifest import Record, Row
from psdpo_kit.core.provenance import Script
from psdpo_kit.core.stats import ConfidenceInterval, estimate_mean
from psdpo_kit.core.video import ClipSpec, read_video, sample_frame_indices
from psdpo_kit.evaluate.benchmarks import OfficialScorer, phygenbench, vbench, videophy
from psdpo_kit.evaluate.report import (
    ReportOptions,
    format_metrics,
    plot_curves,
    print_scores,
    write_report,
)
from psdpo_kit.evaluate.results import (
    EvaluationRun,
    JudgeRecord,
    Metrics,
    build_items,
    describe_judge,
    find_current_results,
    generate_items,
    hash_code,
    read_items,
)

BENCHMARKS = {"vbench": vbench, "videophy2": videophy, "phygenbench": phygenbench}

__all__ = [  # noqa: RUF022
    # A directory of videos: choosing its prompts, generating it, and storing its scores.
    "build_items", "read_items", "generate_items", "EvaluationRun", "JudgeRecord", "Metrics",
    "describe_judge",
    # The benchmarks. Each adapter has load_items and read_results. Those with an official scorer
    # also have check_scorer and score_run.
    "BENCHMARKS", "vbench", "videophy", "phygenbench", "OfficialScorer", "find_current_results",
    # Intervals and reports.
    "ConfidenceInterval", "estimate_mean", "format_metrics", "print_scores", "ReportOptions",
    "write_report", "plot_curves",
    # Manifest rows and their videos.
    "Record", "Row", "ClipSpec", "read_video", "sample_frame_indices",
    # The command line, and the identity of the script's code.
    "handle_cli_errors", "require", "run_subcommand", "Script", "hash_code",
]  # fmt: skip
