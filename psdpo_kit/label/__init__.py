"""The kit's interface for pce_min.py. Copies of that script can rely on the names in `__all__`."""

from psdpo_kit.core.console import handle_cli_errors, run_subcommand
from psdpo_kit.core.errors import UserError
from psdpo_kit.core.manifest import (
    WINNER_VALUES,
    Record,
    VideoDirectory,
    WinnerValues,
    read_prompts,
)
from psdpo_kit.core.provenance import Script
from psdpo_kit.core.video import ClipSpec, sample_frame_indices
from psdpo_kit.label.journal import Journal, open_journal
from psdpo_kit.label.judges import (
    Answer,
    Judge,
    NoAnswerError,
    Part,
    RewardFunction,
    SampledFrames,
    VisionLanguageModel,
)
from psdpo_kit.label.labeller import ClipOptions, JudgeConfig, Labeller, Method, ScorerConfig
from psdpo_kit.label.models import Scorer, load_depth_model, load_flow_model
from psdpo_kit.label.pairs import (
    DataSource,
    format_verdict,
    judge_pair,
    label_pairs,
    print_agreement,
    score_pairs,
)
from psdpo_kit.label.review import write_review_page
from psdpo_kit.label.wisa import write_wisa_manifest
from psdpo_kit.wan.generation import draw_prompts, generate_candidates
from psdpo_kit.wan.sampling import GenerationConfig

__all__ = [  # noqa: RUF022
    # Options.
    "ClipOptions", "DataSource", "GenerationConfig", "JudgeConfig", "ScorerConfig",
    "VideoDirectory", "WinnerValues", "WINNER_VALUES",
    # Judges and models.
    "Judge", "RewardFunction", "VisionLanguageModel", "Answer", "Part", "SampledFrames", "Scorer",
    "load_depth_model", "load_flow_model", "ClipSpec", "sample_frame_indices",
    # Running a method over rows, with reuse.
    "Method", "Labeller", "Journal", "open_journal", "Record", "Script",
    # Commands.
    "read_prompts", "draw_prompts", "generate_candidates", "label_pairs", "score_pairs",
    "judge_pair", "format_verdict", "print_agreement", "write_review_page", "write_wisa_manifest",
    "UserError", "NoAnswerError", "handle_cli_errors", "run_subcommand",
]  # fmt: skip
