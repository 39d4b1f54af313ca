"""Two judges that read a miniwan clip's pixels: one for physics and one for semantics.

Clips are uint8 (N, FRAMES, side, side, 3), at either of the world's two sizes. Distances are in
the world's units.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from miniwan import world
from miniwan.world import BOX, COLOURS, FRAMES, OPENING, RADII, SHAPES, SIZE, SMALL_SIZE
from psdpo_kit.core.errors import UserError

VERSION = 1  # Raise this when an oracle gives another result for the same frames.
WINDOW = torch.arange(-7.0, 8.0)  # The offsets of the window that follows the object.
TOLERANCE = 2.0  # A track that stays this close to a plausible one, as an RMS, is plausible.


class Detection(NamedTuple):
    """Where the object is in each frame, and what it looks like in the opening frames."""

    x: Tensor  # (N, FRAMES)
    y: Tensor  # (N, FRAMES)
    area: Tensor  # (N, FRAMES)
    appearance: Tensor  # (N, 3, 15, 15), centred on the object


def detect_object(clips: Tensor) -> Detection:
    if clips.shape[1:] not in [(FRAMES, side, side, 3) for side in (SIZE, SMALL_SIZE)]:
        sizes = f"{SIZE}x{SIZE} or {SMALL_SIZE}x{SMALL_SIZE}"
        raise UserError(f"miniwan's oracles read only {FRAMES} frames of {sizes}.")
    frames = F.avg_pool2d(clips.flatten(0, 1).movedim(-1, 1) / 255, clips.shape[2] // BOX)
    # Codec noise is under 0.1.
    rgb = ((frames - 0.1) / 0.9).clamp(min=0).unflatten(0, (-1, FRAMES))
    coverage = rgb.amax(2)
    centres = torch.arange(BOX) + 0.5
    area = coverage.sum((2, 3))
    x, y = ((coverage.sum(axis) * centres).sum(2) / area.clamp(min=1e-6) for axis in (2, 3))
    xs = x[:, :OPENING].reshape(-1, 1, 1) + WINDOW
    ys = y[:, :OPENING].reshape(-1, 1, 1) + WINDOW[:, None]
    grid = torch.stack(torch.broadcast_tensors(xs, ys), -1) * 2 / BOX - 1
    windows = F.grid_sample(rgb[:, :OPENING].flatten(0, 1), grid, align_corners=False)
    return Detection(x, y, area, windows.unflatten(0, (-1, OPENING)).mean(1))


# Physics ------------------------------------------------------------------------------------------


@functools.cache
def build_plausible_tracks(radius: float) -> tuple[Tensor, Tensor]:
    """Return the horizontal and the vertical tracks that the laws allow, on a grid of starts."""
    x = torch.cartesian_prod(torch.arange(4, 28.1, 0.4), torch.arange(-2.6, 2.61, 0.05))
    y = torch.cartesian_prod(torch.arange(5, 21.1, 0.25), torch.arange(-1.5, 1.51, 0.05))
    xs = world.simulate_horizontal(x[:, 0], x[:, 1], radius)
    return xs, world.simulate_vertical(y[:, 0], y[:, 1], radius)


def compute_track_error(detection: Detection) -> Tensor:
    """Return each track's RMS distance from the nearest plausible track of either radius."""
    distances = []
    for radius in RADII.values():
        xs, ys = build_plausible_tracks(radius)
        x_errors, y_errors = torch.cdist(detection.x, xs), torch.cdist(detection.y, ys)
        distances.append(torch.hypot(x_errors.amin(1), y_errors.amin(1)) / FRAMES**0.5)
    return torch.stack(distances).amin(0)


def compute_range(track: Tensor) -> Tensor:
    return track.amax(-1) - track.amin(-1)


def stops_in_mid_air(detection: Detection) -> Tensor:
    """Over five frames, even the top of a bounce moves by 1.6 units."""
    x, y = detection.x.unfold(1, 5, 1), detection.y.unfold(1, 5, 1)
    in_the_air = y.mean(2) < BOX - RADII["large"] - 2
    return (in_the_air & (torch.hypot(compute_range(x), compute_range(y)) < 1)).any(1)


def turns_in_mid_air(detection: Detection) -> Tensor:
    """A turn is a furthest point that is reached and then left, well short of the wall."""
    turns = []
    for x in detection.x, BOX - detection.x:
        advance = x - x.cummin(1).values
        retreat = x - x.flip(1).cummin(1).values.flip(1)
        furthest = x == F.max_pool1d(x, 5, 1, 2)
        short = x < BOX - RADII["large"] - 3
        turns.append((furthest & short & (advance > 1) & (retreat > 1.5)).any(1))
    return turns[0] | turns[1]


