"""The interfaces of judges and of vision-language models, and adapters for custom judges."""

import functools
import importlib.util
import inspect
import numbers
import re
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol, cast, runtime_checkable

import numpy as np

from psdpo_kit.core import provenance
from psdpo_kit.core.errors import UserError, require
from psdpo_kit.core.manifest import Record
from psdpo_kit.core.video import ClipSpec

DEFAULT_JUDGE = "Qwen/Qwen3-VL-8B-Instruct"
TOP_TOKENS = 20  # The number of token probabilities that are read. Servers return no more.
SPECIAL_TOKEN = re.compile(r"<\|\w+\|>")  # GLM-V puts its answer between two of these.


class NoAnswerError(UserError):
    """The model gave no reply, or one that is not among the options."""


class FatalError(UserError):
    """An error that stops the run. Any other UserError fails only its row."""


# Vision-language models ---------------------------------------------------------------------------


class SampledFrames(NamedTuple):
    """The frames (T, H, W, 3) that a model is shown, with their indices in the video."""

    frames: np.ndarray
    indices: Sequence[int]
    fps: float


type Part = str | SampledFrames | np.ndarray  # Text, a video or one image.
type Question = Sequence[Part]


class Reply(NamedTuple):
    top_tokens: list[tuple[str, float]]  # The most probable tokens at the answer's position.
    text: str


class Answer(NamedTuple):
    probabilities: list[float]  # One for each option. They sum to 1.
    is_one_hot: bool  # The server returned no probabilities, so the certainty is unknown.


def extract_word(token: str) -> str:
    """Return a token's letters and digits. A space, "**" or a box token has none."""
    return re.sub(r"\W", "", SPECIAL_TOKEN.sub("", token))


def find_answer_index(tokens: Sequence[str]) -> int:
    return next((index for index, token in enumerate(tokens) if extract_word(token)), 0)


class VisionLanguageModel:
    """A local or served model. Its methods take a list of questions, which it may batch."""

    name = ""  # Recorded with each verdict.
    threads = 3  # While one thread uses the GPU, the others decode videos.
    prompt_batch_size = 1  # The number of prompts to parse in one call.

    def generate(self, questions: Sequence[Question], max_tokens: int) -> list[str]:
        """Return the greedy reply to each question."""
        raise NotImplementedError

    def predict(self, questions: Sequence[Question]) -> list[Reply]:
        """Return the start of each reply, with the probabilities of its first word token."""
        raise NotImplementedError

    def choose(self, questions: Sequence[Question], options: Sequence[str]) -> list[Answer]:
        """Return each option's probability of being the first word of each reply."""
        return [self.parse_reply(reply, options) for reply in self.predict(questions)]

    def parse_reply(self, reply: Reply, options: Sequence[str]) -> Answer:
        text = SPECIAL_TOKEN.sub("", reply.text).strip()
        match = re.match(r"\W*(\w+)", text)
        is_sentence = re.match(r"\W*[A-Z]( +[a-z]|['\u2019]s)", text)  # As in "A ball falls".
        word = match[1] if match and not is_sentence else ""
        is_one_hot = len(reply.top_tokens) < 2
        tokens = [(word, 1.0)] if is_one_hot else reply.top_tokens
        spellings = [(option, option.capitalize(), option.upper()) for option in options]
        masses = [sum(p for token, p in tokens if extract_word(token) in x) for x in spellings]
        # After a preamble such as "Video", the first token's alternatives are not the answer.
        if sum(masses) < 0.1 or not any(word in spelling for spelling in spellings):
            expected = ", ".join(options)
            raise NoAnswerError(f"the judge answered {text[:60]!r}, not one of {expected}")
        return Answer([mass / sum(masses) for mass in masses], is_one_hot)

    def check(self, frame_count: int, clip: ClipSpec) -> None:
        """Ask a question as large as a real one, so that an unsuitable model fails at once."""
        self.probe_first_image(0, frame_count, clip)

    def probe_first_image(self, channel: int, frame_count: int, clip: ClipSpec) -> bool:
        """Show two grey videos whose first image is red, green or blue, and ask for its colour."""
        count = min(frame_count, clip.frames)
        frames = np.full((2 * count, clip.height, clip.width, 3), 128, np.uint8)
        frames[0] = 255 * (np.arange(3) == channel)
        question = "What colour is the very first picture of Video A?\nA. Red\nB. Green\nC. Blue"
        return self.ask_probe(frames, count, clip.fps, f"{question}\nD. Grey", "ABCD") == channel

    def ask_probe(self, frames: np.ndarray, split: int, fps: float, text: str, options: str) -> int:
        """Show frames[:split] as Video A and the rest as Video B. Return the chosen index."""
        a, b = (SampledFrames(x, range(len(x)), fps) for x in np.split(frames, [split]))
        padding = "Look at every picture. " * 100  # As long as a real question's text.
        question = f"{padding}\nVideo A:", a, "\nVideo B:", b, f"\n{text}\nAnswer with one letter."
        try:
            return int(np.argmax(self.choose([question], options)[0].probabilities))
        except NoAnswerError as error:
            raise UserError(
                f"in a test with {len(frames)} images, {error}\nThe judge must accept that many at "
                f"{frames.shape[1]}x{frames.shape[2]}, and start its reply with the answer. Raise "
                "its context length or image limit, lower --judge-frames, or use an Instruct model."
            ) from None


# Judges -------------------------------------------------------------------------------------------

type RewardFunction = Callable[[np.ndarray, str], float]  # Of uint8 (T, H, W, 3) and the prompt.


