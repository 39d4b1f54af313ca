"""miniwan's world and its oracles."""

import random
from collections import Counter

import pytest
import torch

from miniwan import oracles, scoring, world
from psdpo_kit.core import video

SCENES = list(world.SCENES.values())[::5]
PROMPTS = [scene.prompt for scene in SCENES]


def simulate_tracks(fault, scenes=SCENES, seed=0):
    return world.simulate(scenes, [fault] * len(scenes), random.Random(seed))


TRACKS = simulate_tracks(world.LAWFUL)
CLIPS = world.render(SCENES, TRACKS)


def test_the_simulation_obeys_its_laws():
    y = world.simulate_vertical(torch.tensor([7.0]), torch.tensor([0.0]), 5.0)[0]
    assert y[:8].tolist() == pytest.approx([7 + 0.4 * t * t for t in range(8)], abs=1e-3)
    assert y[8:].min() == pytest.approx(27 - 20 * 0.8**2, abs=0.2)  # A bounce keeps 64%.
    x = world.simulate_horizontal(torch.tensor([23.0]), torch.tensor([2.0]), 5.0)[0]
    assert x[:5].tolist() == [23, 25, 27, 25, 23]


@pytest.mark.parametrize("size", [world.SIZE, world.SMALL_SIZE])
@pytest.mark.parametrize("fault", [world.LAWFUL, *world.FAULTS])
def test_each_fault_is_detected_and_keeps_semantics(fault, size):
    clips = world.render(SCENES, simulate_tracks(fault), size)
    assert set(oracles.classify_faults(clips)) == {fault}
    assert set(oracles.score_physics(clips).tolist()) == {fault == world.LAWFUL}
    expected = 5 / 6 if fault == "stands still" else 1  # It moves neither slowly nor quickly.
    assert oracles.score_semantics(clips, PROMPTS).tolist() == pytest.approx(
        [expected] * 77, abs=0.04
    )


def test_physics_ignores_subpixel_jitter_and_compression(tmp_path):
    jitter = torch.rand(TRACKS.shape, generator=torch.Generator().manual_seed(0)) - 0.5
    jitter[:, 2] = 0  # A unit is two pixels, so this moves the object by up to one.
    clips = world.render(SCENES, TRACKS + jitter)
    assert oracles.score_physics(clips).min() == 1
    video.write_video(path := tmp_path / "a.mp4", clips[0].numpy(), world.FPS)
    clip = video.ClipSpec(world.FRAMES, world.SIZE, world.SIZE, world.FPS)
    assert scoring.score_files([path], PROMPTS[:1], clip)[0, 0] == 1


def test_unprompted_plausible_motion_passes():
    starts = [10.0, 20], [-2.4, 0, 0.2], [6.0, 12, 19], [0.0, 1]
    x, x_speed, y, y_speed = torch.cartesian_prod(*map(torch.tensor, starts)).T
    for scene in SCENES[0], SCENES[-1]:
        radius = world.RADII[scene.size]
        xs, ys = (
            world.simulate_horizontal(x, x_speed, radius),
            world.simulate_vertical(y, y_speed, radius),
        )
        tracks = torch.stack([xs, ys, torch.ones_like(ys)], 1)
        assert set(oracles.classify_faults(world.render([scene] * len(x), tracks))) == {
            world.LAWFUL
        }


@pytest.mark.parametrize(
    "clips",
    [
        pytest.param(CLIPS * 0, id="empty"),
        pytest.param(CLIPS * 0 + 255, id="flooded"),
        pytest.param(CLIPS.flip(2), id="upside down"),
        pytest.param(CLIPS[:, torch.arange(17) * 7 % 17], id="shuffled"),
        pytest.param(CLIPS[:, torch.arange(17) // 2], id="weak gravity"),
    ],
)
def test_unseen_faults_are_detected(clips):
    assert oracles.score_physics(clips).max() == 0


def test_a_clip_without_an_object_has_no_semantics():
    for level in 0, 255:
        assert oracles.score_semantics(CLIPS * 0 + level, PROMPTS).max() == 0


@pytest.mark.parametrize(
    "field, values", [*zip(world.Scene._fields, world.ATTRIBUTES, strict=True)]
)
def test_each_wrong_attribute_costs_a_sixth_of_semantics_and_no_physics(field, values):
    wrong = [s._replace(**{field: values[values.index(getattr(s, field)) - 1]}) for s in SCENES]
    clips = world.render(wrong, simulate_tracks(world.LAWFUL, wrong, 1))
    assert oracles.score_semantics(clips, PROMPTS).tolist() == pytest.approx([5 / 6] * 77, abs=0.03)
    assert oracles.score_physics(clips).min() == 1


def test_pretraining_fault_rates():
    rng = random.Random(0)

    def estimate_plausible_fraction(scenes):
        draws = [world.draw_fault(scene, rng) for scene in scenes for _ in range(40)]
        return draws.count(world.LAWFUL) / len(draws)

    hard = [scene for scene in SCENES if (scene.height, scene.speed) == ("high", "quickly")]
    assert (
        estimate_plausible_fraction(hard) < 0.2 < 0.3 < estimate_plausible_fraction(SCENES) < 0.45
    )


def test_diversity_counts_only_plausible_videos():
    shifts = torch.tensor([[-1.0, 0, 0], [1, 0, 0], [0, 0, 0], [0, 0, 0]])[..., None]
    slow = world.Scene("small", "red", "ball", "high", "left", "slowly")
    tracks = simulate_tracks(world.LAWFUL, [slow]).expand(4, -1, -1) + shifts
    moving = scoring.score_clips(world.render([slow] * 4, tracks), [slow.prompt])
    tracks[2:] = simulate_tracks("stands still", [slow] * 2)
    half = scoring.score_clips(world.render([slow] * 4, tracks), [slow.prompt])
    assert (moving.physics, half.physics) == (1, 0.5)
    assert (moving.diversity, half.diversity) == pytest.approx([(2 / 3) ** 0.5, 2**0.5], abs=0.02)
    assert half.motion == pytest.approx(moving.motion / 2, abs=0.01)


def test_oracle_version_matches_golden_results():
    """Stored scores and verdicts are keyed on VERSION. If these results change, raise it."""
    rng = random.Random(0)
    tracks = world.simulate(SCENES, [world.draw_fault(scene, rng) for scene in SCENES], rng)
    jitter = [rng.gauss(0, 0.7) for _ in range(tracks[:, :2].numel())]  # Many are near a threshold.
    tracks[:, :2] += torch.tensor(jitter).view(-1, 2, world.FRAMES)
    clips = world.render(SCENES, tracks)
    expected = {"lawful": 18, "floats": 16, "gains energy": 10, "moves erratically": 1}
    expected |= {"stops in mid-air": 1, "turns in mid-air": 22, "vanishes": 9}
    assert (oracles.VERSION, Counter(oracles.classify_faults(clips))) == (1, expected)
    assert oracles.score_semantics(clips, PROMPTS).mean().item() == pytest.approx(0.96969, abs=1e-4)


def test_the_model_is_small(pretrained):
    assert sum(path.stat().st_size for path in pretrained.directory.rglob("*")) < 10e6
