"""The guides' commands run as printed, with small models in the real ones' place."""

import re
import shlex
import shutil

import numpy as np
from conftest import ROOT, SMALL

import eval_min
import pce_min
import psdpo_min
from psdpo_kit.core import storage, video

SCRIPTS = {"psdpo_min.py": psdpo_min, "pce_min.py": pce_min, "eval_min.py": eval_min}


def read_section(heading):
    """Return a section of the training page, with its subsections."""
    return (ROOT / "docs/training.md").read_text().split(f"\n## {heading}")[1].split("\n## ")[0]


def read_commands(page):
    """Return the args of each Python command on a page, from the script's name on."""
    text = "".join(re.findall(r"```sh\n(.*?)```", page, re.S))
    if train := re.search(r'^train="(.*)"', text, re.M):
        text = text.replace("$train", train[1])
    lines = (shlex.split(line, comments=True) for line in text.replace("\\\n", "").splitlines())
    return [line[1:] for line in lines if line[0] == "python"]


def test_commands_for_user_pairs_run(scorer, server, tmp_path, monkeypatch):
    """The videos have another size, rate and subject than miniwan's, as a user's would."""
    monkeypatch.chdir(tmp_path)
    headings = "Your own pairs", "Rehearsing on a CPU", "Reading a run", "Using the LoRA"
    page = "".join(map(read_section, headings))
    header, row = re.search(r"```csv\n(.*?)\n```", page, re.S)[1].split("\n")
    rows = [row.replace("glass", thing) for thing in ("glass", "vase", "cup")]
    storage.write_file(tmp_path / "mine.csv", "\n".join([header, *rows]))
    storage.write_file(tmp_path / "prompts.txt", "A glass falls.\nA vase falls.")
    rng = np.random.default_rng(0)
    for name in (name for row in rows for name in row.split(",")[1:]):
        picture = rng.integers(0, 255, (9, 16, 3), np.uint8).repeat(4, 0).repeat(4, 1)
        video.write_video(
            tmp_path / name, np.stack([np.roll(picture, k, 0) for k in range(72)]), 24
        )
    small = ["--height", "32", "--width", "32", "--fps", "16"]
    for script, *args in read_commands(page):
        if "rehearsal" in " ".join(args):
            args = [str(scorer) if "xclip" in word else word for word in args]
        elif "--merge-lora" in args:
            args += ["--model", "miniwan"]
        elif script == "psdpo_min.py":
            args += [*small, "--model", "miniwan", "--no-fast", "--steps", "2", "--lr", "1e-5"]
            args += ["--switch-step", "0", "--batch-size", "2"]
        elif args[0] == "generate":
            args += [*small, "--model", "miniwan", "--no-fast", "--sampling-steps", "1"]
        elif args[0] == "score":
            args += [*small, "--scorer", str(scorer)]
            judge = ["--judge-url", server.url, "--flow", "dis", "--depth", "none"]
            args += judge if script == "eval_min.py" else []
        SCRIPTS[script].main(args)
    for run in "mine", "rehearsal":
        assert len(storage.read_log(tmp_path / "runs" / run / "validation.jsonl")) == 1
    assert "win rate" in (tmp_path / "report.html").read_text()
    assert (tmp_path / "rehearsal.png").exists()


def test_commands_of_paper_recipe_run(pairs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = storage.read_log(pairs)
    shutil.copytree(pairs.parent, "WISA-80K/videos")
    records = [
        {"video_name": r["video"], "captions": r["prompt"], "label": "collision"} for r in rows
    ]
    storage.write_json(tmp_path / "WISA-80K/data/wisa-80k.json", records)
    for script, *args in read_commands(read_section("The paper's recipe")):
        args = [word for word in args if word != "--fast"]  # test_fast.py covers it, at less cost.
        if script == "psdpo_min.py":
            args += ["--model", "miniwan", "--steps", "3", "--batch-size", "2", *map(str, SMALL)]
        elif args[0] == "generate":
            args += ["--model", "miniwan", *map(str, SMALL), "--sampling-steps", "4"]
            args += ["--candidates", "4"] * (script == "pce_min.py")
            args += ["--benchmark", "miniwan", "--subset", "2"] * (script == "eval_min.py")
        SCRIPTS[script].main(args)
    assert len(list(tmp_path.glob("runs/*/lora.safetensors"))) == 9
    assert (
        "physics" in (tmp_path / "report.html").read_text() and (tmp_path / "curves.png").exists()
    )


def test_links_in_docs_resolve():
    for page in ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md"):
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M) if anchor else []
            slugs = [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]
            assert not anchor or anchor in slugs, (page.name, target, anchor)
