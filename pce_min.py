"""PCE, the Physical Commonsense Evaluation: from prompts to preference pairs (4.1, Appendix A).

    python pce_min.py generate --prompts clips.jsonl --lora runs/sft/lora.safetensors --out runs/c
    python pce_min.py label --data runs/c/candidates.jsonl --out pairs.jsonl
    python pce_min.py review --data pairs.jsonl --out review.html

A language model predicts from the prompt what should happen, and optical flow and depth measure
what did. Three levels then pick the winner. A static video loses. If neither is static, one that
breaks a physical law loses. If neither does, the one whose metrics fit the prediction better wins.

Frames are uint8 (T, H, W, 3). In a pair, video 0 is called A and video 1 is called B.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor
from tyro.conf import OmitArgPrefixes as Flat

import fast
import psdpo_kit.label as kit
from miniwan.judges import OracleJudge, OracleScorer
from psdpo_kit.label import ClipOptions, JudgeConfig, Record, ScorerConfig, VisionLanguageModel

# (i) The parser -----------------------------------------------------------------------------------

EVENT_TOKENS = 60  # The description of the events is truncated to this many tokens.
QUADRANTS = {  # Table 7. The key says whether depth instability and flow magnitude are high.
    (False, False): "little or slow motion, and no change of structure (sleeping, standing)",
    (False, True): "much motion or change of shape, with surfaces intact (melting, pouring)",
    (True, False): "subtle changes of structure in place (breathing, flickering, simmering)",
    (True, True): "violent breaking, occlusion or collision (crushing, exploding, shattering)",
}


class Expected(NamedTuple):
    """P_tag is what a prompt implies. It is decided before any video is seen."""

    events: str
    moves: bool
    high_depth: bool
    high_flow: bool

    def __str__(self) -> str:
        return f"{self.events} This means {QUADRANTS[self.high_depth, self.high_flow]}."


def parse_prompt(model: VisionLanguageModel, prompts: Sequence[str]) -> list[Expected]:
    """Ask which events each prompt implies, which quadrant fits it, and whether anything moves."""

    def build_questions(text: str) -> list[list[kit.Part]]:
        return [[f"A video is to be made from this description:\n{x}\n\n{text}"] for x in prompts]

    question = "In one sentence, which physical events must it show?"
    events = model.generate(build_questions(question), EVENT_TOKENS)
    menu = "".join(f"{x}. {text}\n" for x, text in zip("ABCD", QUADRANTS.values(), strict=True))
    question = f"Which fits it best?\n{menu}Answer with one letter."
    quadrants = model.choose(build_questions(question), "ABCD")
    question = "Must anything in it move or visibly change, however slowly? Answer yes or no."
    motions = model.choose(build_questions(question), ["yes", "no"])
    results = []
    for text, quadrant, motion in zip(events, quadrants, motions, strict=True):
        high_depth, high_flow = list(QUADRANTS)[int(np.argmax(quadrant.probabilities))]
        moves = motion.probabilities[0] > 0.5 or high_flow
        results.append(Expected(" ".join(text.split()), moves, high_depth, high_flow))
    return results


# (ii) The geometric metrics -----------------------------------------------------------------------

Metrics = dict[str, float]


def flow_metrics(flow: Tensor) -> Metrics:
    """Return Eq. 11 and 12 for a flow field (T - 1, 2, H, W) in pixels per frame."""
    speed = torch.hypot(flow[:, 0], flow[:, 1]).flatten(1)
    variance = speed.var(1, correction=0)
    return {"flow magnitude": speed.mean().item(), "flow variance": variance.mean().item()}


def depth_metrics(depth: Tensor) -> Metrics:
    """Return Eq. 13 for depth maps (T, H, W). Each has an arbitrary scale, so it is normalised."""
    low, high = depth.flatten(1).aminmax(dim=1, keepdim=True)
    scaled = (depth.flatten(1) - low) / (high - low).clamp(min=1e-6)
    return {"depth instability": scaled.diff(dim=0).abs().mean().item()}


def measure_pixel_change(frames: np.ndarray) -> Metrics:
    """Return the largest change of any patch from the first frame, on a scale of 0 to 255.

    The paper calls a video static if Eq. 11 is under 0.005 pixels. But RAFT finds about 0.03
    between identical frames, and little more for slow events. Slow change adds up; noise does not.
    """
    side = max(1, min(frames.shape[1:3]) // 30)
    sampled = torch.from_numpy(frames[kit.sample_frame_indices(len(frames), 21)])
    patches = torch.stack([F.avg_pool2d(frame.movedim(2, 0).float(), side) for frame in sampled])
    return {"pixel change": (patches - patches[0]).abs().mean(1).max().item()}


# (iii) The three levels ---------------------------------------------------------------------------

HIGH, MEDIUM, LOW = 1.0, 0.5, 0.1  # Appendix A's confidences. Pairs under MEDIUM are left out.
STATIC = 6.0  # Compression alone does not cause this much pixel change.
CLEAR_LEAD = 0.2  # A violation is clear if the judge's two probabilities differ by this much.
CLEAR_FIT = math.log(1.1)  # The metrics must differ by a tenth to break a tie.
REASON_TOKENS = 48  # The judge's explanation is truncated to this many tokens.

LAWS = (
    "Look only for violations of physical law: objects that ghost, merge, appear or vanish, float "
    "without support, or events that run backwards. Ignore style and picture quality. "
)
COMPARISON = (
    f"\n{LAWS}Which video obeys physics better?\nA. Video A\nB. Video B\n"
    "C. They are equally plausible\nAnswer with the letter, then give one sentence of evidence."
)


class VideoFeatures(NamedTuple):
    frames: kit.SampledFrames
    metrics: Metrics


Pair = tuple[VideoFeatures, VideoFeatures]


class Verdict(NamedTuple):
    winner: int | None
    confidence: float
    level: int
    reason: str


def build_judge_prompt(
    prompt: str, expected: Expected | None, videos: dict[str, VideoFeatures]
) -> list[kit.Part]:
    """Return what the judge is shown. With no `expected`, it is Table 1's unaided MLLM."""
    parts: list[kit.Part] = [f"Description: {prompt}\n"]
    parts += [f"Expected: {expected}\n"] if expected else []
    for name, (frames, metrics) in videos.items():
        numbers = ", ".join(f"{key} {value:.3g}" for key, value in metrics.items())
        parts += [f"\n{name} ({numbers}):" if expected else f"\n{name}:", frames]
    return parts


