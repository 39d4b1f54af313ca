"""Parallel execution: torchrun's ranks and collectives, and thread pools within one process."""

__lazy_modules__ = ["torch", "torch.distributed"]

import contextlib
import math
import os
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import cachetools
import torch
import torch.distributed as dist
from torch import Tensor

from psdpo_kit.core import devices

# LoRA scripts also use RANK, for the LoRA's rank, and clusters export WORLD_SIZE to any job.
RANK = int(os.environ["RANK"]) if devices.HAS_LAUNCHER else 0
WORLD_SIZE = int(os.environ["WORLD_SIZE"]) if devices.HAS_LAUNCHER else 1
INTERRUPT_TIMEOUT = 3  # Seconds that map_unordered's running calls get to finish, after Ctrl-C.


def warn_if_world_size_ignored() -> None:
    if (value := os.environ.get("WORLD_SIZE") or "1") != "1" and not devices.HAS_LAUNCHER:
        message = f"Ignoring WORLD_SIZE={value}, which torchrun did not set. Running one process."
        print(message, file=sys.stderr)


def is_main_process() -> bool:
    return RANK == 0


def init_process_group() -> None:
    """Connect to the other ranks, unless already connected."""
    if not dist.is_initialized():
        if not dist.is_torchelastic_launched():  # Nothing guarantees that the other ranks exist.
            address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
            message = f"Rank {RANK} is waiting for WORLD_SIZE={WORLD_SIZE} processes at {address}."
            print(f"{message} To run one process, unset WORLD_SIZE.", file=sys.stderr, flush=True)
        device = devices.get_device()
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        # The shards of a long job can finish hours apart. A dead rank is still detected at once.
        dist.init_process_group(backend, timeout=timedelta(days=7))
        dist.all_reduce(torch.zeros(1, device=device))  # NCCL allocates memory now, not mid-step.


def destroy_process_group() -> None:
    """Disconnect after success. After a failure, NCCL would block here indefinitely."""
    if WORLD_SIZE > 1 and dist.is_initialized():
        dist.destroy_process_group()


def shard_items[T](items: Sequence[T]) -> Sequence[T]:
    """Return this rank's shard of the items."""
    return items[RANK::WORLD_SIZE]


def all_gather_items[T](items: list[T]) -> list[T]:
    """Return the items of all ranks, on every rank."""
    if WORLD_SIZE == 1:
        return items
    init_process_group()
    shards: list[Any] = [None] * WORLD_SIZE
    dist.all_gather_object(shards, items)
    return [item for shard in shards for item in shard]


def barrier() -> None:
    all_gather_items([])


def all_reduce_sum(tensors: list[Tensor]) -> None:
    """Replace each tensor by its sum over the ranks, with a single all-reduce."""
    if WORLD_SIZE > 1:
        init_process_group()
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        dist.all_reduce(flat)
        for tensor, total in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(total.view_as(tensor))


def get_worker_count() -> int:
    """Return this rank's thread count for decoding and hashing."""
    return min(8, max(1, (os.cpu_count() or 1) // WORLD_SIZE))


def prefetch_map[T, U](
    function: Callable[[T], U], items: Iterable[T], threads: int = 1
) -> Iterator[U]:
    """Map in background threads, in order, at most `threads` results ahead of the consumer."""
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[U]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def map_unordered[T, U](
    function: Callable[[T], U], items: Sequence[T], thread_count: int
) -> Generator[tuple[T, U], None, None]:
    """Yield each item with its result as soon as it has one.

    The threads are daemons. A ThreadPoolExecutor's would make Ctrl-C wait for a hung request.
    """
    pending = deque(items)
    finished: queue.SimpleQueue = queue.SimpleQueue()

    def run_items() -> None:
        with contextlib.suppress(IndexError):  # No item is pending.
            while True:
                item = pending.popleft()
                try:
                    finished.put((item, function(item), None))
                except BaseException as error:
                    pending.clear()
                    finished.put((item, None, error))

    threads = [threading.Thread(target=run_items, daemon=True) for _ in range(thread_count)]
    try:
        for thread in threads:
            thread.start()
        for _ in items:
            item, result, error = finished.get()
            if error:
                raise error
            yield item, result
    finally:
        pending.clear()
        deadline = time.monotonic() + INTERRUPT_TIMEOUT
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join(max(0, deadline - time.monotonic()))


def memoize[**P, R](function: Callable[P, R], maxsize: float = math.inf) -> Callable[P, R]:
    """Cache as functools.lru_cache does, but let concurrent callers share one call."""
    decorator = cachetools.cached(cachetools.LRUCache(maxsize), condition=threading.Condition())
    return decorator(function)
