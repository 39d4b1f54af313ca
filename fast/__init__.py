"""What --fast switches on. The scripts define the result, and this package gets there sooner.

Its modules are imported only when they are used, so the plain path depends on none of them.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from psdpo_kit import wan
from psdpo_kit.core.provenance import Script
from psdpo_kit.wan.cache import TensorCache
from psdpo_kit.wan.sampling import Accelerator

# Together, these compute each video's error alone, from nothing but the model and the batch.
ERROR_DEFINITIONS = "add_noise", "velocity_error", "Policy", "flow_errors"
# Hashes of the definitions that fast/ was tested against. Change one only with its fast version.
TESTED_HASHES = {
    "add_noise": "a0e4ce2e0fec4dcb",
    "velocity_error": "c2dc63766da18ef6",
    "Policy": "4909cf7bb5c0ea95",
    "flow_errors": "dc2c976de5e3040c",
    "psdpo_loss": "a3f71f6659c82f0e",
}


class Policy(Protocol):
    """The script's Policy."""

    transformer: Any
    dtype: torch.dtype
    weights: dict[str, Tensor]
    layers: Mapping[str, Any]

    def __call__(self, noisy: Tensor, sigma: Tensor, text: Tensor) -> Tensor: ...


class Batch(Protocol):
    """The fields of the script's Batch that an error depends on."""

    @property
    def latents(self) -> Tensor: ...
    @property
    def text(self) -> Tensor: ...
    @property
    def noise(self) -> Tensor: ...
    @property
    def sigma(self) -> Tensor: ...
    def _replace(
        self, *, latents: Tensor = ..., text: Tensor = ..., noise: Tensor = ..., sigma: Tensor = ...
    ) -> Self: ...


class ScriptFunctions[P, B](NamedTuple):
    """The trainer's functions that have a faster version."""

    add_noise: Callable[[Tensor, Tensor, Tensor], Tensor]
    velocity_error: Callable[[Tensor, Tensor, Tensor], Tensor]
    flow_errors: Callable[[P, B], Tensor]
    psdpo_loss: Callable[..., tuple[Tensor, Tensor]]
    to_device: Callable[[B], B]


def list_edited(script: Script, *names: str) -> list[str]:
    """Return those of these definitions whose source differs from the tested one."""
    hashes = script.hash_definitions()
    return [name for name in names if hashes.get(name) != TESTED_HASHES[name]]


def splits_pairs(script: Script) -> bool:
    """Return whether --fast can pass a pair's videos through the model one at a time."""
    return not list_edited(script, *ERROR_DEFINITIONS)


def has_compiler() -> bool:
    """Return whether this machine has what --fast needs, on the device that it would select."""
    from fast import checks

    return checks.find_missing_tool(cuda=torch.cuda.is_available()) is None


def check(pretrained: wan.PretrainedWan) -> None:
    """Fail now, and not after hours of encoding, if --fast cannot work here."""
    from fast import checks

    checks.check_tools()
    checks.check_block_equivalence(pretrained.config)


def accelerate_training[P: Policy, B: Batch](
    script: Script,
    plain: ScriptFunctions[P, B],
    policy: P,
    optimizer: torch.optim.Optimizer,
    recompute: str,
    store: tuple[TensorCache, str] | None,
) -> ScriptFunctions[P, B]:
    """Compile the policy in place, and replace the unedited functions by faster equivalents.

    `store` is a cache for the reference's errors, and a hash of the reference.
    """
    from fast import training

    return training.accelerate_training(script, plain, policy, optimizer, recompute, store)


def load_sampling_backend(pretrained: wan.PretrainedWan) -> Accelerator:
    """Check that --fast can work, and return the function that speeds up a sampler in place."""
    from fast import sampling

    check(pretrained)
    return sampling.accelerate_sampler


def accelerate_vae(vae: torch.nn.Module) -> None:
    """Speed up Wan's VAE in place."""
    from fast import vae as fast_vae

    fast_vae.accelerate_vae(vae)