def is_static(expected: Expected, metrics: Metrics) -> bool:
    return expected.moves and metrics["pixel change"] < STATIC


def check_fatal_error(expected: Expected, a: Metrics, b: Metrics) -> Verdict | None:
    """Apply level 1: if the prompt implies motion, a static video loses."""
    static = [is_static(expected, a), is_static(expected, b)]
    if all(static):
        return Verdict(None, LOW, 1, "Both videos are static.")
    return Verdict(static.index(False), HIGH, 1, "The loser is static.") if any(static) else None


def build_comparison(prompt: str, expected: Expected | None, pair: Pair) -> list[kit.Part]:
    videos = {"Video A": pair[0], "Video B": pair[1]}
    return [*build_judge_prompt(prompt, expected, videos), COMPARISON]


def ask_both_orders(
    model: VisionLanguageModel, prompt: str, expected: Expected | None, pairs: Sequence[Pair]
) -> list[tuple[kit.Answer, kit.Answer]]:
    """Ask about every pair in one batch. Asking in both orders cancels position bias."""
    orders = [order for a, b in pairs for order in ((a, b), (b, a))]
    answers = model.choose([build_comparison(prompt, expected, x) for x in orders], "ABC")
    return list(zip(answers[::2], answers[1::2], strict=True))


def check_law_compliance(forward: kit.Answer, backward: kit.Answer) -> Verdict | None:
    """Apply level 2 to the answers for the orders (a, b) and (b, a), or return None for a tie."""
    p, q = forward.probabilities, backward.probabilities
    p_a, p_b, p_tie = (p[0] + q[1]) / 2, (p[1] + q[0]) / 2, (p[2] + q[2]) / 2
    winner = None if p_a == p_b else int(p_b > p_a)
    is_one_hot = forward.is_one_hot or backward.is_one_hot
    evidence = f"{max(p_a, p_b):.2f} to {min(p_a, p_b):.2f}, with {p_tie:.2f} for a tie"
    evidence = "its server gave no log-probabilities" if is_one_hot else evidence
    if {np.argmax(p), np.argmax(q)} in ({0}, {1}):
        return Verdict(winner, LOW, 2, f"The judge chose one position in both orders ({evidence}).")
    if p_tie >= max(p_a, p_b):
        return None
    if (p[0] - p[1]) * (q[1] - q[0]) < 0 or abs(p_a - p_b) < CLEAR_LEAD:
        return Verdict(winner, LOW, 2, f"The judge is unsure ({evidence}).")
    confidence = MEDIUM if is_one_hot else HIGH  # A letter alone does not show a clear lead.
    return Verdict(winner, confidence, 2, f"The judge found a violation in the loser ({evidence}).")


