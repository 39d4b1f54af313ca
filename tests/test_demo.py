"""The demo as it is shipped: training on miniwan's own videos improves their physics."""

import re

from PIL import Image

import psdpo_min
from miniwan import world
from psdpo_kit.core import manifest, storage


def test_demo_beats_its_control_and_reruns_with_new_options(tmp_path, capsys, monkeypatch):
    psdpo_min.main(["--out", str(tmp_path)])
    output = capsys.readouterr()
    assert "Back end: fast" in output.out and output.err.count("\r") < 10
    rows = re.findall(r"^Over (?:before|control): (.*)", output.out, re.M)
    before, control = ([*map(float, re.findall(r"[-+][\d.]+", row))] for row in rows)
    assert before[1] > 0.05 and control[1] > 0  # The bottom of each interval for physics.
    assert before[3] > -0.05  # The mean change in semantics.
    assert Image.open(tmp_path / "before_after.gif").n_frames == world.FRAMES
    trained_on = set(manifest.read_prompts(next(tmp_path.glob("candidates-*/pairs.jsonl"))))
    assert trained_on and not trained_on & set(world.TEST_PROMPTS)

    first = (tmp_path / "lora.safetensors").read_bytes()
    for variable in "CC", "CXX":  # Triton needs the first, and Inductor on a CPU the second.
        monkeypatch.setenv(variable, "no-such-compiler")
    monkeypatch.setattr("miniwan.demo.HELD_OUT", world.TEST_PROMPTS[:2])
    psdpo_min.main(
        ["--out", str(tmp_path), "--objective", "dpo", "--steps", "2", "--batch-size", "2"]
    )
    assert len(storage.read_log(tmp_path / "metrics.jsonl")) == 2
    assert first in [path.read_bytes() for path in tmp_path.glob("try-*/lora.safetensors")]
    assert "Back end: plain" in capsys.readouterr().out
