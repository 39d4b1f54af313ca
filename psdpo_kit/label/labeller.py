"""Resolve the options to a judge and a scorer, identify them, and load them as journal tasks."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, Protocol, cast

import numpy as np

from psdpo_kit import wan
from psdpo_kit.core import devices, distributed, hub, provenance, video
from psdpo_kit.core.errors import require
from psdpo_kit.core.manifest import Record, Row
from psdpo_kit.core.video import ClipSpec
from psdpo_kit.label import judges, local_judge, models, server_judge
from psdpo_kit.label.journal import FrameCache, Journal, Task, Worker, convert_to_json
from psdpo_kit.label.judges import VisionLanguageModel
from psdpo_kit.wan import generation

# Raise one when this package gives another result for the same frames, beyond rounding.
JUDGE_VERSION = 1
SCORER_VERSION = 1
MIN_GENERATED_SIDE = 128  # Smaller videos are a miniature's, and the default models do not apply.

type TaskName = Literal["verdict", "scores", "table_one"]


@dataclasses.dataclass(frozen=True)
class JudgeConfig:
    """The models that decide which video has the better physics."""

    # A vision-language model (a hub id, a directory, or its name on --judge-url), or FILE.py:NAME
    # for a reward function or a Judge class. None is Qwen/Qwen3-VL-8B-Instruct, or "miniwan", the
    # physics oracle, for miniwan's videos.
    judge: str | None = None
    judge_url: str | None = None  # An OpenAI-compatible server. Its key is in PSDPO_JUDGE_KEY.
    judge_frames: int = 16  # The judge sees this many evenly spaced frames of each video.
    flow: Literal["raft", "dis", "none"] = "raft"  # The optical flow model. dis suits a CPU.
    depth: str = models.DEFAULT_DEPTH  # A Depth Anything model's hub id or directory, or "none".
    explain: bool = False  # Add the judge's explanation to each level 2 winner. This is slow.
    fast: bool = False  # On CUDA, compile Qwen3-VL, RAFT and Depth Anything with torch.compile.

    @property
    def compiled(self) -> bool:
        return self.fast and devices.get_device().type == "cuda"


@dataclasses.dataclass(frozen=True)
class ScorerConfig:
    """The model that scores how well a video fits its prompt."""

    # A ViCLIP or X-CLIP model (a hub id or a directory), or FILE.py:NAME for a function. None is
    # OpenGVLab/ViCLIP-L-14-hf, or "miniwan", the semantics oracle, for miniwan's videos.
    scorer: str | None = None
    # Score the whole prompt, or cut it to the scorer's token limit as the paper does.
    caption: Literal["whole", "cut"] = "whole"


@dataclasses.dataclass(frozen=True)
class ClipOptions:
    """The part of each video that is read, which should be the part that the trainer will use."""

    frames: int | None = None  # Read at most this many frames. None is as generated, or else 81.
    height: int | None = None  # Scale and crop to this height. None is as generated, or else 480.
    width: int | None = None  # Scale and crop to this width. None is as generated, or else 832.
    fps: float | None = None  # Frames per second to take. None is as generated, or else 16.
    device: devices.DeviceName = "auto"

    def resolve(self, generated: Record, *model_names: str) -> ClipSpec:
        """Prefer each option, then `generated`, then a built-in model's value, then Wan2.1's."""
        built_in = [wan.PretrainedWan(x).native_clip for x in model_names if x in hub.BUILT_IN]
        options = {name: value for name, value in vars(self).items() if value is not None}
        values = (built_in[0] if built_in else wan.NATIVE_CLIPS[8])._asdict() | generated | options
        clip = ClipSpec._make(values[name] for name in ClipSpec._fields)
        video.check_clip_limits(clip)
        return clip


class ModelJudge[Features](judges.BatchJudge[Features], Protocol):
    """The script's judge, which asks a vision-language model."""

    def table_one(self, prompt: str, a: Features, b: Features, /) -> Record:
        """Return whether each of Table 1's evaluators picks video A."""


class Method(NamedTuple):
    """What the script defines. Its results are reused while the code that they use is unchanged."""

    script: provenance.Script
    judge: Callable[[VisionLanguageModel, JudgeConfig, ClipSpec], ModelJudge]
    score: Callable[[models.Scorer, Sequence[np.ndarray], str, str], list[float]]
    custom_judges: Mapping[str, Callable]
    custom_scorers: Mapping[str, Callable]


