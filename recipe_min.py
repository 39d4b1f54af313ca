"""From prompts to an evaluated LoRA: the other three scripts in rounds, on every GPU.

    python recipe_min.py --model miniwan --out runs/rehearsal  # A few minutes on a CPU.
    python recipe_min.py --out runs/wan --dry-run
    python recipe_min.py --out runs/dpo --prompts prompts.txt --train.objective dpo

A round samples candidates from the current LoRA, labels them, and trains with that LoRA as the
reference. It then compares the new LoRA with the base model on held-out prompts, at the model's
native size. A preflight first runs the same stages on eight videos, and times them.
"""

import itertools
import math
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import tyro

import eval_min
import pce_min
import psdpo_min
from miniwan import world
from psdpo_kit import stages as kit
from psdpo_kit.stages import Options, Stage, cost, log_info, manifest, require, select, storage


@dataclass(frozen=True, kw_only=True)
class Config:
    """Train and evaluate a Wan LoRA. Run the same command again to resume.

    Any option of a stage can be given as --generate.NAME, --label.NAME, --train.NAME, --sft.NAME or
    --evaluate.NAME: for example, --train.tau 0.05, --label.judge-url URL or --evaluate.judge NAME.
    --train.help lists a stage's options.
    """

    out: Path  # The run's directory. It ends with lora.safetensors, report.html and report.json.
    model: str = kit.DEFAULT_MODEL  # A Wan model: a hub id, a directory or "miniwan".
    transformer: Path | None = None  # A single-file transformer to replace the model's.
    init_lora: Path | None = None  # A LoRA to start from.
    prompts: Path | None = None  # A .txt file or a manifest. None is 510 model-written prompts.
    eval_prompts: Path | None = None  # Prompts to evaluate on. None holds out some of --prompts.
    columns: tuple[str, ...] = ()  # The prompt column of those manifests, as in prompt=caption.
    clips: Path | None = None  # Clips for one epoch of supervised fine-tuning before round 1.
    rounds: int = 2  # Rounds of generation, labelling, training and evaluation.
    seed: int = 0  # Seeds the draw of the prompts, the videos and the training.
    count: int | None = None  # Prompts in each round. Wan's default is 1,250.
    candidates: int | None = None  # Videos for each prompt. The default is 4.
    steps: int | None = None  # Optimiser steps in each round. Wan's default is 750.
    size: tuple[int, int] | None = None  # The candidates' height and width. Wan2.1's is 240 416.
    last_steps: int | None = (
        None  # The last round's steps, which a rerun may raise. None is --steps.
    )
    last_size: tuple[int, int] | None = None  # The last round's size. None is --size.
    eval_count: int | None = None  # Prompts to evaluate on. None fills a fifth of the run's time.
    trainer: Path = Path(psdpo_min.__file__)  # The trainer, or your edited copy of it.
    keep_labels: bool = False  # Use a round's existing pairs.jsonl as it is.
    num_processes: int = 0  # Processes for each stage. 0 is one for each visible GPU.
    device: kit.DeviceName = "auto"
    fast: bool = True  # Use the compiled back end, which needs a C compiler.
    dry_run: bool = False  # Check the options, print the estimated cost, and download no weights.
    options: tyro.conf.Suppress[Options] = field(default_factory=dict)  # By "GROUP.NAME".


@dataclass(frozen=True)
class Defaults:
    """Wan2.1's defaults. They are scaled from miniwan's, whose evidence is in docs/results.md."""

    size: tuple[int, int] = (240, 416)  # A ninth of the cost. Full size gained less at equal cost.
    count: int = 1250  # An eighth of the paper's prompts in each round, as on miniwan.
    candidates: int = 4  # Six pairs for four videos. Two candidates gained the same.
    sampling_steps: int = 20  # Of the model's 50. That fraction kept miniwan's gain and semantics.
    guidance_reuse: float = 0.0  # 0.5 lost 0.05 in semantics.
    steps: int = 750  # A quarter of the paper's in each round, as on miniwan.
    batch_size: int = 4  # The trainer's.
    beta: float = 333.0  # With a judge that is 76% accurate, 3x this gained 0.26, and this 0.34.
    lr: float = 4e-5  # Four times the paper's. The same search kept this over half of it.
    sft_weight: float = 0.2  # It seemed to keep semantics, though the intervals include zero.
    holdout_fraction: float = 0.2  # Of --prompts, up to MAX_HOLDOUT.
    eval_count: int = 0  # This follows from the budget when a run begins.


