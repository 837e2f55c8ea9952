"""The manual follows the code. `make test-guides` runs the guides' commands."""

import re
import subprocess
import sys

import pytest

from docsite import guides, keys
from docsite.arguments import allowed, arguments_of
from taskzoo.core.bounds import Betas, Fraction
from tests.runs import ROOT


def test_the_tables_of_keys_are_current_and_whole():
    pages = keys.pages()
    assert keys.undescribed(pages) == []
    written = {file.name: file.read_text(encoding="utf-8") for file in keys.FOLDER.iterdir()}
    assert written == pages, "Run: python -m docsite.keys"


def test_an_argument_has_its_values_and_its_nearest_description():
    class Base:
        """A class.

        Args:
            share, betas: two at once, or None.
        """

        __module__ = "taskzoo.example"

        def __init__(self, share: Fraction | None = None, betas: Betas = (0.9, 0.99), silent: int = 0): ...

    class Derived(Base):
        """Another.

        Args:
            betas: its own words.
        """

        __module__ = "taskzoo.example"

    found = {name: (allowed(each.annotation), each.meaning) for name, each in arguments_of(Derived).items()}
    assert found == {
        "share": ("number 0 to 1, `null`", "Two at once, or `null`."),
        "betas": ("list of 2 (number ≥ 0 and < 1)", "Its own words."),
        "silent": ("integer", ""),
    }


def test_the_site_builds_without_a_broken_link(tmp_path):
    command = [sys.executable, "-m", "sphinx", "--quiet", "--fail-on-warning", "--conf-dir", "docsite"]
    done = subprocess.run(
        [*command, "--builder", "dummy", ".", tmp_path], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_the_code_names_only_pages_that_exist():
    files = (
        file for name in ("taskzoo", "tasks", "datamodules", "models") for file in (ROOT / name).rglob("*.py")
    )
    named = {
        page for file in files for page in re.findall(r"docs/[\w/]+\.md", file.read_text(encoding="utf-8"))
    }
    assert named and [page for page in named if not (ROOT / page).is_file()] == []


@pytest.mark.parametrize(("block", "runs"), [("pass", True), ("raise SystemExit(1)", False)])
def test_a_guide_runs_until_a_block_fails(block, runs, tmp_path):
    page = tmp_path / "guide.md"
    blocks = ["bash\npip install nothing\nA=made", "text\nfalse", f"python\n{block}", "bash\ntouch $A"]
    page.write_text("".join(f"```{each}\n```\n" for each in blocks))
    assert guides.run(page, tmp_path / "work") == runs == (tmp_path / "work" / "made").exists()
