"""An export that cannot be written gets a short message, and leaves nothing half-written."""

import pytest

from tests.runs import TINY, contents

FULL_DISK = """
import resource, signal
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))
"""


@pytest.fixture(scope="module")
def weights(cli, tmp_path_factory):
    run = tmp_path_factory.mktemp("run")
    cli.run("train", *TINY, "trainer.max_steps=1", "model.bicubic_skip=false", f"run_dir={run}")
    return f"weights={run / 'checkpoints/last.ckpt'}"


@pytest.mark.parametrize("suffix", [".safetensors", ".pth", pytest.param(".onnx", marks=pytest.mark.slow)])
def test_a_full_disk(suffix, weights, cli, tmp_path):
    (output := tmp_path / f"model{suffix}").write_bytes(b"earlier")
    message = cli.fails("export", weights, f"output={output}", "overwrite=true", patch=FULL_DISK)
    assert f"Cannot write {output}: File too large" in message
    assert contents(tmp_path) == {output.name: b"earlier"}


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("n" * 252 + ".pth", "longer than this file system allows"),
        ("file/model.pth", "is a file"),
        ("file/below/model.pth", "is a file"),
        ("folder.pth", "is a folder"),
    ],
    ids=["long", "in a file", "below a file", "a folder"],
)
def test_a_path_that_cannot_be(name, cause, weights, cli, tmp_path):
    (tmp_path / "file").write_bytes(b"mine")
    (tmp_path / "folder.pth").mkdir()
    assert cause in cli.fails("export", weights, f"output={tmp_path / name}", "overwrite=true")
    assert contents(tmp_path) == {"file": b"mine"}


@pytest.mark.parametrize("letter", ["n", "照"])
def test_the_longest_name_that_the_file_system_takes(letter, weights, cli, tmp_path):
    name = letter * (243 // len(letter.encode())) + ".safetensors"
    cli.run("export", weights, f"output={tmp_path / name}")
    assert list(contents(tmp_path)) == [name]