# miniwan's win rate is about 0.65, which the budget's 16 prompts would often fail to detect.
MINIWAN = Defaults(
    (32, 32), 36, sampling_steps=4, steps=25, batch_size=16, beta=16.7, lr=3e-3, eval_count=32
)
WAN_5B = Defaults(size=(704, 1280))  # Wan supports only this size, and small videos are broken.

EVAL_FRACTION = 0.2  # Of the run's time.
EVAL_VIDEOS = 2  # For each prompt and LoRA. Diversity needs two.
MIN_EVAL_COUNT = 16  # Fewer prompts would distinguish only a very large gain from none.
MAX_HOLDOUT = 100
MAX_ROUNDS = 100
MINIMUMS = dict(count=1, candidates=2, steps=1, last_steps=1, eval_count=1, num_processes=0)
GROUPS = "generate", "label", "train", "sft", "evaluate"
SAME_JUDGE_NOTE = (
    "The judge that labelled the training pairs is also the evaluator, so the win rate rewards its "
    "biases too. --evaluate.judge names another."
)
OTHER_JUDGE_NOTE = "The evaluator was named separately from the judge of the training pairs."
PCE, EVAL = Path(pce_min.__file__), Path(eval_min.__file__)


class Recipe(NamedTuple):
    cfg: Config
    defaults: Defaults
    pretrained: kit.PretrainedWan
    train_prompts: list[str]
    eval_prompts: list[str]


def split_prompts(cfg: Config, holdout_fraction: float) -> tuple[list[str], list[str]]:
    """Return the prompts to train on, and those to evaluate on. No prompt is in both."""
    train, shipped = map(manifest.read_prompts, kit.SHIPPED_PROMPTS)
    given = manifest.read_prompts(cfg.prompts, cfg.columns) if cfg.prompts else []
    if cfg.model == "miniwan":
        train, shipped = world.TRAIN_PROMPTS, world.TEST_PROMPTS
        if not set(given) <= world.SCENES.keys():
            log_info(f"{cfg.prompts} is valid, but miniwan knows only its prompts, and uses those.")
            given = []
    clips = manifest.read_manifest(cfg.clips, manifest.CLIPS) if cfg.clips else []
    captions = {row.prompt for row in clips}
    seen = {*given, *captions}
    if cfg.eval_prompts:
        held_out = list(dict.fromkeys(manifest.read_prompts(cfg.eval_prompts, cfg.columns)))
        kit.raise_if_errors(sorted(seen & {*held_out}), "these --eval-prompts are trained on")
        shipped = []
    else:
        shuffled = sorted({*given} - captions, key=partial(kit.derive_seed, "holdout"))
        held_out = shuffled[: min(MAX_HOLDOUT, int(holdout_fraction * len(shuffled)))]
    train = [prompt for prompt in given or train if prompt not in held_out]
    return train, held_out + [prompt for prompt in shipped if prompt not in seen]


# The stages. Each is a command that resumes, or finds that its work is complete -------------------


def get_options(cfg: Config, group: str, defaults: Options, **fixed: object) -> Options:
    """Return a stage's options. The user's replace the `defaults`, but not the `fixed` ones."""
    defaults = {"device": cfg.device, "fast": cfg.fast} | defaults
    return defaults | kit.get_group(cfg.options, group, fixed) | fixed


def plan_generation(
    recipe: Recipe, stage: Stage, prompts: list[str], spec: cost.RoundSpec
) -> Stage:
    """Complete a `generate` stage with its file of prompts, its cost and its progress."""
    count, path = spec.prompts * spec.candidates, stage.out / "prompts.jsonl"
    seconds = cost.estimate_round_seconds(recipe.pretrained, spec)["generate"]
    return stage._replace(
        name=f"{stage.name}: generate {count:,} videos of {spec.clip.height}x{spec.clip.width}",
        options=stage.options | {"prompts": path},
        seconds=seconds / recipe.cfg.num_processes,
        completed=len(list(stage.out.glob("videos/*.mp4"))) / count,
        disk=cost.estimate_round_disk(recipe.pretrained, spec),
        prepare=partial(kit.write_manifest, path, [{"prompt": prompt} for prompt in prompts]),
    )