class Labeller:
    """Resolves the options for the videos in a directory. Models load when a task needs them."""

    def __init__(
        self,
        method: Method,
        directory: Path,
        judging: JudgeConfig,
        scoring: ScorerConfig,
        clip_options: ClipOptions,
    ) -> None:
        frame_count = judging.judge_frames
        require(frame_count > 1, f"--judge-frames={frame_count} must be at least 2.")
        devices.select_device(clip_options.device)
        self.method = method
        self.generated = generation.read_generation_record(directory)
        # The videos of a model that has oracles are judged and scored by those, by default.
        generator = self.generated.get("model", "")
        has_oracle = generator in method.custom_judges and not judging.judge_url
        self.judge_name = judging.judge or (generator if has_oracle else judges.DEFAULT_JUDGE)
        oracles = [name for name in (self.judge_name, generator) if name in method.custom_scorers]
        self.scorer_name = scoring.scorer or (oracles[0] if oracles else models.DEFAULT_SCORER)
        self.is_default_judge = not (judging.judge or judging.judge_url or has_oracle)
        self.is_default_scorer = not (scoring.scorer or oracles)
        self.judging = dataclasses.replace(judging, judge=self.judge_name)
        self.scoring = dataclasses.replace(scoring, scorer=self.scorer_name)
        self.clip = clip_options.resolve(self.generated, self.judge_name, self.scorer_name)
        find_plugin = functools.partial(judges.find_plugin, script=method.script)
        self.custom_judge = find_plugin(self.judge_name, method.custom_judges)
        self.custom_scorer = find_plugin(self.scorer_name, method.custom_scorers)

    def run(self, journal: Journal, rows: list[Row], *names: TaskName) -> list[tuple[Row, Record]]:
        """Run the tasks on each row, unless the same code and models have done so before."""
        if not rows:
            return []  # Identifying a model would download it, or need its server.
        tasks = []
        for name in names:
            plugin = self.custom_scorer if name == "scores" else self.custom_judge
            is_reusable = not plugin or plugin.version is not None
            load = functools.partial(self.load_worker, name)
            tasks.append(Task(name, self.get_identity(name), load, is_reusable))
        return journal.run(rows, tasks, self.clip)

    def run_row(self, row: Row, name: TaskName) -> Record:
        """Run a task on one row, and store nothing."""
        self.check_default_model(name)
        (result,) = self.load_worker(name, [row.prompt]).run([row], FrameCache(self.clip))
        return convert_to_json(result)

    def run_questions(
        self,
        journal: Journal,
        rows: list[Row],
        settings: object,
        frame_count: int,
        ask: Callable[[VisionLanguageModel, Row, np.ndarray], Record],
    ) -> list[tuple[Row, Record]]:
        """Call ask(model, row, frames) for rows of one video. `settings` must identify `ask`."""
        require(not self.custom_judge, f"--judge={self.judge_name} is not a language model.")

        def run_batch(batch: Sequence[Row], frames: FrameCache) -> list[Record]:
            return [ask(self.model, row, frames.decode(row.videos[0])) for row in batch]

        def load(_: list[str]) -> Worker:
            self.model.check(frame_count // 2, self.clip)  # The check shows two videos.
            return Worker(run_batch, self.model.threads)

        identity = self.get_identity("verdict")
        identity["code"] |= {"a question or its code": provenance.hash_values(settings)}
        return journal.run(rows, [Task("questions", identity, load)], self.clip)

    def check_default_model(self, name: TaskName) -> None:
        option = "--scorer" if name == "scores" else "--judge"
        is_default = self.is_default_scorer if name == "scores" else self.is_default_judge
        side = min(self.generated.get(x) or MIN_GENERATED_SIDE for x in ("height", "width"))
        require(
            not is_default or side >= MIN_GENERATED_SIDE,
            f"{self.generated.get('model')} generated these videos at {side} pixels, so there is "
            f"no default {option}. Pass `{option} miniwan` for a copy of the current miniwan, or "
            "name a model. Videos of the miniwan of release 0.1.0 need that release's oracles.",
        )

    def get_identity(self, name: TaskName) -> Record:
        """Return everything that a task's result depends on, apart from the row."""
        self.check_default_model(name)
        digests: Record = {}
        if name == "scores":
            settings, plugin = dataclasses.asdict(self.scoring), self.custom_scorer
            code = self.hash_code(self.method.score, plugin, SCORER_VERSION)
            digests = {} if plugin else {"--scorer": models.hash_scorer(self.scorer_name)}
        else:
            settings, plugin = dataclasses.asdict(self.judging), self.custom_judge
            del settings["fast"]  # It changes only the rounding.
            code = self.hash_code(self.method.judge, plugin, JUDGE_VERSION)
            if url := self.judging.judge_url:
                settings["judge_url"] = server_judge.strip_credentials(url)
            if not plugin:
                judge = self.server.get_identity() if url else hub.hash_model(self.judge_name)
                digests["--judge"] = judge
            if not plugin and self.judging.depth != "none":
                digests["--depth"] = hub.hash_model(self.judging.depth)
        return settings | {"models": digests, "code": code} | self.clip._asdict()

    def hash_code(self, root: object, plugin: judges.Plugin | None, version: int) -> dict[str, str]:
        """Hash the script's definitions that a task uses, and the user's modules."""
        script, name = self.method.script, getattr(root, "__name__", "")
        code = script.hash_definitions()
        if plugin or name in script.statements:  # A wrapper could use any definition.
            used = script.find_dependencies(provenance.UNNAMED_STATEMENTS, "" if plugin else name)
            code = {key: x for key, x in code.items() if key in used or key in script.user_modules}
        return code | (plugin.code if plugin else {}) | {"the kit's version": str(version)}

    @functools.cached_property
    def server(self) -> server_judge.ServerModel:
        return server_judge.ServerModel(self.judge_name, self.judging.judge_url or "")

    @functools.cached_property
    def model(self) -> VisionLanguageModel:
        if self.judging.judge_url:
            return self.server
        return local_judge.load_local_model(self.judge_name, self.judging.compiled)

    def load_worker(self, name: TaskName, prompts: list[str]) -> Worker:
        if name == "scores":
            return self.load_scorer()
        judge: judges.BatchJudge
        if self.custom_judge:
            judge = judges.JudgeAdapter(self.custom_judge.load(), self.judge_name)
            batch_size = 1
        else:
            self.model.check(self.judging.judge_frames, self.clip)
            judge = model_judge = self.method.judge(self.model, self.judging, self.clip)
            batch_size = self.model.prompt_batch_size
        batches = itertools.batched(prompts, batch_size)
        prompt_batches = {prompt: batch for batch in batches for prompt in batch}
        prepare = distributed.memoize(judge.prepare)

        def run_batch(rows: Sequence[Row], frames: FrameCache) -> list[Record]:
            prompt = rows[0].prompt
            for row in rows:
                problem = f"{' or '.join(map(str, row.videos))} is too short to show motion"
                require(frames.get_clip(row.videos).frames > 1, problem)
            features = frames.map(lambda videos: [judge.measure(x, prompt) for x in videos], rows)
            prepare(prompt_batches[prompt])
            if name == "table_one":
                return [model_judge.table_one(prompt, a, b) for a, b in features]
            verdicts = judge.compare(prompt, [(a, b) for a, b in features])
            return [{"labelled_by": self.judge_name} | verdict for verdict in verdicts]

        return Worker(run_batch, judge.threads)

    def load_scorer(self) -> Worker:
        if self.custom_scorer:
            function = self.custom_scorer.load()
            message = f"--scorer={self.scorer_name} is not a function of (frames, prompt)."
            require(callable(function), message)
        else:
            scorer = models.load_scorer(self.scorer_name)

        def score(prompt: str, videos: list[np.ndarray]) -> list[float]:
            if not self.custom_scorer:
                return self.method.score(scorer, videos, prompt, self.scoring.caption)
            source, score = f"--scorer={self.scorer_name}", cast(Callable, function)
            with models.DEVICE_LOCK:
                return [judges.convert_to_float(score(x, prompt), source) for x in videos]

        def run_batch(rows: Sequence[Row], frames: FrameCache) -> list[Record]:
            scores = frames.map(functools.partial(score, rows[0].prompt), rows)
            hash_file = functools.cache(provenance.hash_file)
            return [
                {
                    "scores": row_scores,
                    "scorer": self.scorer_name,
                    "caption_mode": self.scoring.caption,
                    "video_digests": [hash_file(path) for path in row.videos],
                    "stretch": self.clip._asdict(),
                }
                for row, row_scores in zip(rows, scores, strict=True)
            ]

        return Worker(run_batch, max(2, distributed.get_worker_count()))
