"""What `predict` writes looks like its input, lands on nothing else, and fails plainly on a full disk."""

import contextlib
import functools
import resource
import signal

import netCDF4
import numpy as np
import pytest
import torch
from PIL import Image

from taskzoo.core import bicubic
from taskzoo.core.data.samples import collate
from taskzoo.core.outputs import OutputFolder
from taskzoo.datamodules.flow import FlowData
from taskzoo.datamodules.flow.formats import read_flow, write_flo
from taskzoo.datamodules.flow.netcdf.frames import probe_frames
from taskzoo.datamodules.flow.netcdf.writing import write_winds
from taskzoo.datamodules.inversion import InversionBatch
from taskzoo.datamodules.sr import SuperResolutionData
from taskzoo.errors import DataError, UserError
from taskzoo.io.images import write_pixels
from taskzoo.measures.vectors import Scale, vector_field
from taskzoo.tasks.flow.plots import draw_winds
from taskzoo.tasks.flow.vector_files import write_netcdf, write_table
from taskzoo.tasks.inversion.results import Reconstruction
from taskzoo.tasks.inversion.writer import InversionWriter
from taskzoo.tasks.sr import SuperResolution
from tests import image_forms as forms
from tests.io.test_appearance import PROFILE
from tests.runs import ROOT

FIXTURES = ROOT / "tests" / "fixtures" / "format2"
PIXELS = forms.eight(forms.photo(16, 16))
LONG = "n" * 248  # 252 characters with its suffix


def disc(under):
    inside = np.hypot(*np.mgrid[-7.5:8, -7.5:8]) < 5
    pixels = np.where(inside[..., None], 255, np.array([under] * 3 + [0])).astype(np.uint8)
    return Image.fromarray(pixels)


@pytest.fixture(scope="module")
def predicted(cli, tmp_path_factory):
    """`predicted(task)` gives the output folder and the report for one folder of awkward inputs."""
    inputs = tmp_path_factory.mktemp("inputs")
    for name in ("a.jpg", "b.png", "c.tif"):
        Image.fromarray(PIXELS).save(inputs / name, icc_profile=PROFILE, dpi=(300, 150))
    disc(0).save(inputs / "black_under.png")
    disc(255).save(inputs / "white_under.png")
    (inputs / "previews").mkdir()
    for name in ("d.gif", "e.avif", "f.jp2", "previews/b.png", "previews/c.png", f"{LONG}.png"):
        Image.fromarray(PIXELS[::-1]).save(inputs / name)
    (inputs / "phone.heic").write_bytes(b"\0\0\0\x18ftypheic")

    @functools.cache
    def predict(task):
        output = tmp_path_factory.mktemp(task)
        extra = [f"task.generator={FIXTURES / 'generator.pt'}"] * (task == "inversion")
        weights = f"weights={FIXTURES / task}.ckpt"
        return output, cli.run("predict", weights, *extra, f"input={inputs}", f"output={output}").output

    return predict


@pytest.mark.parametrize("task", ["sr", "inversion"])
def test_outputs_keep_the_profile_and_the_printed_size(task, predicted):
    output, _ = predicted(task)
    for stem in "abc":
        with Image.open(next(file for file in output.glob(f"{stem}.*") if file.suffix != ".npy")) as image:
            assert image.info["icc_profile"] == PROFILE
            inches = np.divide(image.size, np.array(image.info["dpi"], float))
            np.testing.assert_allclose(inches, [16 / 300, 16 / 150], rtol=1e-3)