def plan_round(recipe: Recipe, index: int, lora: Path | None) -> list[Stage]:
    """Generate, label and train. `lora` samples the candidates, and is the reference."""
    cfg, defaults, pretrained, prompts, _ = recipe
    name, is_last = f"Round {index + 1}", index == cfg.rounds - 1
    directory = cfg.out / ("first", "second", f"round-{index + 1}")[min(index, 2)]
    run_directory, pairs = cfg.out if is_last else directory / "run", directory / "pairs.jsonl"
    trained_steps = len(storage.read_log(run_directory / "metrics.jsonl"))
    steps = max(trained_steps, (is_last and cfg.last_steps) or cfg.steps or defaults.steps)
    height, width = size = (is_last and cfg.last_size) or cfg.size or defaults.size
    is_too_small = pretrained.stride == 16 and 2 * math.prod(size) < math.prod(WAN_5B.size)
    problem = f"{cfg.model} is broken at {height}x{width}. Use at least half of 704x1280's pixels."
    require(size == defaults.size or not is_too_small, problem)
    shared: Options = {"model": cfg.model, "transformer": cfg.transformer}
    shared |= {"height": height, "width": width, "seed": MAX_ROUNDS * cfg.seed + index}

    tuned = select(asdict(defaults), "sampling_steps", "guidance_reuse")
    generation = get_options(cfg, "generate", tuned, **shared, lora=lora)
    sampling = kit.parse_sampling(generation, pretrained)
    labelling = get_options(cfg, "label", {}, data=directory / "candidates.jsonl", out=pairs)
    kit.parse_options(pce_min.label, labelling)
    tuned = select(asdict(defaults), "batch_size", "beta", "lr", "sft_weight")
    shared |= {"data": pairs, "out": run_directory, "init_lora": lora, "steps": steps}
    training = get_options(cfg, "train", tuned, **shared)
    trainer, speedup = kit.parse_training(cfg.trainer, training, cfg.num_processes)

    count, candidates = cfg.count or defaults.count, cfg.candidates or defaults.candidates
    problem = f"--count={count} x --candidates={candidates} exceeds {kit.MAX_VIDEOS:,} videos."
    require(count * candidates <= kit.MAX_VIDEOS, problem)
    clip, pair_count = pretrained.resolve_clip(sampling), steps * trainer.batch_size
    passes = sampling.sampling_steps, sampling.guidance_reuse
    spec = cost.RoundSpec(clip, count, candidates, pair_count, *passes)
    seconds = cost.estimate_round_seconds(pretrained, spec)
    seconds["label"] /= cfg.num_processes
    seconds["train"] /= speedup
    if trainer.val_data:  # The preflight leaves out validation and samples, so read their files.
        manifest.read_manifest(trainer.val_data, manifest.PAIRS)
    if trainer.sample_prompts:
        sample_count = len(manifest.read_prompts(trainer.sample_prompts))
        save_count = 1 + math.ceil(steps / trainer.save_every)
        samples = cost.RoundSpec(pretrained.native_clip, sample_count, save_count, 0)
        seconds["train"] += cost.estimate_round_seconds(pretrained, samples)["generate"]
    generation |= {"out": directory, "count": count, "candidates": candidates}
    generate = Stage(name, "generate", PCE, ["generate"], generation)
    label = Stage(f"{name}: label them", "label", PCE, ["label"], labelling, seconds["label"])
    train = Stage(f"{name}: train for {steps:,} steps", "train", cfg.trainer, [], training)
    return [
        plan_generation(recipe, generate, prompts, spec),
        label._replace(completed=bool(storage.read_log(pairs))),
        train._replace(seconds=seconds["train"], completed=trained_steps / steps),
    ]


def plan_sft(recipe: Recipe, clips: Path) -> Stage:
    cfg, (height, width) = recipe.cfg, recipe.cfg.size or recipe.defaults.size
    fixed = select(vars(cfg), "model", "transformer", "init_lora", "seed")
    fixed |= {"data": clips, "objective": "sft", "height": height, "width": width}
    options = get_options(cfg, "sft", {}, **fixed, out=cfg.out / "sft")
    trainer, speedup = kit.parse_training(cfg.trainer, options, cfg.num_processes)
    count = len(manifest.read_manifest(clips, manifest.CLIPS))
    clip = recipe.pretrained.native_clip._replace(height=height, width=width)
    seconds = cost.estimate_sft_seconds(recipe.pretrained, clip, count) / speedup
    stage = Stage(f"SFT on {count:,} clips", "train", cfg.trainer, [], options, seconds)
    trained_steps = len(storage.read_log(stage.out / "metrics.jsonl"))
    completed = trained_steps / trainer.steps if trainer.steps else stage.lora.exists()
    return stage._replace(completed=completed)


