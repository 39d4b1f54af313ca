"""miniwan's world: one shape falls and bounces in a box, and often breaks a law of physics.

The faults are put into the pretraining clips on purpose, so that training has faults to remove.
Positions are in units from the top left corner of the box, and time is in frames. A unit is two
pixels at the model's native size, and one pixel at the small size.
"""

import itertools
import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

BOX = 32
SIZE, SMALL_SIZE = 64, 32  # pixels
FRAMES, FPS = 17, 8
GRAVITY, RESTITUTION = 0.8, 0.8

RADII = {"small": 3.6, "large": 5.0}
COLOURS = {
    "red": (1.0, 0.1, 0.1),
    "green": (0.1, 1.0, 0.1),
    "blue": (0.15, 0.3, 1.0),
    "yellow": (1.0, 1.0, 0.1),
    "purple": (0.9, 0.1, 1.0),
    "white": (1.0, 1.0, 1.0),
}
SHAPES = ("ball", "square", "cross", "ring")
HEIGHTS = {"high": (7.0, 10.5), "low": (13.5, 17.0)}
SIDES = ("left", "right")
SPEEDS = {"slowly": (0.4, 0.9), "quickly": (1.4, 2.0)}
ATTRIBUTES = (tuple(RADII), tuple(COLOURS), SHAPES, tuple(HEIGHTS), SIDES, tuple(SPEEDS))

LAWFUL = "lawful"  # The label of a physically plausible clip.
FAULTS = (
    "floats",
    "stops in mid-air",
    "turns in mid-air",
    "vanishes",
    "gains energy",
    "stands still",
)
# The probability of a plausible clip when none, one or both of "high" and "quickly" apply. A video
# that ignores those words is therefore more often plausible, so physics and semantics conflict.
LAWFUL_PROBABILITIES = 0.6, 0.35, 0.15
OPENING = 5  # No object stops, turns or vanishes before it has been seen for this many frames.


class Scene(NamedTuple):
    size: str
    colour: str
    shape: str
    height: str
    side: str
    speed: str

    @property
    def prompt(self) -> str:
        return "a {} {} {} starts {} on the {} and moves {}".format(*self)