def gains_energy(detection: Detection) -> Tensor:
    """A plausible bounce keeps 64% of its height. This finds one that keeps over 90%.

    The ceiling may cut such a bounce short, so a rise that is quicker than any fall counts too.
    """
    height = BOX - sum(RADII.values()) / 2 - detection.y
    landed = (height < 3).cummax(1).values
    too_high = height.where(landed, 0).amax(1) > 0.9 * height.where(~landed, 0).amax(1) + 0.5
    too_quick = (height[:, 2:] - height[:, :-2]).amax(1) / 2 > 5  # A plausible rise is under 4.
    return too_high | too_quick


def classify_faults(clips: Tensor) -> list[str]:
    """Return each clip's first fault in the order below, or world.LAWFUL. No prompt is read."""
    detection = detect_object(clips)
    initial_area = detection.area[:, :OPENING].mean(1)
    checks = {
        "shows no single object": ~shows_one_object(detection),
        "vanishes": detection.area.amin(1) < 0.4 * initial_area,
        "stands still": torch.hypot(compute_range(detection.x), compute_range(detection.y)) < 2.5,
        "floats": compute_range(detection.y) < 3,
        "stops in mid-air": stops_in_mid_air(detection),
        "turns in mid-air": turns_in_mid_air(detection),
        "gains energy": gains_energy(detection),
        "moves erratically": compute_track_error(detection) > TOLERANCE,
        world.LAWFUL: torch.ones(len(clips), dtype=torch.bool),
    }
    first = torch.stack(list(checks.values())).byte().argmax(0)
    return [list(checks)[index] for index in first]


def shows_one_object(detection: Detection) -> Tensor:
    """The shapes cover from 20 to 81 square units."""
    return (detection.area[:, :OPENING].mean(1) > 10) & (detection.area.amax(1) < 130)


def score_physics(clips: Tensor) -> Tensor:
    """Return 1 for a plausible clip and 0 for any other, so that precision earns nothing."""
    return torch.tensor([float(fault == world.LAWFUL) for fault in classify_faults(clips)])


# Semantics ----------------------------------------------------------------------------------------


def classify_attributes(detection: Detection) -> list[Tensor]:
    """For each of world.ATTRIBUTES, return how far the clips show each value, as (N, values)."""
    forms = [
        (0.5 - world.compute_signed_distance(shape, radius, WINDOW, WINDOW[:, None])).clamp(0, 1)
        for radius in RADII.values()
        for shape in SHAPES
    ]
    # The windows are resampled and averaged over time, so the templates are blurred alike.
    blur = torch.outer(*[torch.tensor([1.0, 4.0, 1.0])] * 2)
    templates = F.conv2d(torch.stack(forms)[:, None], blur[None, None], padding=1)
    appearance = detection.appearance
    similarity = F.normalize(appearance.amax(1).flatten(1)) @ F.normalize(templates.flatten(1)).T
    form = (200 * similarity).softmax(1).unflatten(1, (len(RADII), len(SHAPES)))
    hue = F.normalize(appearance.sum((2, 3))) @ F.normalize(torch.tensor([*COLOURS.values()])).T

    def soft_threshold(value: Tensor, threshold: float, softness: float) -> Tensor:
        below = torch.sigmoid((threshold - value) / softness)
        return torch.stack([below, 1 - below], 1)

    height = soft_threshold(detection.y[:, 0], 12, 0.3)
    side = soft_threshold(detection.x[:, 0], BOX / 2, 0.5)
    speed = (detection.x[:, OPENING - 1] - detection.x[:, 0]).abs() / (OPENING - 1)
    is_moving = soft_threshold(speed, 0.2, 0.03)[:, 1:]  # Standing still is neither slow nor quick.
    speed_scores = soft_threshold(speed, 1.15, 0.05) * is_moving
    return [form.sum(2), (40 * hue).softmax(1), form.sum(1), height, side, speed_scores]


def score_semantics(clips: Tensor, prompts: Sequence[str]) -> Tensor:
    """Return the fraction of the prompt's six attributes that each clip shows, from 0 to 1.

    Only the opening frames are read, so a fault later in the clip costs no semantics.
    """
    if unknown := [prompt for prompt in prompts if prompt not in world.SCENES]:
        raise UserError(
            f"miniwan's oracles know prompts like {world.TRAIN_PROMPTS[0]!r}, not {unknown[0]!r}. "
            "For other prompts, use --scorer microsoft/xclip-base-patch32."
        )
    detection = detect_object(clips)
    attributes = classify_attributes(detection)
    expected = zip(*(world.SCENES[prompt] for prompt in prompts), strict=True)
    checks = [
        scores[range(len(clips)), [values.index(word) for word in words]]
        for scores, values, words in zip(attributes, world.ATTRIBUTES, expected, strict=True)
    ]
    return torch.stack(checks).mean(0) * shows_one_object(detection)
