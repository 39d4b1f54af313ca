"""Test the review page, in Chromium if it is installed."""

import csv
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import run_command
from PIL import Image
from playwright.sync_api import sync_playwright

import pce_min
from psdpo_kit.core import manifest, pages, provenance, storage, video

MARKUP_PROMPT = "</script><img src=x onerror=alert(1)> {{ 7 * 7 }}"
CLIP = {"frames": 5, "height": 16, "width": 16, "fps": 8}


def write_pairs(directory, count, flip=False):
    """Write verdicts on two videos, for `count` prompts. The second pair has no winner."""
    order = slice(None, None, -1 if flip else 1)
    paths = [directory / "videos" / name for name in ("a #1.mp4", "b.mp4")]
    for level, path in enumerate(paths):
        video.write_video(path, np.full((5, 16, 16, 3), 200 * level, np.uint8), 8)
    per_video = {
        "video_digests": [provenance.hash_file(path) for path in paths][order],
        "metrics": [{"flow": 7.25}, {"flow": math.nan}][order],
    }
    for names, values in (
        (manifest.PAIRS, paths),
        (manifest.SCORES, (0.25, 0.5)),
        (("chosen_model", "rejected_model"), "ab"),
    ):
        per_video |= dict(zip(names, values[order], strict=True))
    verdict = {"level": 2, "reason": "<b>It floats.</b>", "labelled_by": "a judge"}
    extra = {"stretch": CLIP, "size": [16, 32], "odd": math.nan, "seed": 2**60 + 1}
    rows = [
        {"prompt": f"p{n}" if n else MARKUP_PROMPT, "confidence": 0.1 if n == 1 else 1}
        | (per_video | verdict | extra)
        for n in range(count)
    ]
    manifest.write_manifest(directory / "pairs.jsonl", rows)
    return directory / "pairs.jsonl"


def write_page(data, out, *options):
    run_command(pce_min, "review", "--data", data, "--out", out, *options)
    return Path(out).absolute().as_uri()


def save_manifest(page, directory):
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(path := directory / download.value.suggested_filename)
    return manifest.read_manifest(path, manifest.PAIRS, scored=True)


def get_choices(page):
    return page.evaluate("pairs.map(pair => getChoice(pair) ?? null)")


def wait_for_frames(page):
    """Wait until the scroll events of the previous action have been dispatched."""
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")