SCENES = {scene.prompt: scene for scene in map(Scene._make, itertools.product(*ATTRIBUTES))}
# A quarter of the prompts is kept for evaluation, and never appears in a preference pair.
_SHUFFLED = random.Random(0).sample(list(SCENES), len(SCENES))
TEST_PROMPTS = _SHUFFLED[: len(SCENES) // 4]
TRAIN_PROMPTS = _SHUFFLED[len(SCENES) // 4 :]


def simulate_horizontal(x: Tensor, speed: Tensor, radius: Tensor | float) -> Tensor:
    """Return the horizontal track, (N, FRAMES), between two elastic walls."""
    return reflect_track(x[:, None] + speed[:, None] * torch.arange(FRAMES), radius)


def reflect_track(x: Tensor, radius: Tensor | float) -> Tensor:
    """Fold a track that ignores the walls back into the box."""
    radius = torch.as_tensor(radius).reshape(-1, 1)
    span = BOX - 2 * radius
    return BOX - radius - ((x - radius) % (2 * span) - span).abs()


def simulate_vertical(
    start: Tensor, start_speed: Tensor, object_radius: Tensor | float, min_rebound: float = 0.0
) -> Tensor:
    """Return the vertical track, (N, FRAMES). A bounce leaves at `min_rebound` or faster."""
    substeps = 64
    dt = 1 / substeps
    # Each of the many operations is on a few values, for which NumPy is several times as fast.
    y, speed, radius = (np.asarray(x, np.float32) for x in (start, start_speed, object_radius))
    floor = BOX - radius
    track = []
    for step in range((FRAMES - 1) * substeps + 1):
        if step % substeps == 0:
            track.append(y)
        y = y + speed * dt + GRAVITY * dt**2 / 2
        speed = speed + GRAVITY * dt
        landed = (y > floor) & (speed > 0)
        y = np.where(landed, floor - RESTITUTION * (y - floor), y)
        speed = np.where(landed, -np.maximum(RESTITUTION * speed, min_rebound), speed)
        speed = np.where((y < radius) & (speed < 0), -RESTITUTION * speed, speed)
    return torch.from_numpy(np.stack(track, 1))


def simulate(scenes: Sequence[Scene], faults: Sequence[str], rng: random.Random) -> Tensor:
    """Return x, y and visibility, (N, 3, FRAMES), from random starts that fit the scenes."""
    starts = [
        (
            RADII[scene.size],
            rng.uniform(6, 12),
            rng.uniform(*SPEEDS[scene.speed]),
            rng.uniform(*HEIGHTS[scene.height]),
            rng.uniform(-1, 0),
        )
        for scene in scenes
    ]
    radii, x_starts, x_speeds, y_starts, y_speeds = torch.tensor(starts).T
    xs = simulate_horizontal(x_starts, x_speeds, radii)
    ys = simulate_vertical(y_starts, y_speeds, radii)
    boosted_ys = simulate_vertical(y_starts, y_speeds, radii, min_rebound=7.5)

    time = torch.arange(FRAMES)
    tracks = []
    for scene, fault, x, y, boosted_y in zip(scenes, faults, xs, ys, boosted_ys, strict=True):
        radius = RADII[scene.size]
        # A sudden fault happens well clear of the floor, and before the object nears the far wall.
        in_mid_air = (y < BOX - radius - 3.5) & (x.cummax(0).values < BOX - radius - 6)
        onset = rng.choice([t for t in range(OPENING - 1, 11) if in_mid_air[t]] or [OPENING - 1])
        before = time <= onset
        visible = torch.ones(FRAMES)
        if fault == "floats":
            y = y[0].expand(FRAMES)
        elif fault == "stops in mid-air":
            x, y = x.where(before, x[onset]), y.where(before, y[onset])
        elif fault == "turns in mid-air":
            x = x.where(before, reflect_track(x[onset] - 1.7 * (time - onset), radius)[0])
        elif fault == "vanishes":
            visible = before.float()
        elif fault == "gains energy":
            y = boosted_y
        elif fault == "stands still":
            x, y = x[0].expand(FRAMES), y[0].expand(FRAMES)
        tracks.append(torch.stack([x if scene.side == "left" else BOX - x, y, visible]))
    return torch.stack(tracks)


def draw_fault(scene: Scene, rng: random.Random) -> str:
    """Draw what happens in a pretraining clip of this scene: LAWFUL, or one of FAULTS."""
    probability = LAWFUL_PROBABILITIES[(scene.height == "high") + (scene.speed == "quickly")]
    return LAWFUL if rng.random() < probability else rng.choice(FAULTS)


def compute_signed_distance(shape: str, radius: float, dx: Tensor, dy: Tensor) -> Tensor:
    """Return how far the point (dx, dy) lies outside the shape. It is negative inside."""
    far, near = torch.maximum(dx.abs(), dy.abs()), torch.minimum(dx.abs(), dy.abs())
    if shape == "square":
        return far - 0.9 * radius
    if shape == "cross":
        return torch.maximum(far - radius, near - 0.35 * radius)
    if shape == "ring":
        return (torch.hypot(dx, dy) - 0.75 * radius).abs() - 0.25 * radius
    return torch.hypot(dx, dy) - radius


def render(scenes: Sequence[Scene], tracks: Tensor, size: int = SIZE) -> Tensor:
    """Draw each scene's shape along its track, as uint8 (N, FRAMES, size, size, 3)."""
    scale = size / BOX
    centres = (torch.arange(size) + 0.5) / scale
    clips = []
    for scene, (x, y, visible) in zip(scenes, tracks[..., None, None], strict=True):
        dx, dy = centres - x, centres[:, None] - y
        distance = compute_signed_distance(scene.shape, RADII[scene.size], dx, dy)
        coverage = visible * (0.5 - scale * distance).clamp(0, 1)
        colour = torch.tensor(COLOURS[scene.colour])
        clips.append((255 * coverage[..., None] * colour).round().byte())
    return torch.stack(clips)