def plan_evaluation(recipe: Recipe, trainings: list[Stage]) -> list[list[Stage]]:
    """Return the stages that follow each round's training. All videos use the same seeds."""
    cfg, _, pretrained, _, prompts = recipe
    judge_fields = (x.name for x in fields(pce_min.JudgeConfig) + fields(pce_min.ScorerConfig))
    inherited = select(get_options(cfg, "label", {}), *judge_fields) | {"seed": cfg.seed}
    inherited |= select(get_options(cfg, "generate", {}), "precision", "tiled_vae")
    note = SAME_JUDGE_NOTE
    if cfg.options.keys() & {"evaluate.judge", "evaluate.judge_url"}:
        inherited, note = inherited | {"judge": None, "judge_url": None}, OTHER_JUDGE_NOTE
    options = get_options(cfg, "evaluate", inherited, **select(vars(cfg), "model", "transformer"))
    generation = select(options, *(x.name for x in fields(kit.GenerationConfig)))
    scoring = select(options, *options.keys() - generation.keys(), "device", "fast")
    sampling = kit.parse_sampling(generation, pretrained)
    kit.parse_options(eval_min.score, scoring, cfg.out)
    clip = pretrained.resolve_clip(sampling)
    spec = cost.RoundSpec(clip, len(prompts), EVAL_VIDEOS, 0, sampling.sampling_steps)
    verdicts = cost.RoundSpec(clip, len(prompts) * EVAL_VIDEOS, 2, 0)
    seconds = cost.estimate_round_seconds(pretrained, verdicts)["label"] / cfg.num_processes
    # Other prompts or sampling settings get another directory, so they can be tried after a run.
    settings = generation | dict.fromkeys(["model", "transformer", "fast", "device"])
    root = cfg.out / "evaluation" / kit.hash_values(prompts, settings)[:8]

    def plan_videos(name: str, directory: Path, lora: Path | None) -> Stage:
        options = generation | {"out": directory, "lora": lora, "videos_per_prompt": EVAL_VIDEOS}
        stage = Stage(name, "generate", EVAL, ["generate"], options)
        return plan_generation(recipe, stage, prompts, spec)

    directories, stages = [base := root / "base"], []
    for number, training in enumerate(trainings, 1):
        name, page = f"Evaluation {number}", training.out / "blind.html"
        directories.append(directory := root / f"round-{number}-step-{training.options['steps']}")
        pairs, is_scored = directory / "blind-pairs.jsonl", (directory / "scores.json").exists()
        score = ["score", directory], scoring | {"against": base}, seconds, is_scored
        review: Options = {"data": pairs, "out": page, "blind": True}
        write_pairs = partial(write_blind_pairs, pairs, directory, base)
        report: Options = {"out": training.out / "report.html", "notes": note, "link": page}
        report |= {"link_text": "Vote on these videos without knowing their model"}
        stages.append([
            plan_videos(name, directory, training.lora),
            Stage(f"{name}: judge them", "score", EVAL, *score),
            Stage(f"{name}: blind page", "report", PCE, ["review"], review, prepare=write_pairs),
            Stage(f"{name}: report", "report", EVAL, ["compare", *directories], report),
        ])  # fmt: skip
    stages[0].insert(0, plan_videos("Base model", base, None))
    return stages


def write_blind_pairs(path: Path, directory: Path, base: Path) -> None:
    """In the file that the blind page saves, chosen_model names the model that got each vote."""
    rows = (manifest.read_manifest(x / "videos.jsonl", manifest.CLIPS) for x in (directory, base))
    pairs = [
        {"prompt": a.prompt, "chosen": a.videos[0], "rejected": b.videos[0]}
        | {"chosen_model": "lora", "rejected_model": "base"}
        for a, b in zip(*rows, strict=True)
    ]
    kit.write_manifest(path, pairs)


def plan_stages(recipe: Recipe) -> list[Stage]:
    """Return all stages in order. Each LoRA is the start of the next round."""
    cfg = recipe.cfg
    stages = [plan_sft(recipe, cfg.clips)] if cfg.clips else []
    lora = stages[0].lora if stages else cfg.init_lora
    rounds = []
    for index in range(cfg.rounds):
        rounds.append(plan_round(recipe, index, lora))
        lora = rounds[-1][-1].lora
    evaluations = plan_evaluation(recipe, [each[-1] for each in rounds])
    for training, evaluation in zip(rounds, evaluations, strict=True):
        stages += training + evaluation
    return stages


