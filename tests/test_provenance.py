"""Scripts are identified by their syntax, in the same way on every supported Python."""

import pytest

from psdpo_kit.core import provenance

SOURCE = '''
import math
def scale[T](x: T, /, *rest, factor=0, **options) -> T:
    """A docstring."""
    match x:
        case {"a": [1, *others]} if not others:
            return f"{x['a']!r:>{factor}} {factor=}" "é\\U0001fae9"
    return (lambda y=None: -y * 1e-3)(b"x"), [z async for z in rest], ...
'''


def test_source_hash_golden():
    """Python 3.12 to 3.15 all give this. A change discards every stored verdict and score."""
    assert provenance.hash_source(SOURCE) == "19c91ca8204205ceaf49e34705f0846e"


def test_source_hash_ignores_comments_docstrings_and_layout():
    edited = SOURCE.replace("A docstring.", "Another.").replace("math", "math  # A comment.\n")
    assert provenance.hash_source(edited) == provenance.hash_source(SOURCE)


@pytest.mark.parametrize(
    "old, new",
    [
        ("factor=0", "factor=0.0"),
        ("factor=0", "factor=False"),
        ("!r", "!s"),
        ("-y", "+y"),
        (" /,", ""),
    ],
)
def test_source_hash_detects_small_edits(old, new):
    assert provenance.hash_source(SOURCE.replace(old, new)) != provenance.hash_source(SOURCE)


def test_unrecorded_setting_counts_as_changed():
    differences = provenance.describe_differences({"old_name": 1}, {"new_name": 1})
    assert differences == ["--new-name was not recorded"]


@pytest.mark.parametrize("is_installed", [False, True])
def test_package_installed_with_pip_target_is_not_user_code(tmp_path, monkeypatch, is_installed):
    (path := tmp_path / "rewards.py").write_text("SCALE = 1")
    if is_installed:
        (tmp_path / "rewards-1.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert provenance.find_user_module("rewards") == (None if is_installed else path)
