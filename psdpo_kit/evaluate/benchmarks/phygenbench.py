"""Read PhyGenBench's prompts, questions and result files."""

from pathlib import Path

from psdpo_kit.core import storage
from psdpo_kit.core.errors import require
from psdpo_kit.core.manifest import Record
from psdpo_kit.evaluate.benchmarks import find_file

CATEGORIES = {"Force": "mechanics", "Light": "optics", "Heat": "thermal"}
CATEGORIES |= {"Physical Properties": "material", "Chemical Properties": "material"}
QUESTIONS = {
    "explicit_prompts.json": "explicit_caption",
    "single_question.json": "singleimage_question",
    "multi_question.json": "multiimage_question",
    "video_question.json": "video_question",
}


def load_items(source: Path | None, short_prompts: bool) -> list[Record]:
    """Return the items with their questions, so that scoring needs no copy of the benchmark."""
    directory = find_file(source, "explicit_prompts.json").parent
    items = [
        {"prompt": entry["caption"], "text": entry["caption"], "law": entry["physical_laws"]}
        | {"names": [f"output_video_{number}.mp4"], "group": [CATEGORIES[entry["main_category"]]]}
        for number, entry in enumerate(storage.read_json(directory / "prompts.json"), 1)
    ]
    for name, field in QUESTIONS.items():
        entries = storage.read_json(directory / name)
        require(len(entries) == len(items), f"{name} and prompts.json differ in length.")
        for item, entry in zip(items, entries, strict=True):
            item[field] = entry[field]
    return items


def read_results(results: Path, subset: bool) -> list[Record]:
    """Read a result file from the official overall.py.

    A video's grade is the ensemble of the benchmark's closed-source and open-source judges.
    """
    entries = storage.read_json(results)
    require(isinstance(entries, list) and entries, f"{results} is not a list of results.")
    is_complete = subset or len(entries) == 160
    require(is_complete, f"{results} has {len(entries)} of the 160 videos. Pass --subset.")
    ratings = []
    for number, entry in enumerate(entries, 1):
        grades = [value for name, value in entry.items() if name.endswith("_average")]
        is_valid = len(grades) == 1 and grades[0] in (0, 1, 2, 3)
        message = f"{results}: video {number} needs a main_category and one *_average from 0 to 3."
        require(is_valid and entry.get("main_category") in CATEGORIES, message)
        group = [CATEGORIES[entry["main_category"]]]
        ratings.append({"prompt": entry.get("caption", ""), "group": group, "grade": grades[0]})
    return ratings
