"""The whole method on miniwan: generate candidates, label them, train, and compare."""

import dataclasses
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from miniwan import animation, scoring, world
from psdpo_kit import migrations, wan
from psdpo_kit.core import console, devices, distributed, provenance, stats, storage
from psdpo_kit.core.errors import get_command_name, require
from psdpo_kit.label import ClipOptions, JudgeConfig, ScorerConfig
from psdpo_kit.train.checkpointing import CHECKPOINT, LATEST_LORA, RECORD, TRAIN_LOG
from psdpo_kit.train.config import BaseConfig, check_config
from psdpo_kit.wan import lora
from psdpo_kit.wan.sampling import AcceleratorFactory, GenerationConfig

PROMPT_COUNT = 96
CANDIDATES = 4  # Four videos give up to six pairs.
HELD_OUT = world.TEST_PROMPTS[:48]
COPIED_FILES = LATEST_LORA, TRAIN_LOG, RECORD
GIF = "before_after.gif"
GIF_CLIPS = 6
# The control is the best untrained setting at the demo's diversity, from docs/results.md.
CONTROL_NOISE = 0.85
CONTROL_GUIDANCE = 4.0


class LabellingScript(Protocol):
    """The commands of pce_min.py that the demo runs."""

    def generate(
        self, prompts: Path, out: Path, sampling: GenerationConfig, candidates: int, /
    ) -> object: ...

    def label(
        self, data: Path, out: Path, judge: JudgeConfig, scorer: ScorerConfig, clip: ClipOptions, /
    ) -> object: ...


def make_pairs(
    pce: LabellingScript,
    sampling: GenerationConfig,
    prompts: Sequence[str],
    candidate_count: int,
    directory: Path,
) -> Path:
    """Generate and label candidates for the prompts, and return the pairs' manifest."""
    storage.write_file(directory / "prompts.txt", "\n".join(prompts))
    pce.generate(directory / "prompts.txt", directory, sampling, candidate_count)
    oracles = JudgeConfig(judge="miniwan"), ScorerConfig(scorer="miniwan")
    pairs = directory / "pairs.jsonl"
    pce.label(directory / "candidates.jsonl", pairs, *oracles, ClipOptions(device=sampling.device))
    return pairs


def open_ledger(out: Path) -> storage.OutputLedger:
    """Reject a directory in which the demo would replace anything but a copy from its trials."""
    ledger = storage.OutputLedger(out / ".demo-wrote")
    migrations.adopt_format_1_demo(ledger, [out / name for name in COPIED_FILES], out / GIF)
    ledger.check(*(out / x for x in (*COPIED_FILES, GIF)), fix="Pass --data, or change --out.")
    return ledger


def run_demo[C: BaseConfig](
    cfg: C,
    train: Callable[[C], Path],
    script: provenance.Script,
    pce: LabellingScript,
    load_accelerator: AcceleratorFactory,
) -> None:
    """Train in a subdirectory for this config and script, and copy the result to cfg.out."""
    pretrained = wan.PretrainedWan(cfg.model)
    is_native = pretrained.resolve_clip(cfg) == (world.FRAMES, world.SIZE, world.SIZE, world.FPS)
    require(is_native, "the demo runs miniwan at its default size. For anything else, pass --data.")
    require(cfg.objective != "sft", "the demo trains on pairs. For SFT, pass --data clips.jsonl.")
    require(not cfg.dry_run, "--dry-run needs --data. The demo takes about two minutes on a CPU.")
    require(not (cfg.out / CHECKPOINT).exists(), f"{cfg.out} holds a training run. Change --out.")
    require(not cfg.transformer and not cfg.expert, "--transformer and --expert need --data.")
    check_config(cfg)
    ledger = open_ledger(cfg.out)
    base = GenerationConfig(cfg.model, cfg.init_lora, cfg.seed, fast=cfg.fast, device=cfg.device)
    origin = pretrained.digests, cfg.init_lora and lora.hash_lora(cfg.init_lora), cfg.seed
    candidates = cfg.out / f"candidates-{provenance.hash_values(origin)[:8]}"
    devices.select_device(cfg.device)

    with storage.lock_directory(cfg.out):
        console.log_info(f"1/3  Generating and labelling {CANDIDATES} x {PROMPT_COUNT} videos")
        pairs = make_pairs(pce, base, world.TRAIN_PROMPTS[:PROMPT_COUNT], CANDIDATES, candidates)
        console.log_info("\n2/3  Training")
        identity = dataclasses.asdict(cfg), provenance.hash_file(pairs), script.hash_definitions()
        trial = cfg.out / f"try-{provenance.hash_values(identity)[:8]}"
        trained = train(dataclasses.replace(cfg, data=pairs, out=trial))
        if distributed.is_main_process():
            for name in COPIED_FILES:
                ledger.write(cfg.out / name, (trial / name).read_bytes())
            compare_models(base, trained, cfg.out / GIF, ledger, load_accelerator)


def compare_models(
    base: GenerationConfig,
    trained: Path,
    gif: Path,
    ledger: storage.OutputLedger,
    load_accelerator: AcceleratorFactory,
) -> None:
    """Log the scores of the base model, the control and the trained model, and animate them."""
    total = scoring.VIDEOS_PER_PROMPT * len(HELD_OUT)
    console.log_info(f"\n3/3  Generating {total} videos of held-out prompts with each model")
    models = {
        "before": (base, 1.0),
        "control": (dataclasses.replace(base, guidance=CONTROL_GUIDANCE), CONTROL_NOISE),
        "after": (dataclasses.replace(base, lora=trained), 1.0),
    }
    clips = {
        name: scoring.sample_clips(config, HELD_OUT, load_accelerator, noise_scale)
        for name, (config, noise_scale) in models.items()
    }
    indices = random.Random(base.seed).sample(range(total), GIF_CLIPS)
    prompts = [HELD_OUT[index // scoring.VIDEOS_PER_PROMPT] for index in indices]
    rows = {name: clips[name][indices] for name in ("before", "after")}
    ledger.write(gif, animation.render_gif(prompts, rows))

    console.log_info(f"\n{'':9}{'physically plausible':24}{'semantics':24}diversity  motion")
    results = {name: scoring.score_clips(videos, HELD_OUT) for name, videos in clips.items()}
    for name, scores in results.items():
        physics, semantics = map(stats.estimate_mean, (scores.physics, scores.semantics))
        spread = f"{scores.diversity:<11.2f}{scores.motion.mean():.2f}"
        console.log_info(f"{name:9}{physics:.3f}    {semantics:.3f}    {spread}")
    console.log_info("")
    for name in "before", "control":
        physics = stats.estimate_mean(results["after"].physics - results[name].physics)
        semantics = stats.estimate_mean(results["after"].semantics - results[name].semantics)
        console.log_info(f"Over {name}: plausible {physics:+.3f}, semantics {semantics:+.3f}")
    console.log_info(
        "\nBrackets are 95% intervals over prompts. The control is the untrained model, with its\n"
        f"initial noise scaled by {CONTROL_NOISE} and guidance {CONTROL_GUIDANCE:g}. "
        f"See {gif}.\nTo estimate the cost of training the real Wan on your pairs:\n"
        f"    {get_command_name('psdpo_min')} --data pairs.jsonl --fast --dry-run"
    )