def compare_metrics(expected: Expected, a: Metrics, b: Metrics) -> Verdict:
    """Apply level 3: more flow or depth change wins if much is expected, and otherwise less."""

    def compute_fit(metrics: Metrics) -> float:
        terms = []
        if "flow magnitude" in metrics:  # Combine the speed's mean and spread, both in pixels.
            flow = math.sqrt(metrics["flow magnitude"] * math.sqrt(metrics["flow variance"]))
            terms.append(math.log(flow + 1e-2) * (1 if expected.high_flow else -1))
        if "depth instability" in metrics:
            depth = metrics["depth instability"]
            terms.append(math.log(depth + 1e-4) * (1 if expected.high_depth else -1))
        return sum(terms) / max(1, len(terms))

    lead = compute_fit(a) - compute_fit(b)
    winner = None if lead == 0 else int(lead < 0)
    if abs(lead) < CLEAR_FIT:
        return Verdict(winner, LOW, 3, "Both are plausible, and their metrics are too close.")
    quadrant = QUADRANTS[expected.high_depth, expected.high_flow]
    return Verdict(winner, MEDIUM, 3, f"Both are plausible. The winner's metrics fit {quadrant}.")


def decide(
    model: VisionLanguageModel, prompt: str, expected: Expected, pairs: Sequence[Pair]
) -> list[Verdict]:
    """Return each pair's verdict, from the first level that gives one."""
    fatal = [check_fatal_error(expected, a.metrics, b.metrics) for a, b in pairs]
    undecided = [pair for pair, verdict in zip(pairs, fatal, strict=True) if not verdict]
    answers = iter(ask_both_orders(model, prompt, expected, undecided))
    verdicts = []
    for (a, b), verdict in zip(pairs, fatal, strict=True):
        verdict = verdict or check_law_compliance(*next(answers))
        verdict = verdict or compare_metrics(expected, a.metrics, b.metrics)
        # The parser can miss a prompt's motion, and DPO drifts towards stillness if it is rewarded.
        static = [video.metrics["pixel change"] < STATIC for video in (a, b)]
        if verdict.winner is not None and static[verdict.winner] and not all(static):
            verdict = Verdict(None, LOW, verdict.level, "A static video may not beat a moving one.")
        verdicts.append(verdict)
    return verdicts


def rate_video(
    model: VisionLanguageModel, prompt: str, expected: Expected | None, video: VideoFeatures
) -> int:
    """Rate one video from 1 to 5, as Table 1's absolute paradigm does. PCE rates a static one 0."""
    if expected and is_static(expected, video.metrics):
        return 0
    parts = build_judge_prompt(prompt, expected, {"Video": video})
    parts += [f"\n{LAWS}Rate it from 1 (impossible) to 5 (flawless). Answer with one digit."]
    return 1 + int(np.argmax(model.choose([parts], "12345")[0].probabilities))


def semantic_score(
    scorer: kit.Scorer, videos: Sequence[np.ndarray], prompt: str, caption: str
) -> list[float]:
    """Return each video's S_sem, a cosine. ViCLIP reads 30 tokens, so a prompt is split."""
    tokens = scorer.tokenize(prompt)[: scorer.max_tokens if caption == "cut" else None]
    pieces = np.array_split(tokens, max(1, math.ceil(len(tokens) / scorer.max_tokens)))
    texts = scorer.embed_texts([piece.tolist() for piece in pieces])
    return (scorer.embed_videos(videos) @ texts.T).mean(1).tolist()  # Average over the pieces.