@pytest.mark.parametrize("task", ["sr", "inversion"])
def test_colours_under_transparency_change_nothing(task, predicted):
    output, _ = predicted(task)
    black, white = (np.array(Image.open(output / f"{name}_under.png")) for name in ("black", "white"))
    np.testing.assert_array_equal(black, white)
    assert black[0, 0, 3] == 0 and black[len(black) // 2, len(black) // 2, 3] == 255


def test_a_white_disc_has_no_rim_on_a_white_page(tmp_path):
    class Bicubic(torch.nn.Module):
        def forward(self, image):
            return bicubic.resize(image, 2)

    disc(0).save(tmp_path / "disc.png")
    data = SuperResolutionData()
    batch = collate([data.load_input(*data.predict_items([tmp_path], None), 0)])
    image, alpha = (each / 255 for each in SuperResolution(Bicubic()).infer(batch))
    assert (image * alpha + 1 - alpha).min() >= 250 / 255


@pytest.mark.parametrize(("task", "results"), [("sr", 11), ("inversion", 11), ("flow", 9)])
def test_every_readable_input_has_its_result_and_the_rest_is_named_once(task, results, predicted):
    output, report = predicted(task)
    assert f"Wrote {results} result(s)" in report and report.count("phone.heic") == 1
    assert list(output.glob(f"{LONG[:230]}*.png"))


def test_an_input_in_a_folder_named_previews_gives_way(predicted):
    output, report = predicted("inversion")
    assert "previews/b as previews/b_2" in report
    sizes = [Image.open(output / f"{name}.png").size for name in ("b", "previews/b_2", "previews/b")]
    assert sizes[0] == sizes[1] != sizes[2]


def test_check_names_what_it_passes_over_once_even_if_training_would_stop(cli, tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    (tmp_path / "scan.dcm").touch()
    assert cli.fails("check", "task=sr", "preset=tiny", f"data.root={tmp_path}").count("scan.dcm") == 1


def write_series(path, steps, start=0):
    with netCDF4.Dataset(path, "w") as dataset:
        for name, values in (
            ("time", np.arange(steps) + start),
            ("lat", np.arange(40)),
            ("lon", np.arange(40)),
        ):
            dataset.createDimension(name, len(values))
            dataset.createVariable(name, "f8", (name,))[:] = values
        dataset["time"].units = "hours since 2020-01-01"
        dataset.createVariable("QV", "f4", ("time", "lat", "lon"))[:] = 1
    return path


def test_a_step_of_one_netcdf_file_does_not_take_the_name_of_another(tmp_path):
    write_series(tmp_path / "a.nc", 2)
    write_series(tmp_path / "a_0001.nc", 1, start=2)
    write_series(tmp_path / "b.nc", 1, start=3)
    assert len({item.name for item in FlowData().predict_items([tmp_path], None)}) == 3


@pytest.mark.parametrize("read", [read_flow, lambda path: probe_frames(path, ["QV"])])
@pytest.mark.parametrize(("start", "name"), [(b"PK\3\4", "a zip archive"), (b"GRIB", "a GRIB file")])
def test_flow_readers_call_another_kind_of_file_what_it_is(read, start, name, tmp_path):
    (tmp_path / "a.nc").write_bytes(start + bytes(999))
    with pytest.raises(DataError, match=f"is {name}") as error:
        read(tmp_path / "a.nc")
    assert "damaged" not in str(error.value)


@contextlib.contextmanager
def room_for(size):
    """Stand in for a disk that fills up after `size` bytes of a file."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


def write_codes(path):
    image = torch.zeros(1, 3, 2, 2)
    answer = Reconstruction(image, torch.ones(1, 18, 512), image)
    InversionWriter(OutputFolder(path.parent)).add(InversionBatch([path.stem], [0], image), answer)


@pytest.mark.parametrize(
    "name",
    ["a.png", "a.tif", "a.jpg", "a.webp", "a.flo", "a.nc", "vectors.nc", "a.txt", "winds.png", "a.npy"],
)
def test_a_file_is_the_same_each_time_and_a_full_disk_leaves_none(name, tmp_path):
    (frame,) = probe_frames(write_series(tmp_path / "source.nc", 1), ["QV"])
    winds = np.random.default_rng(0).random((2, 40, 40), np.float32)
    write = {
        "a.flo": lambda path: write_flo(path, winds.transpose(1, 2, 0)),
        "a.nc": lambda path: write_winds(path, winds, frame, "spherical", 60, {}),
        "vectors.nc": lambda path: write_netcdf(path, vector_field(winds, step=2), Scale()),
        "a.txt": lambda path: write_table(path, vector_field(winds, step=2), Scale()),
        "winds.png": lambda path: draw_winds(path, winds, frame.grid),
        "a.npy": write_codes,
    }.get(name, lambda path: write_pixels(path, PIXELS))
    for folder in ("first", "second"):
        write(tmp_path / folder / name)
    whole = (tmp_path / "first" / name).read_bytes()
    assert (tmp_path / "second" / name).read_bytes() == whole
    for size in (0, len(whole) // 2, len(whole) - 1):
        with pytest.raises((OSError, UserError)), room_for(size):
            write(tmp_path / str(size) / name)
        assert not [file for file in (tmp_path / str(size)).rglob("*") if file.name.endswith(name[-4:])]
