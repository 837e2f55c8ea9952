import shutil
import sys
from pathlib import Path
from textwrap import dedent

import numpy as np
import pytest
from PIL import Image


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Ten smooth pictures. With one held out, a batch of three makes an epoch of three steps."""
    folder = tmp_path_factory.mktemp("photos")
    for index, colours in enumerate(np.random.default_rng(0).integers(0, 256, (10, 5, 5, 3), dtype=np.uint8)):
        Image.fromarray(colours).resize((48, 40), Image.Resampling.BICUBIC).save(folder / f"{index}.png")
    return folder


@pytest.fixture(scope="session")
def small(photos):
    """The arguments of a run of a few steps, with epochs of three."""
    batch = ["data.batch_size=3", "data.global_batch_size=3", "trainer.log_every_n_steps=1"]
    return [
        "task=sr",
        "preset=tiny",
        f"data.root={photos}",
        "precision=32",
        "trainer.accelerator=cpu",
        *batch,
    ]


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """`lab({"model/x": "..."})` writes a config folder beside `parts.py`, and gives its option."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    folder = tmp_path / "lab" / "conf"
    folder.mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("parts.py"), folder.parent)

    def write(files):
        for name, text in files.items():
            file = folder / f"{name}.yaml"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(dedent(text).lstrip("\n"), encoding="utf-8")
        return f"--config-dir={folder}"

    write.folder = folder
    yield write
    sys.modules.pop("parts", None)