# Judges and scorers -------------------------------------------------------------------------------


class PCE:
    """Measures each video once, and then compares all pairs of a prompt in one batch."""

    def __init__(self, model: VisionLanguageModel, cfg: JudgeConfig, clip: kit.ClipSpec) -> None:
        self.model, self.cfg, self.fps = model, cfg, clip.fps
        self.flow = kit.load_flow_model(cfg.flow, cfg.compiled)
        self.depth = kit.load_depth_model(cfg.depth, cfg.compiled)
        self.parsed: dict[str, Expected] = {}
        self.threads = model.threads

    def prepare(self, prompts: Sequence[str]) -> None:
        with contextlib.suppress(kit.NoAnswerError):  # get_expected then parses each one alone.
            self.parsed.update(zip(prompts, parse_prompt(self.model, prompts), strict=True))

    def get_expected(self, prompt: str) -> Expected:
        if prompt not in self.parsed:
            (self.parsed[prompt],) = parse_prompt(self.model, [prompt])
        return self.parsed[prompt]

    def measure(self, frames: np.ndarray, prompt: str) -> VideoFeatures:
        metrics = measure_pixel_change(frames)
        metrics |= flow_metrics(self.flow(frames)) if self.flow else {}
        metrics |= depth_metrics(self.depth(frames)) if self.depth else {}
        indices = kit.sample_frame_indices(len(frames), self.cfg.judge_frames).tolist()
        return VideoFeatures(kit.SampledFrames(frames[indices], indices, self.fps), metrics)

    def compare(self, prompt: str, pairs: Sequence[Pair]) -> list[Record]:
        expected = self.get_expected(prompt)
        verdicts = decide(self.model, prompt, expected, pairs)
        details = {"expected": expected._asdict(), "labelled_by": self.model.name}
        records: list[Record] = [
            verdict._asdict() | {"metrics": [a.metrics, b.metrics]} | details
            for verdict, (a, b) in zip(verdicts, pairs, strict=True)
        ]
        if self.cfg.explain:
            indices = [i for i, x in enumerate(verdicts) if x.level == 2 and x.confidence > LOW]
            questions = [build_comparison(prompt, expected, pairs[i]) for i in indices]
            for i, text in zip(indices, self.model.generate(questions, REASON_TOKENS), strict=True):
                winner = "AB"[records[i]["winner"]]
                records[i]["reason"] += f" With the winner as {winner} it said: {text.strip()}"
        return records

    def table_one(self, prompt: str, a: VideoFeatures, b: VideoFeatures) -> Record:
        """Return whether each of Table 1's evaluators picks video A, which the person chose."""
        plain = self.model, prompt, None
        guided = self.model, prompt, self.get_expected(prompt)
        plain_verdict = check_law_compliance(*ask_both_orders(*plain, [(a, b)])[0])
        return {
            "MLLM, absolute": rate_video(*plain, a) > rate_video(*plain, b),
            "MLLM, relative": plain_verdict is not None and plain_verdict.winner == 0,
            "PCE, absolute": rate_video(*guided, a) > rate_video(*guided, b),
            "PCE, relative": decide(*guided, [(a, b)])[0].winner == 0,
        }


# Add custom judges (kit.Judge or kit.RewardFunction) and scorers here, or pass FILE.py:NAME.
JUDGES: dict[str, Callable] = {"miniwan": OracleJudge}
SCORERS: dict[str, Callable] = {"miniwan": OracleScorer}


def make_labeller(
    directory: Path, judging: JudgeConfig, scoring: ScorerConfig, clip_options: ClipOptions
) -> kit.Labeller:
    """The judge and the scorer default to miniwan's oracles if it generated the directory."""
    method = kit.Method(SCRIPT, PCE, semantic_score, JUDGES, SCORERS)
    return kit.Labeller(method, directory, judging, scoring, clip_options)


# The commands -------------------------------------------------------------------------------------

AsJson = Annotated[bool, tyro.conf.arg(name="json", help="Print the result as JSON.")]
Sampling = Flat[kit.GenerationConfig]
Columns = Annotated[tuple[str, ...], tyro.conf.arg(help="Column names, such as prompt=caption.")]