def plan_preflight(recipe: Recipe, gpus: list[str]) -> list[Stage]:
    """Return one round of four candidates and three steps, and its evaluation on four videos."""
    cfg, defaults = recipe.cfg, recipe.defaults
    sampling_steps = cfg.options.get("generate.sampling_steps", defaults.sampling_steps)
    options = cfg.options | {"evaluate.sampling_steps": sampling_steps, "train.switch_step": 0}
    options |= dict.fromkeys(["train.val_share", "train.val_data", "train.sample_prompts"])
    size = max(cfg.size or defaults.size, cfg.last_size or (0, 0), key=math.prod)
    cfg = replace(cfg, out=Path(), rounds=1, count=1, candidates=4, last_steps=3, last_size=size)
    cfg = replace(cfg, steps=None, eval_count=None, clips=None, keep_labels=False, options=options)
    prompts = recipe.eval_prompts[:1]
    key = kit.hash_values(vars(cfg), recipe.train_prompts, prompts, cfg.trainer.read_text(), gpus)
    cfg = replace(cfg, out=recipe.cfg.out / "preflight" / key[:8])
    stages = []
    for stage in plan_stages(recipe._replace(cfg=cfg, eval_prompts=prompts)):
        if stage.kind == "train":  # The judge may be unsure of all six pairs.
            pairs = cfg.out / "first/all-pairs.jsonl"
            prepare = partial(write_all_pairs, pairs, pairs.with_name("pairs.verdicts.jsonl"))
            stages.append(stage._replace(options=stage.options | {"data": pairs}, prepare=prepare))
        elif stage.kind != "report":  # So few videos are timed better on one process.
            seconds = stage.seconds * cfg.num_processes
            stages.append(stage._replace(is_parallel=False, seconds=seconds))
    return stages


def write_all_pairs(path: Path, verdicts: Path) -> None:
    kit.write_manifest(path, [row | {"confidence": 1} for row in storage.read_log(verdicts)])


# The run ------------------------------------------------------------------------------------------


def build_recipe(cfg: Config, stored_defaults: dict[str, Any]) -> Recipe:
    """Choose the defaults and the prompts. A run keeps the defaults that it began with."""
    pretrained = kit.PretrainedWan(cfg.model, cfg.transformer)
    require(not pretrained.boundary, f"{cfg.model} has two experts, and the recipe trains one.")
    defaults = WAN_5B if pretrained.stride == 16 else Defaults()
    defaults = replace(MINIWAN if cfg.model == "miniwan" else defaults, **stored_defaults)
    train, held_out = split_prompts(cfg, defaults.holdout_fraction)
    require(held_out, "no prompt is left to evaluate on. Pass --eval-prompts.")
    if not defaults.eval_count:
        serial = replace(cfg, num_processes=1)  # The result must not depend on the process count.
        stages = plan_stages(Recipe(serial, defaults, pretrained, train, held_out[:1]))
        budget = sum(x.seconds for x in stages if x.script != EVAL) / (1 / EVAL_FRACTION - 1)
        count = round(budget / sum(x.seconds for x in stages if x.script == EVAL))
        defaults = replace(defaults, eval_count=min(MAX_HOLDOUT, max(MIN_EVAL_COUNT, count)))
    held_out = held_out[: cfg.eval_count or defaults.eval_count]
    log_info(f"Drawing from {len(train):,} prompts, and evaluating on {len(held_out):,} others.")
    if cfg.prompts and (count := cfg.count or defaults.count) > len(train):
        log_info(f"There are too few prompts for --count={count:,}, so each round repeats them.")
    if cfg.prompts and not cfg.eval_prompts:
        given = set(manifest.read_prompts(cfg.prompts, cfg.columns))
        if shipped := len(set(held_out) - given):
            log_info(f"Too few of --prompts can be held out, so {shipped} shipped ones are added.")
    return Recipe(cfg, defaults, pretrained, train, held_out)


def check_round(recipe: Recipe, generate: Stage, train: Stage) -> None:
    """Refuse now what a round's stages would refuse after hours, or after replacing its pairs."""
    fix = "Restore the setting, or choose a new --out."
    count, candidates, seed = (generate.options[name] for name in ("count", "candidates", "seed"))
    expected = [(x, candidates) for x in kit.draw_prompts(recipe.train_prompts, count, seed)]
    rows = storage.read_log(generate.out / "candidates.jsonl")
    if rows and storage.read_log(generate.out / "pairs.jsonl"):
        problem = f"{generate.out} has pairs of other --prompts, --count, --candidates or --seed."
        require([(x["prompt"], len(x["videos"])) for x in rows] == expected, f"{problem} {fix}")
    if any(train.out.glob("*.safetensors")):
        config = train.out / "config.json"
        is_same = rows and config.exists() and storage.read_record(config)["seed"] == seed
        require(is_same, f"{train.out} holds a LoRA of another run, or of other --rounds. {fix}")
    kit.check_page_path(train.out / "report.html")


