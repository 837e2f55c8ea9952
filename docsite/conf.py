"""Sphinx's settings for `make docs`. The pages are the Markdown files that the repository shows, as they are."""

import shutil
from pathlib import Path

from sphinx.application import Sphinx

project = html_title = "taskzoo"
extensions = ["myst_parser", "sphinx_copybutton"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/**"]
exclude_patterns = [".*", "build", "runs"]  # or Sphinx would walk through every file in them
myst_heading_anchors = 4  # GitHub's own, so that one link serves both
smartquotes = False
html_theme = "furo"
html_static_path = ["static"]
html_css_files = ["layout.css"]
html_copy_source = False
html_show_copyright = False
html_use_index = False

#: The sidebar. A page that is missing here fails the build.
SECTIONS = {
    "Guides": "guides/first_model guides/upscaler guides/microscopy guides/animals guides/heart guides/winds "
    "guides/piv guides/pairs guides/captions guides/editing guides/cluster originals privacy",
    "Tasks": "tasks/sr* tasks/keypoints tasks/keypoint_* tasks/gan tasks/inversion tasks/flow* tasks/diffusion*",
    "Every task": "configuration data resuming scaling storage sweeps comparing wandb python extending gpu performance",
    "Keys": "keys/commands keys/common keys/*",
    "The project": "compatibility ../CHANGELOG architecture ../CONTRIBUTING",
}


def add_sidebar(app: Sphinx, name: str, source: list[str]) -> None:
    """The README cannot hold the table of contents itself, since GitHub would show it as code."""
    if name == root_doc:
        for caption, pages in SECTIONS.items():
            entries = "\n".join(f"docs/{page}" for page in pages.split())
            source[0] += f"\n```{{toctree}}\n:caption: {caption}\n:hidden:\n:glob:\n{entries}\n```\n"


def add_front_page(app: Sphinx, error: Exception | None) -> None:
    if error is None and app.builder.format == "html":
        shutil.copyfile(Path(app.outdir, f"{root_doc}.html"), Path(app.outdir, "index.html"))


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_sidebar)
    app.connect("build-finished", add_front_page)