def generate(
    prompts: Path,
    out: Path,
    sampling: Sampling,
    candidates: int = 2,
    count: int | None = None,
    columns: Columns = (),
) -> None:
    """Generate candidate videos for each prompt.

    Args:
        prompts: A .txt file with a prompt on each line, or a manifest with a prompt column.
        out: The directory for the videos and for their manifest, candidates.jsonl.
        candidates: The number of videos for each prompt.
        count: Draw this many prompts, and repeat them if there are too few. None takes each once.
    """
    texts = kit.draw_prompts(kit.read_prompts(prompts, columns), count, sampling.seed)
    kit.generate_candidates(sampling, texts, candidates, out, fast.load_sampling_backend)


def label(
    data: Path,
    out: Path,
    judging: Flat[JudgeConfig],
    scoring: Flat[ScorerConfig],
    clip_options: Flat[ClipOptions],
    columns: Columns = (),
    video_dir: kit.VideoDirectory = None,
    winner_values: kit.WinnerValues = kit.WINNER_VALUES,
) -> None:
    """Judge and score pairs of each prompt's candidates. A video is in at most three pairs.

    Args:
        data: A manifest with the columns prompt and videos, such as `generate` writes. A row that
            also has a winner, or rewards with a number for each video, needs no judge.
        out: The .jsonl file for the confident pairs. All pairs go to a .verdicts.jsonl beside it.
    """
    source = kit.DataSource(data, columns, video_dir, winner_values)
    labeller = make_labeller(source.directory, judging, scoring, clip_options)
    kit.label_pairs(labeller, source, out, MEDIUM)


def score(
    data: Path,
    out: Path,
    scoring: Flat[ScorerConfig],
    clip_options: Flat[ClipOptions],
    columns: Columns = (),
    video_dir: kit.VideoDirectory = None,
) -> None:
    """Add semantic scores to pairs whose winners you chose yourself.

    Args:
        data: A manifest with the columns prompt, chosen and rejected.
        out: The .jsonl file for the same pairs, with sem_chosen and sem_rejected.
    """
    source = kit.DataSource(data, columns, video_dir)
    labeller = make_labeller(source.directory, JudgeConfig(), scoring, clip_options)
    kit.score_pairs(labeller, source, out)


def judge(
    a: Path,
    b: Path,
    /,
    prompt: str,
    judging: Flat[JudgeConfig],
    clip_options: Flat[ClipOptions],
    scorer: str | None = None,
    as_json: AsJson = False,
) -> None:
    """Say which of two videos has the better physics, and why.

    Args:
        a: The first video file.
        b: The second video file.
        prompt: What the videos should show.
        scorer: A ViCLIP or X-CLIP model. If it is given, the semantic scores are printed too.
    """
    judging = replace(judging, explain=True)
    labeller = make_labeller(a.parent.parent, judging, ScorerConfig(scorer), clip_options)
    verdict = kit.judge_pair(labeller, prompt, a, b, with_scores=bool(scorer))
    print(kit.format_verdict(verdict, (a, b), MEDIUM, as_json))


def agree(
    data: Path,
    judging: Flat[JudgeConfig],
    clip_options: Flat[ClipOptions],
    columns: Columns = (),
    video_dir: kit.VideoDirectory = None,
) -> None:
    """Measure how often the judge picks the winner that a person did, as in Table 1.

    Args:
        data: Pairs that a person labelled, with the columns prompt, chosen and rejected, such as
            the review page saves. Those that it marks as not blind are left out.
    """
    source = kit.DataSource(data, columns, video_dir)
    labeller = make_labeller(source.directory, judging, ScorerConfig(), clip_options)
    kit.print_agreement(labeller, source)


def main(args: Sequence[str] | None = None) -> None:
    commands: dict[str, Callable] = {"wisa": kit.write_wisa_manifest, "generate": generate}
    commands |= {"label": label, "score": score, "judge": judge, "agree": agree}
    with kit.handle_cli_errors("Lower --judge-frames, --frames, --height or --width."):
        kit.run_subcommand(commands | {"review": kit.write_review_page}, args)


SCRIPT = kit.Script(globals())  # A result is reused only while the code that it uses is unchanged.

if __name__ == "__main__":
    main()
