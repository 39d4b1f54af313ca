"""The reference's errors do not depend on the policy, so a sweep needs to compute them only once.

β magnifies rounding, and rounding differs by device, kernel, precision and batch shape. So a key
covers the batch's bytes, the model, the script, and the bits that this process computes for a fixed
batch of the same shape. Those bits also identify the code of the kit and of the libraries.
"""

import hashlib
from collections.abc import Callable

import torch
from torch import Tensor

import fast
from psdpo_kit.core import provenance
from psdpo_kit.wan.cache import TensorCache


def hash_tensors(*tensors: Tensor) -> str:
    hasher = hashlib.sha256()
    for tensor in tensors:
        hasher.update(f"{tensor.dtype}{tensor.shape}".encode())
        hasher.update(tensor.detach().cpu().contiguous().view(torch.uint8).numpy().data)
    return hasher.hexdigest()


def get_inputs(batch: fast.Batch) -> tuple[Tensor, ...]:
    return batch.latents, batch.text, batch.noise, batch.sigma


def get_versions(batch: fast.Batch) -> list[tuple[int, int]]:
    """Identify a batch's tensors without reading them. An in-place operation raises `_version`."""
    return [(id(tensor), tensor._version) for tensor in get_inputs(batch)]


def build_fixed_batch[B: fast.Batch](batch: B) -> B:
    generator = torch.Generator().manual_seed(0)
    shapes = batch.latents.shape, (len(batch.text), 8, batch.text.shape[2]), batch.noise.shape
    drawn = (torch.randn(shape, generator=generator).to(batch.sigma.device) for shape in shapes)
    latents, text, noise = drawn
    sigma = torch.full_like(batch.sigma, 0.7)
    return batch._replace(latents=latents, text=text, noise=noise, sigma=sigma)


class ReferenceErrorCache[B: fast.Batch]:
    """Caches `compute_errors` on disk. After a shape's first batch, a step never waits for it.

    A batch is hashed on the host, in `to_device`, and a step's new errors stay on the device until
    `flush`. `watched` are weights that may change. If there are any, each lookup reads their sums.
    """

    def __init__(
        self,
        compute_errors: Callable[[B], Tensor],
        to_device: Callable[[B], B],
        cache: TensorCache,
        identity: str,
        watched: list[Tensor],
    ) -> None:
        self.compute_errors = compute_errors
        self.copy_batch = to_device
        self.cache = cache
        self.identity = identity
        self.watched = watched
        self.rounding_hashes: dict[torch.Size, str] = {}
        self.pending: dict[str, Tensor] = {}
        self.versions: list[tuple[int, int]] = []

    def to_device(self, batch: B) -> B:
        self.batch_hash = hash_tensors(*get_inputs(batch))
        self.batch = self.copy_batch(batch)  # This reference keeps the tensors' ids unique.
        self.versions = get_versions(self.batch)
        self.is_training = torch.is_grad_enabled()
        return self.batch

    def get_errors(self, batch: B) -> Tensor:
        if get_versions(batch) != self.versions:  # An edit has changed the batch on the device.
            return self.compute_errors(batch)
        shape = batch.latents.shape
        if shape not in self.rounding_hashes:
            fixed_errors = self.compute_errors(build_fixed_batch(batch))
            self.rounding_hashes[shape] = hash_tensors(fixed_errors)
        sums = [weight.sum(dtype=torch.float32) for weight in self.watched]
        inputs = self.batch_hash, torch.stack(sums).tolist() if sums else []
        rounding = self.rounding_hashes[shape]
        key = provenance.hash_values("reference", self.identity, rounding, inputs)
        if (stored := self.cache.get(key)) is not None:
            stored = stored.pin_memory() if batch.latents.is_cuda else stored
            return stored.to(batch.latents.device, non_blocking=batch.latents.is_cuda)
        errors = self.compute_errors(batch)
        self.pending[key] = errors.clone()  # The caller may change its result in place.
        if not self.is_training:
            self.flush()
        return errors

    def flush(self) -> None:
        while self.pending:
            key, errors = self.pending.popitem()
            self.cache[key] = errors.cpu()
