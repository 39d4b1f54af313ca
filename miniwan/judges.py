"""The oracles as a judge and a scorer for pce_min.py, which calls both of them "miniwan"."""

import numpy as np
import torch

from miniwan import oracles, world
from psdpo_kit.core.manifest import Record


class OracleJudge:
    """A physically plausible video beats a faulty one. Any other pair has no winner."""

    threads = 2
    version = oracles.VERSION

    def measure(self, frames: np.ndarray) -> str:
        return oracles.classify_faults(torch.from_numpy(frames)[None])[0]

    def verdict(self, prompt: str, a: str, b: str) -> Record:
        lawful = [fault == world.LAWFUL for fault in (a, b)]
        record = {"level": 2, "metrics": [{"physics": float(is_lawful)} for is_lawful in lawful]}
        if lawful[0] == lawful[1]:
            reason = "Both are lawful." if lawful[0] else f"One object {a}, and the other {b}."
            return record | {"winner": None, "confidence": 0.1, "reason": reason}
        reason = f"The loser's object {b if lawful[0] else a}."
        return record | {"winner": lawful.index(True), "confidence": 1.0, "reason": reason}


class OracleScorer:
    version = oracles.VERSION

    def __call__(self, frames: np.ndarray, prompt: str) -> float:
        return oracles.score_semantics(torch.from_numpy(frames)[None], [prompt]).item()
