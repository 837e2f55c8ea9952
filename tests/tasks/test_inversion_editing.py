"""Directions, pivotal tuning, saved codes as input, and the warning about framing."""

import io
import random
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional

import taskzoo
from taskzoo.datamodules.demo.digits import load_digits
from taskzoo.datamodules.inversion import InversionData
from taskzoo.errors import UserError
from taskzoo.models.stylegan2 import StyleGAN2
from taskzoo.models.stylegan2.directions import read_directions
from taskzoo.models.stylegan2.pretrained import read_generator
from taskzoo.tasks.inversion import Inversion
from taskzoo.tasks.inversion.framing import DRAWS, agreement, edge_layout
from tests import nvidia_files
from tests.inversion_files import (
    alexnet_state,
    batch_of,
    generator_state,
    psp_checkpoint,
    published_state,
    save,
    small_encoder,
    small_task,
    write_photos,
)

CODES = torch.randn(2, 8, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return small_task(tmp_path_factory.mktemp("task"))


# Directions.


def test_the_published_directions_move_codes_by_their_formulas(shared):
    folder = shared / "samples" / "directions"
    generator = StyleGAN2([1] * 9, mapping_depth=0)
    codes = torch.randn(2, 18, 512)
    age, pca = (torch.load(folder / name, map_location="cpu") for name in ("age.pt", "ffhq_pca.pt"))
    (direction,) = read_directions(folder / "age.pt", generator)
    torch.testing.assert_close(direction.move(codes, -3), codes - 3 * age)
    beard = read_directions(folder / "ffhq_pca.pt", generator)[58].within(range(7, 9))
    wanted = codes.clone()
    for each in wanted:
        present = ((each[0] - pca["mean"]) * pca["comp"][58]).sum() / pca["std"][58]
        each[7:9] += (20 - present) * pca["std"][58] * pca["comp"][58]
    torch.testing.assert_close(beard.move(codes, 20), wanted)


def test_other_layouts_of_directions(task, tmp_path):
    rows = torch.randn(8, 8)
    np.save(tmp_path / "age_w_boundary.npy", rows[:1].double())
    np.savez(tmp_path / "pca.npz", lat_comp=torch.eye(8)[:3, None], lat_mean=rows[:1], lat_stdev=[3, 2, 1])
    save(tmp_path / "pose.pt", rows[None])
    save(tmp_path / "factor.pt", {"ckpt": "ffhq.pt", "eigvec": rows})
    coordinate = (CODES[:, :1, 1:2] - rows[0, 1]) / 2
    for name, component, step in (
        ("age_w_boundary.npy", 0, 5 * rows[0]),
        ("pose.pt", 0, 5 * rows),
        ("factor.pt", 2, 5 * rows[:, 2]),
        ("pca.npz", 1, (5 - coordinate) * 2 * torch.eye(8)[1]),
    ):
        direction = task.direction(tmp_path / name, component=component)
        torch.testing.assert_close(task.edit(CODES.numpy(), direction, 5), CODES + step)


def test_sefa_gives_the_eigenvectors_of_the_chosen_layers(task):
    state = task.generator.state_dict()
    rows = np.vstack([state[f"{name}.conv.modulation.weight"] for name in ("conv1", "convs.1", "to_rgbs.2")])
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    for component, wanted in enumerate(np.linalg.eigh(rows.T @ rows).eigenvectors.T[::-1][:3]):
        moved = (
            task.edit(CODES[0], task.direction(method="sefa", component=component, layers=[0, 2, 7]), 2)[0]
            - CODES[0]
        )
        np.testing.assert_allclose(np.abs(moved.numpy() @ wanted), [2, 0, 2, 0, 0, 0, 0, 2], atol=1e-4)


def test_a_computed_component_counts_in_standard_deviations(task):
    fresh = task.generator.draw_codes(torch.arange(4000))
    widths = np.linalg.eigvalsh(np.cov(fresh[:, 0].T))[::-1] ** 0.5
    for component in (0, 1):
        direction = task.direction(method="pca", component=component)
        low, high = (task.edit(fresh, direction, amount)[:, 0] for amount in (0, 1))
        assert (high - low).norm(dim=1).mean().item() == pytest.approx(widths[component], rel=0.05)
        assert (fresh[:, 0] - low).square().sum(1).mean().sqrt().item() == pytest.approx(
            widths[component], rel=0.05
        )


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"amounts": [1]}, "needs either a file or a method"),
        ({"method": "sefa"}, "amounts must list"),
        ({"method": "sefa", "amounts": [1, 1.0]}, "different numbers"),
        ({"method": "sefa", "amounts": 3}, "amounts=3 must be a list"),
        ({"method": "sefa", "amounts": [float("nan")]}, "finite"),
        ({"method": "sefa", "amount": [1]}, "Did you mean amounts"),
        ({"method": "seffa", "amounts": [1]}, "Did you mean sefa"),
        ({"method": "pca", "amounts": [1], "component": 8}, "component=8 must be from 0 to 7"),
        ({"method": "pca", "amounts": [1], "layers": [8]}, "layers=8 must be from 0 to 7"),
        ({"file": "gone.pt", "amounts": [1]}, "file: gone.pt: the file does not exist"),
        ({"file": "age_boundary.npy", "amounts": [1]}, "direction in Z"),
        ({"file": "wide.pt", "amounts": [1]}, r"8 styles of 8 \(it has direction \[1, 512\]\)"),
        ("age.pt", "must be a dict"),
    ],
)
def test_a_wrong_edit_is_named(tmp_path, monkeypatch, edit, message):
    monkeypatch.chdir(tmp_path)
    save("wide.pt", torch.ones(1, 512))
    with pytest.raises(UserError, match=f"task.edits.age.*{message}"):
        small_task(tmp_path, stage="predict", edits={"age": edit})


