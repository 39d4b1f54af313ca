"""Gradient checkpointing: what a block saves for its backward pass, and what it recomputes."""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils.checkpoint import CheckpointPolicy as Policy
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts


def select_checkpoint_policy(
    level: str, context: Any, op: Any, *args: Any, **options: Any
) -> Policy:
    """Decide whether to keep an op's result. Each attention back end has an op name of its own."""
    if "scaled_dot_product" in str(op):
        # Cross-attention has few keys, so it is cheap to redo. Self-attention is the last to go.
        keep = level == "pointwise" or statically_known_true(args[0].shape[2] == args[1].shape[2])
    else:
        # A linear layer's result is that of the op which adds its adapters to the frozen part.
        is_addmm = str(op).startswith("aten.addmm") and args[0].ndim == 2
        keep = level == "pointwise" and (is_addmm or "lora_linear" in str(op))
    return Policy.MUST_SAVE if keep else Policy.PREFER_RECOMPUTE


def run_checkpointed(level: str, function: Callable, *args: Any) -> Any:
    if level == "none":
        return function(*args)
    if level == "all":
        return checkpoint(function, *args, use_reentrant=False)
    return checkpoint(function, *args, use_reentrant=False, context_fn=CONTEXTS[level])


CONTEXTS = {
    level: functools.partial(
        create_selective_checkpoint_contexts, functools.partial(select_checkpoint_policy, level)
    )
    for level in ("pointwise", "linear")
}


def describe_levels(levels: list[str]) -> str:
    return ", ".join(
        f"{level} in {n} of {len(levels)} blocks" for level, n in Counter(levels).items()
    )