@pytest.fixture(scope="module")
def browser():
    if not (executable := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture
def page(browser):
    """A tab with empty storage, in a shared browser. A script error fails the test."""
    tab, errors = browser.new_page(), []
    tab.on("pageerror", lambda error: errors.append(error))
    yield tab
    tab.close()
    assert not errors


def test_blind_page_is_independent_of_winner(tmp_path):
    for name in "one", "other":
        data = write_pairs(tmp_path / "data", 12, flip=name == "other")
        write_page(data, tmp_path / name / "blind.html", "--blind")
    html = (tmp_path / "one/blind.html").read_text()
    assert html == (tmp_path / "other/blind.html").read_text()
    assert not any(word in html for word in ("floats", "a judge", "7.25", "data:image"))
    pairs = json.loads(html.split('type="application/json">')[1].split("</script>")[0])
    assert len({pair["links"][0] for pair in pairs}) == 2  # Each video is on the left sometimes.


def test_foreign_output_and_changed_videos_are_rejected(tmp_path):
    data = write_pairs(tmp_path, 1)
    out = tmp_path / "review.html"
    for text in "The user's own page", "An edited page":
        out.write_text(text)
        with pytest.raises(SystemExit, match="not created by psdpo"):
            write_page(data, out, "--blind")
        assert out.read_text() == text
        out.unlink()
        for count in 1, 2:
            write_page(write_pairs(tmp_path, count), out, "--blind")
    (tmp_path / "videos/b.mp4").write_bytes(b"another video")
    with pytest.raises(SystemExit, match=r"have changed.*\s+pairs.jsonl, row 1"):
        write_page(data, out)


def test_url_resolves_symlink_only_if_necessary(tmp_path):
    storage.write_file(target := tmp_path / "disk/runs/a.mp4", "")
    storage.write_file(tmp_path / "disk/b.mp4", "")
    (runs := tmp_path / "runs").symlink_to(target.parent)
    assert pages.get_relative_url(runs / "a.mp4", tmp_path / "page.html") == "runs/a.mp4"
    assert pages.get_relative_url(runs / "../b.mp4", tmp_path / "page.html") == "disk/b.mp4"


def test_correcting_verdicts_in_copied_directory(tmp_path, page):
    write_pairs(tmp_path / "disk", 4)
    (project := tmp_path / "project").mkdir()
    (project / "runs").symlink_to(tmp_path / "disk")
    write_page(project / "runs/pairs.jsonl", project / "review.html")
    copy = shutil.copytree(project, tmp_path / "elsewhere/unzipped")
    shutil.rmtree(tmp_path / "disk")
    page.goto((copy / "review.html").as_uri())
    cards = page.locator("article")
    assert cards.first.locator(".prompt").inner_text() == MARKUP_PROMPT
    assert "<b>It floats.</b>" in cards.first.inner_text()
    assert not page.locator("main img, main b:not(.choice)").count()
    cards.first.scroll_into_view_if_needed()
    page.wait_for_function(
        "[...document.querySelectorAll('video')].slice(0, 2).every(v => v.currentTime > 0)"
    )
    page.select_option("#confidence", label="left out")
    page.reload()
    assert cards.locator(".prompt").all_inner_texts() == ["p1"]
    page.select_option("#confidence", label="any")

    rows = manifest.read_manifest(copy / "runs/pairs.jsonl", manifest.PAIRS)
    verdict = cards.first.locator(".note").inner_text()
    cards.first.locator("figure:not(.won) button").click()
    choice, original = ("right", "left") if ": left (" in verdict else ("left", "right")
    assert cards.first.locator(".choice").inner_text() == f"Your choice: {choice}."
    assert f"by a judge: {original}" in cards.first.locator(".note").inner_text()
    for index in 2, 3:
        cards.nth(index).get_by_text("Neither").click()
    cards.nth(3).get_by_text("Undo").click()
    page.reload()
    flipped, untouched = save_manifest(page, copy / "runs")
    assert json.dumps(untouched.fields) == json.dumps(rows[3].fields)
    assert (flipped.videos, flipped.scores) == (rows[0].videos[::-1], (0.5, 0.25))
    assert flipped.fields["video_digests"] == [*map(provenance.hash_file, flipped.videos)]
    expected = {"chosen": "videos/b.mp4", "chosen_model": "b", "stretch": CLIP, "size": [16, 32]}
    expected |= {"seed": 2**60 + 1, "labelled_by": "person", "blind": False}
    assert expected.items() <= flipped.fields.items() and "reason" not in flipped.fields
    assert flipped.fields["metrics"][1] == {"flow": 7.25}

    # A GIF is displayed as an image, and a missing video is reported as missing.
    frames = [Image.new("RGB", (32, 32), colour) for colour in ("red", "blue")]
    frames[0].save(tmp_path / "a.gif", save_all=True, append_images=frames[1:])
    (tmp_path / "b.mp4").touch()
    (data := tmp_path / "pairs.csv").write_text("caption,chosen,rejected\np,a.gif,b.mp4")
    url = write_page(data, tmp_path / "r.html", "--columns", "prompt=caption")
    (tmp_path / "b.mp4").unlink()
    page.goto(url)
    assert page.get_by_text("This video is missing").get_attribute("href").endswith("/b.mp4")
    page.wait_for_function("document.querySelector('main img')?.naturalWidth == 32")


def test_blind_labels_persist_across_reload_back_and_tabs(tmp_path, page):
    data = write_pairs(tmp_path, 24)
    url = write_page(data, tmp_path / "blind.html", "--blind")
    page.add_init_script("HTMLMediaElement.prototype.play = async () => {}")  # This saves time.
    page.goto(url)
    current = page.locator(".current .prompt")
    assert not page.locator(".won").count()
    for key in ["ArrowLeft", "ArrowRight", "n", "n", "u"] + ["ArrowLeft"] * 18:
        page.keyboard.press(key)
    page.reload()
    assert current.inner_text() == "p21" and "page 2 of 2" in page.inner_text("#position")
    page.select_option("#kind", "not yet labelled")
    page.keyboard.press("ArrowRight")

    page.goto(write_page(data, tmp_path / "second person.html", "--blind"))
    assert page.inner_text("#progress") == "You labelled 0 of 24"
    page.go_back()
    assert page.input_value("#kind") == "not yet labelled" and current.inner_text() == "p22"

    with page.expect_popup() as opened:
        page.evaluate("void open(location.href)")
    other = opened.value
    other.locator("article", has_text="p23").get_by_text("Left is better").click()
    page.locator("article", has_text="p22").get_by_text("Right is better").click()
    for tab in other, page:
        tab.get_by_text("You labelled 24 of 24").wait_for()
    other.close()

    rows = save_manifest(page, tmp_path)
    links = page.evaluate("pairs.map(pair => pair.links)")
    sides = {n: int(n in (1, 21, 22)) for n in range(24) if n != 2}
    chosen = [pages.get_relative_url(row.videos[0], tmp_path / "blind.html") for row in rows]
    assert chosen == [links[n][side] for n, side in sides.items()]
    for row in rows:
        assert row.fields["blind"] is True and row.fields["stretch"] == CLIP
        assert row.fields["video_digests"] == [*map(provenance.hash_file, row.videos)]
    page.once("dialog", lambda dialog: dialog.accept())
    page.click("#clear")
    page.reload()
    assert page.inner_text("#progress") == "You labelled 0 of 24"


def test_space_and_arrow_after_click_do_not_change_clicked_pair(tmp_path, page):
    page.goto(write_page(write_pairs(tmp_path, 5), tmp_path / "blind.html", "--blind"))
    page.locator("button[value=left]").first.dblclick()
    page.keyboard.press("ArrowRight")  # The second pair is not yet visible, so this only scrolls.
    assert get_choices(page) == ["left", None, None, None, None]
    page.keyboard.press("ArrowRight")
    wait_for_frames(page)
    page.keyboard.press("Enter")
    page.keyboard.press("Space")
    assert page.evaluate("undoStack.length") == 3  # The two clicks, and one arrow key.
    page.keyboard.press("ArrowRight")
    assert get_choices(page)[:2] == ["left", "right"]

    page.evaluate("scrollTo(0, 0)")  # Scrolling back does not select a labelled pair.
    wait_for_frames(page)
    page.keyboard.press("n")
    assert get_choices(page)[:2] == ["left", "right"]


def test_arrow_keys_seek_in_clicked_video(tmp_path, page):
    page.goto(write_page(write_pairs(tmp_path, 3), tmp_path / "blind.html", "--blind"))
    player = page.locator("video").nth(2)  # It is in the second pair.
    player.scroll_into_view_if_needed()
    page.wait_for_function("document.querySelectorAll('video')[2].currentTime > 0")
    player.click(position={"x": 20, "y": 20})
    player.evaluate("video => { video.pause(); video.currentTime = 0.25; }")
    page.keyboard.press("ArrowRight")
    assert player.evaluate("video => video.currentTime") > 0.25
    assert get_choices(page) == [None] * 3
    page.keyboard.press("Escape")
    index = page.evaluate("current.index")
    page.keyboard.press("ArrowRight")
    assert get_choices(page)[index] == "right"


def test_key_after_last_pair_changes_nothing(tmp_path, page):
    page.goto(write_page(write_pairs(tmp_path, 2), tmp_path / "blind.html", "--blind"))
    for key in "ArrowLeft", "ArrowLeft", "ArrowRight", "n":
        page.keyboard.press(key)
        wait_for_frames(page)
    page.reload()
    page.keyboard.press("ArrowRight")
    assert get_choices(page) == ["left", "left"] and not page.locator(".current").count()


def test_keys_label_only_visible_pair(tmp_path, page):
    page.set_viewport_size({"width": 1280, "height": 640})
    page.goto(write_page(write_pairs(tmp_path, 3), tmp_path / "review.html"))
    box = page.locator(".current video").first.bounding_box()
    assert box["y"] + box["height"] <= 640
    page.click("summary")
    assert page.locator("details img").is_visible()
    page.keyboard.press("ArrowLeft")  # The open plot has pushed the pair out of the viewport.
    assert get_choices(page) == [None] * 3
    page.keyboard.press("ArrowLeft")
    assert get_choices(page) == ["left", None, None]


def test_pages_save_separate_files_and_confirmation_keeps_blind(tmp_path, page):
    data = write_pairs(tmp_path, 3)
    for name in "blind.html", "alice.html":
        page.goto(write_page(data, tmp_path / name, "--blind"))
        for _ in range(3):
            page.keyboard.press("ArrowLeft")
        save_manifest(page, tmp_path)
    page.goto(write_page(tmp_path / "reviewed-blind.jsonl", tmp_path / "review.html"))
    page.locator("article").nth(0).locator(".won button").click()
    page.locator("article").nth(1).locator("figure:not(.won) button").click()
    assert [row.fields["blind"] for row in save_manifest(page, tmp_path)] == [True, False, True]
    names = {path.name for path in tmp_path.glob("reviewed*")}
    assert names == {"reviewed.jsonl", "reviewed-blind.jsonl", "reviewed-blind-alice.jsonl"}


def test_csv_rows_of_several_raters_are_flipped_independently(tmp_path, page):
    write_pairs(tmp_path, 1)
    with (data := tmp_path / "votes.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(
            ["prompt", *manifest.PAIRS, *manifest.SCORES, "rater", "rewards", "metrics"]
        )
        writer.writerow(["p", "a #1.mp4", "b.mp4", 0.1, 0.2, "ann", "[9, 1]", "not a list"])
        writer.writerow(["p", "a #1.mp4", "b.mp4", 0.1, 0.2, "bob", "[8, 2]", ""])
        writer.writerow(["p", "b.mp4", "a #1.mp4", 0.2, 0.1, "cat", "[7, 3]", ""])
    page.goto(write_page(data, tmp_path / "review.html", "--video-dir", tmp_path / "videos"))
    page.locator("article").first.locator("figure:not(.won) button").click()
    assert page.inner_text("#progress") == "You labelled 1 of 3"
    rows = save_manifest(page, tmp_path)
    assert [(x.fields["chosen"], x.fields["rewards"]) for x in rows] == [
        ("videos/b.mp4", [1, 9]),
        ("videos/a #1.mp4", [8, 2]),
        ("videos/b.mp4", [7, 3]),
    ]
    assert "metrics" not in rows[0].fields  # It could not be reordered.