@pytest.mark.parametrize("name", ["..", "a/b", "{}", ""])
def test_an_edits_name_stays_in_the_output_folder(name):
    with pytest.raises(UserError, match="cannot be a folder's"):
        Inversion(torch.nn.Identity(), edits={name: {"method": "pca", "amounts": [1]}})


@pytest.mark.filterwarnings("ignore")
def test_damaged_numpy_files_give_a_direction_or_our_error(task, tmp_path):
    chance = random.Random(0)
    np.save(whole := io.BytesIO(), np.ones((1, 8)))
    refused = 0
    for _ in range(100):
        data = bytearray(whole.getvalue())
        data[chance.randrange(64)] = chance.choice(b"\0\xff019(,'OUc")
        (tmp_path / "a.npy").write_bytes(data[: chance.choice([None, None, 150])])
        try:
            assert task.direction(tmp_path / "a.npy").step.shape == (8, 8)
        except UserError:
            refused += 1
    assert refused > 50


# Pivotal tuning.


def test_tuning_is_adam_on_a_copy_for_each_image(tmp_path):
    task = small_task(tmp_path, tune_steps=3, tune_lr=0.01)
    batch = batch_of(2)
    before = task.decode(CODES)
    with torch.inference_mode():
        result = task.predict(batch)
    pivot = result.codes[1:].clone()
    wanted = read_generator(task.generator_file)
    optimizer = torch.optim.Adam(wanted.parameters(), 0.01)
    for _ in range(3):
        optimizer.zero_grad()
        functional.mse_loss(wanted(pivot), batch.image[1:]).backward()
        optimizer.step()
    torch.testing.assert_close(result.image[1:], wanted(pivot))
    assert torch.equal(result.codes, task.encode(batch.image)) and torch.equal(task.decode(CODES), before)


