"""before_after.gif: the same prompts and seeds through two models, with each fault named."""

import io
import textwrap
from collections.abc import Iterator, Mapping, Sequence

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from miniwan import oracles
from miniwan.world import BOX, FRAMES, LAWFUL

ZOOM = 4  # Pixels to one of the world's units.
CELL = ZOOM * BOX
GAP, LEFT, TOP, FOOTER = 10, 64, 50, 24
LEGEND = (
    "Clips drawn at random, with the same seeds in both rows. Dots show where the object has been."
)


def render_gif(prompts: Sequence[str], rows: Mapping[str, Tensor]) -> bytes:
    """`rows` has each row's name, and its clip for each prompt."""
    width = LEFT + len(prompts) * (CELL + GAP)
    height = TOP + len(rows) * (CELL + FOOTER + GAP) + FOOTER
    lefts = range(LEFT, width, CELL + GAP)
    tops = range(TOP, height - FOOTER, CELL + FOOTER + GAP)
    small, large = ImageFont.load_default(11), ImageFont.load_default(14)
    background = Image.new("RGB", (width, height), "white")
    draw = ImageDraw.Draw(background)
    draw.text((LEFT, height - FOOTER), LEGEND, "#555555", small)
    for left, prompt in zip(lefts, prompts, strict=True):
        draw.multiline_text((left, 4), textwrap.fill(prompt, 24), "#555555", small, spacing=2)
    for top, (name, clips) in zip(tops, rows.items(), strict=True):
        draw.text((8, top + CELL // 2), name, "black", large, anchor="lm")
        for left, fault in zip(lefts, oracles.classify_faults(clips), strict=True):
            colour = "#1a7f37" if fault == LAWFUL else "#cf222e"
            draw.text((left, top + CELL + 3), fault, colour, large)

    frames = [background.copy() for _ in range(FRAMES)]
    for top, clips in zip(tops, rows.values(), strict=True):
        for left, clip in zip(lefts, clips, strict=True):
            for frame, cell in zip(frames, draw_trail(clip), strict=True):
                frame.paste(cell, (left, top))
    buffer = io.BytesIO()
    durations = [140] * (FRAMES - 1) + [1500]
    frames[0].save(
        buffer, "GIF", save_all=True, append_images=frames[1:], duration=durations, loop=0
    )
    return buffer.getvalue()


def draw_trail(clip: Tensor) -> Iterator[Image.Image]:
    detection = oracles.detect_object(clip[None])
    points = ZOOM * torch.stack([detection.x[0], detection.y[0]], 1)
    visible = detection.area[0] > 10
    for count, frame in enumerate(clip.numpy(), 1):
        cell = Image.fromarray(frame).resize((CELL, CELL), Image.Resampling.BICUBIC)
        for point in points[:count][visible[:count]].tolist():
            ImageDraw.Draw(cell).circle(point, 1.5, "orange")
        yield cell