@runtime_checkable
class Judge[Features](Protocol):
    """A custom judge. A RewardFunction also works as one: the higher reward wins.

    Two class attributes are optional. `version` must change with anything but the code that affects
    the verdicts, such as weights; without it, none is reused. `threads` is the number of threads
    that may call the judge at once, and defaults to 1.
    """

    def measure(self, frames: np.ndarray, /) -> Features:
        """Return what `verdict` needs of one video, whose frames are uint8 (T, H, W, 3)."""

    def verdict(self, prompt: str, a: Features, b: Features, /) -> Record:
        """Return `winner` (0, 1 or None) and `confidence` (0 to 1), with any other JSON columns."""


class BatchJudge[Features](Protocol):
    """A judge as the labeller calls it, with up to 12 pairs of one prompt at once."""

    threads: int

    def prepare(self, prompts: Sequence[str], /) -> None:
        """Do any work for upcoming prompts that is faster in a batch."""

    def measure(self, frames: np.ndarray, prompt: str, /) -> Features: ...

    def compare(self, prompt: str, pairs: Sequence[tuple[Features, Features]], /) -> list[Record]:
        """Return a verdict for each pair."""


class JudgeAdapter[Features]:
    """Adapts a Judge or a RewardFunction to BatchJudge."""

    def __init__(self, judge: Judge[Features] | RewardFunction, name: str) -> None:
        expected = "a function of (frames, prompt), or have the methods measure and verdict"
        require(isinstance(judge, Judge) or callable(judge), f"--judge={name} must be {expected}.")
        self.judge, self.name = judge, name
        self.lock = threading.Lock()  # A reward function runs in one thread while another decodes.
        self.threads: int = getattr(judge, "threads", 1) if isinstance(judge, Judge) else 2
        is_valid = isinstance(self.threads, int) and self.threads > 0
        require(is_valid, f"--judge={name} has threads={self.threads!r}, not a positive integer.")

    def prepare(self, prompts: Sequence[str]) -> None:
        pass

    def measure(self, frames: np.ndarray, prompt: str) -> Features | float:
        if isinstance(self.judge, Judge):
            return self.judge.measure(frames)
        with self.lock:
            return convert_to_float(self.judge(frames, prompt), f"--judge={self.name}")

    def compare(self, prompt: str, pairs: Sequence[tuple]) -> list[Record]:
        if not isinstance(self.judge, Judge):
            return [compare_rewards(*pair) for pair in pairs]
        return [self.check_verdict(self.judge.verdict(prompt, *pair)) for pair in pairs]

    def check_verdict(self, verdict: object) -> Record:
        match verdict:
            case {"winner": winner, "confidence": confidence} if winner in (0, 1, None):
                record = dict(cast(Record, verdict))
                record["winner"] = None if winner is None else int(winner)
                confidence = convert_to_float(confidence, f"--judge={self.name}")
                record["confidence"] = min(confidence, 0.1) if winner is None else confidence
                return record
        expected = 'a dict with "winner" (0, 1 or None) and "confidence"'
        raise FatalError(f"--judge={self.name} returned {verdict!r:.200}, not {expected}.")


def convert_to_float(value: object, source: str) -> float:
    if isinstance(value, numbers.Real) or getattr(value, "shape", None) in ((), (1,)):
        return float(np.asarray(getattr(value, "tolist", lambda: value)()).item())
    raise FatalError(f"{source} returned {value!r:.200} where a number was expected.")


def compare_rewards(a: float, b: float) -> Record:
    return {
        "winner": None if a == b else int(b > a),
        "confidence": 0.1 if a == b else 1.0,
        "reason": f"The rewards are {max(a, b):g} and {min(a, b):g}.",
        "metrics": [{"reward": a}, {"reward": b}],
    }


class Plugin(NamedTuple):
    """A custom judge or scorer: a RewardFunction, or a class or function that creates one."""

    entry: Callable
    version: object
    code: dict[str, str]

    def load(self) -> Judge | RewardFunction:
        for arguments in (), ("frames", "prompt"):
            try:
                inspect.signature(self.entry).bind(*arguments)
            except TypeError:
                continue
            return self.entry if arguments else self.entry()
        raise UserError(f"{self.entry!r} must take (frames, prompt), or no arguments.")


def find_plugin(
    name: str, registry: Mapping[str, Callable], script: provenance.Script
) -> Plugin | None:
    """Look up a key of JUDGES or SCORERS, or import FILE.py:NAME. Any other name is a model's."""
    file, separator, attribute = name.rpartition(".py:")
    if name in registry:
        entry = registry[name]
        namespace = getattr(inspect.getmodule(entry), "__dict__", {})
    elif separator:
        namespace = import_file(Path(f"{file}.py").absolute())
        require(callable(namespace.get(attribute)), f"{file}.py defines no callable {attribute!r}.")
        entry = namespace[attribute]
    else:
        require(not name.endswith(".py"), f"{name} needs a function or class, as in {name}:reward.")
        return None
    version = getattr(entry, "version", None)
    code = {f"the version of {name}": provenance.hash_values(version)}
    if not namespace.get("__name__", "").startswith("miniwan."):  # The oracles have only a version.
        is_other_module = namespace is not script.namespace and "__file__" in namespace
        module = provenance.Script(namespace).hash_definitions() if is_other_module else None
        code[name] = provenance.hash_values(provenance.hash_object(entry), module)
    return Plugin(entry, version, code)


def import_file(path: Path) -> dict:
    """Run a Python file as a module that can import its siblings, and return its namespace."""
    require(path.is_file(), f"no such file: {path}")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    return execute_module(path, path.read_bytes())


@functools.cache
def execute_module(path: Path, source: bytes) -> dict:
    """Run the given source, as cached bytecode can be stale for a second after an edit."""
    spec = importlib.util.spec_from_file_location(f"psdpo_plugin_{path.stem}", path)
    assert spec is not None
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    exec(compile(source, path, "exec"), vars(module))
    return vars(module)