def test_tuning_stops_at_a_low_lpips(tmp_path):
    alexnet = save(tmp_path / "alexnet.pth", alexnet_state())
    build = partial(small_task, tmp_path, losses={"lpips": 0.5}, alexnet_file=alexnet)
    image = batch_of(1).image
    start = build().objective.networks["lpips"](build().decode(CODES[0]), image).item()
    for share, stops in ((1.1, True), (0.9, False)):
        task = build(tune_until_lpips=share * start)
        assert torch.equal(task.tune(image, CODES[0], 1)(CODES), task.decode(CODES)) == stops


def test_the_locality_term_keeps_other_images_as_they_were(tmp_path):
    def drift(locality):
        task = small_task(tmp_path, tune_lr=0.01, tune_locality=locality)
        tuned = task.tune(torch.ones(3, 32, 32), CODES[0], 15)
        others = task.generator.draw_codes(torch.arange(100, 108))
        return (tuned(others) - task.decode(others)).square().mean()

    assert drift(10) < 0.8 * drift(0)


# The predict command.


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    contents = psp_checkpoint(published_state(small_encoder()), generator_state([8, 8, 4, 4]), torch.ones(8))
    return save(tmp_path_factory.mktemp("weights") / "psp.pt", contents)


def pixels(file):
    return np.array(Image.open(file))


def test_predict_tunes_and_edits_and_goes_on_from_its_own_codes(cli, weights, tmp_path):
    age = save(tmp_path / "age.pt", torch.ones(1, 8))
    edit = [f"weights={weights}", f"task.edits.age={{file: {age}, amounts: [-3, 0.5]}}"]
    tune = ["task.tune_steps=3", "task.tune_lr=0.02", "task.losses.lpips=0"]
    first = tmp_path / "first"
    second = tmp_path / "second"
    photos = write_photos(tmp_path / "photos", 2, size=(40, 40))
    cli.run("predict", *edit, *tune, f"input={photos}", f"output={first}")
    codes = np.load(first / "1.npy")
    np.testing.assert_allclose(np.load(first / "edits/age/-3/1.npy"), codes - 3)
    drawn = read_generator(first / "1.pt")(torch.from_numpy(codes + 0.5)[None])[0].detach().clamp(-1, 1)
    np.testing.assert_allclose(
        pixels(first / "edits/age/+0.5/1.png"), (drawn.permute(1, 2, 0) + 1) * 127.5, atol=0.51
    )
    strip = pixels(first / "edits/age/1.png")
    assert strip.shape == (144, 392, 3) and strip[:16, -128:].min() < 100  # a caption above each picture
    np.testing.assert_array_equal(strip[16::4, -128::4], pixels(first / "edits/age/+0.5/1.png"))

    done = cli.run("predict", *edit, f"input={first}", f"output={second}")
    assert "2 file(s) of codes, of which 2 have a tuned generator" in done.output
    for name in ("0.png", "1.png", "edits/age/1.png"):
        np.testing.assert_array_equal(pixels(second / name), pixels(first / name))


def test_tuning_without_the_face_pool_sees_the_files_own_pixels(weights, tmp_path):
    stripes = np.tile(np.array([0, 255], np.uint8), (32, 16))  # grey at the encoder's 16 px
    overrides = ["task.image_size=16", "task.face_pool=false", "task.tune_steps=2", "task.losses.lpips=0"]
    task = taskzoo.load_task(weights, overrides=overrides)
    (result,) = taskzoo.predict(task, stripes)
    wanted = task.tune(torch.from_numpy(stripes / 127.5 - 1).expand(3, -1, -1), result.codes, 2)
    torch.testing.assert_close(result.image, wanted(result.codes))