def check_rerun(recipe: Recipe, stages: list[Stage]) -> None:
    """Check each round, and that no LoRA would change after it has generated candidates."""
    sequence = [x for x in stages if x.script != EVAL and x.kind in ("generate", "train")]
    for first, second in itertools.pairwise(sequence):
        if first.kind == "generate":
            check_round(recipe, first, second)
        else:
            problem = f"{first.out} cannot train further, because it has generated {second.out}."
            require(first.completed >= 1 or not second.completed, f"{problem} Raise --last-steps.")


def skip_kept_labels(cfg: Config, stages: list[Stage], is_same_judge: bool) -> list[Stage]:
    """Leave out the labelling of pairs that have been trained on, or that --keep-labels keeps."""
    kept = [
        label
        for label, train in itertools.pairwise(stages)
        if label.kind == "label" and label.completed and (cfg.keep_labels or train.has_checkpoint)
    ]
    problem = f"{cfg.out} was trained with other --label.* options, which recipe.json lists."
    fix = "Restore them, or pass --keep-labels to change them for the remaining rounds."
    require(is_same_judge or cfg.keep_labels or not kept, f"{problem} {fix}")
    return [stage for stage in stages if stage not in kept]


def estimate_download_bytes(recipe: Recipe) -> int:
    cfg, sizes = recipe.cfg, cost.LABEL_DOWNLOAD_BYTES
    judge = 0 if cfg.options.keys() & {"label.judge", "label.judge_url"} else sizes["judge"]
    labelling = 0 if cfg.model == "miniwan" else judge + sizes["other"]
    return cost.estimate_download_bytes(recipe.pretrained) + labelling


def run_recipe(cfg: Config) -> None:
    """Run the stages that remain."""
    for name, minimum in MINIMUMS.items():
        value, option = vars(cfg)[name], kit.format_option(name)
        require(value is None or value >= minimum, f"{option}={value} must be at least {minimum}.")
    require(0 < cfg.rounds <= MAX_ROUNDS, f"--rounds={cfg.rounds} must be from 1 to {MAX_ROUNDS}.")
    gpus = kit.list_gpus(cfg.device)
    cfg = replace(cfg, num_processes=cfg.num_processes or len(gpus) or 1)
    record = kit.read_recipe_record(cfg.out, cfg.model)
    recipe = build_recipe(cfg, record["defaults"])
    stages = plan_stages(recipe)
    check_rerun(recipe, stages)
    # The URL is not recorded: a server may move, and its URL may contain a key.
    judge = kit.get_group(cfg.options | {"label.judge_url": None}, "label", ())
    stages = skip_kept_labels(cfg, stages, record.get("label", judge) == judge)
    download = estimate_download_bytes(recipe)
    if cfg.dry_run:
        hardware = f"estimated for {cfg.num_processes} x {cost.REFERENCE_GPU}"
        return log_info(kit.format_cost(stages, hardware, download))

    with storage.lock_directory(cfg.out / "preflight"):
        kit.check_free_disk(cfg.out, stages)
        if any(stage.remaining_seconds for stage in stages):
            preflight = plan_preflight(recipe, gpus)
            stages = kit.calibrate_estimates(stages, preflight, cfg.num_processes, bool(gpus))
            log_info(f"\nThe preflight passed. Watch its videos in {preflight[0].out / 'videos'}")
            hardware = f"measured on {cfg.num_processes} x {gpus[0] if gpus else 'CPU process'}"
            log_info(kit.format_cost(stages, hardware, download))
        record = {"defaults": asdict(recipe.defaults), "label": judge}
        storage.write_record(cfg.out / "recipe.json", record)
        kit.run_stages(stages, cfg.num_processes, bool(gpus))


def main(args: Sequence[str] | None = None) -> None:
    with kit.handle_cli_errors("Lower --size or --last-size, or use --label.judge-url."):
        words, options = kit.split_options(sys.argv[1:] if args is None else args, GROUPS)
        run_recipe(replace(tyro.cli(Config, args=words), options=options))


if __name__ == "__main__":
    main()