def test_saved_codes_as_people_keep_them(weights, tmp_path):
    task = taskzoo.load_task(weights)
    w = CODES[0, 0].numpy()
    np.save(tmp_path / "single.npy", w.astype(np.float64))
    np.save(tmp_path / "batch.npy", np.tile(w, (1, 8, 1)))
    np.savez(tmp_path / "projected_w.npz", w=np.tile(w, (1, 8, 1)))
    results = taskzoo.predict(task, tmp_path)
    torch.testing.assert_close([each.image for each in results], [task.generator(CODES[0, :1])] * 3)
    (only,) = taskzoo.predict(task, write_photos(tmp_path, 1))  # beside images, they are passed over as ever
    image, codes, target = only
    assert torch.equal(codes, task.encode(target))

    for array, message in (
        (np.ones((18, 512)), "holds 18 styles of 512.*takes 8 of 8"),
        (np.ones((2, 8, 8)), "not the codes of one image"),
        (np.full(8, np.nan), "not all finite"),
        (np.array([None]), "not a NumPy file of plain numbers"),
    ):
        np.save(tmp_path / "wrong.npy", array)
        with pytest.raises(UserError, match=f"wrong.npy.*{message}"):
            taskzoo.predict(task, tmp_path / "wrong.npy")
    with pytest.raises(UserError, match="one kind at a time"):
        taskzoo.predict(task, tmp_path / "single.npy", tmp_path / "0.png")
    save(tmp_path / "single.pt", generator_state(seed=9))
    with pytest.raises(UserError, match="single.pt lies beside its codes, but was not tuned from"):
        taskzoo.predict(task, tmp_path / "single.npy")


# Framing.

DIGITS = functional.interpolate(torch.from_numpy(load_digits()[0][:200])[:, None], 32, mode="bicubic")


@pytest.mark.parametrize(
    ("change", "is_unlike"),
    [
        (lambda images: images, False),
        (lambda images: 1 - images, False),
        (lambda images: images * torch.tensor([0.1, 0.3, 0.2])[:, None, None] + 0.5, False),
        (lambda images: images + 0.05 * torch.randn_like(images), False),
        (lambda images: images.roll(1, 3), False),
        (lambda images: functional.pad(images, (32, 0, 0, 32)), True),
        (lambda images: images.mT, True),
        (lambda images: functional.interpolate(torch.rand(len(images), 3, 6, 6), 32, mode="bicubic"), True),
    ],
    ids=["same", "negative", "tinted", "noisy", "a pixel off", "in a corner", "turned", "no layout"],
)
def test_framing_counts_and_looks_do_not(change, is_unlike):
    torch.manual_seed(0)
    found = agreement(edge_layout(DIGITS[:DRAWS]), edge_layout(change(DIGITS[100:164])))
    assert found.is_plainly_unlike == is_unlike, found


def test_a_generator_without_a_framing_suits_any_photos():
    drawn = torch.rand(DRAWS, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    assert not agreement(edge_layout(drawn), edge_layout(DIGITS)).is_plainly_unlike


def test_check_and_fine_tuning_warn_of_the_framing(cli, tmp_path, caplog):
    generator = nvidia_files.write_snapshot(tmp_path / "g.pkl", nvidia_files.generator(levels=4))
    encoder = save(tmp_path / "e.pt", {"model": published_state(small_encoder())})
    photos = write_photos(tmp_path / "photos", 12)
    keys = [f"weights={encoder}", f"task.generator={generator}", f"data.root={photos}"]
    assert "framed unlike" in cli.run("check", *keys, f"run_dir={tmp_path / 'check'}").output
    keys += ["task.losses.lpips=0", "trainer.max_steps=1", f"run_dir={tmp_path / 'run'}"]
    assert "framed unlike" in cli.run("train", *keys).output

    network = read_generator(generator)
    for index, image in enumerate(network(network.draw_codes(torch.arange(50, 62))).detach().clamp(-1, 1)):
        Image.fromarray(((image.permute(1, 2, 0) + 1) * 127.5).byte().numpy()).save(photos / f"{index}.png")
    data = InversionData(image_size=32, root=photos)
    data.prepare_training()
    Inversion.review({"generator": generator}, data)
    assert "framed unlike" not in caplog.text
