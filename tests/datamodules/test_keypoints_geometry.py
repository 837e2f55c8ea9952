import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from taskzoo.datamodules.keypoints import geometry
from taskzoo.datamodules.keypoints.augmentation import Augmentation
from taskzoo.datamodules.keypoints.labels import Stroke, sample_stroke
from taskzoo.datamodules.keypoints.mirror import mirrored_names
from taskzoo.datamodules.keypoints.targets import TargetStyle, render
from taskzoo.errors import UserError
from taskzoo.tasks.keypoints import decoding
from tests.keypoints_data import coco_contents, open_data, perfect, point, save_image, save_json, unity_folder


@pytest.mark.parametrize("style", [TargetStyle(), TargetStyle(dot_sd=1.5)], ids=["default", "demo"])
def test_rendered_points_decode_to_a_tenth_of_a_source_pixel(style):
    rng = np.random.default_rng(0)
    errors = []
    for _ in range(60):
        frame = tuple(rng.integers(40, 260, 2).tolist())
        crop = tuple((32 * rng.integers(2, 6, 2)).tolist())
        distortion, _ = Augmentation().draw(rng, flip=True)
        matrix = geometry.distort(crop, crop, distortion) @ geometry.place_frame(frame, crop, rng)
        # Each coordinate is anywhere, or within two pixels of a border: of the frame, or of the input.
        shares = rng.random((2, 24, 2))
        sizes = np.array([frame[::-1], crop[::-1]])[:, None]
        places = np.choose(rng.integers(0, 3, shares.shape), [shares * sizes, 2 * shares, sizes - 2 * shares])
        points = np.concatenate([places[0], geometry.transform(np.linalg.inv(matrix), places[1])])
        moved = geometry.transform(matrix, points)
        seen = ((points >= 0) & (points <= frame[::-1]) & (moved >= 0) & (moved <= crop[::-1])).all(1)
        channels = [[Stroke(each[None])] for each in moved[seen]]
        if not channels:
            continue
        quarter, half = (
            torch.from_numpy(render(channels, crop, s, style, False)[0])[None] / 255 for s in (4, 2)
        )
        to_source = torch.from_numpy(np.linalg.inv(matrix)[None, :2]).float()
        found, _ = decoding.decode_points(
            decoding.fuse(quarter, half), half, to_source, torch.tensor([frame[::-1]]).float(), style.dot_sd
        )
        errors += np.linalg.norm(found[0].numpy() - points[seen], axis=1).tolist()
    print(len(errors), np.mean(errors), np.max(errors))
    assert len(errors) > 800 and np.max(errors) < 0.1


def spot(height, width, x, y, sd):
    rows, columns = np.indices((height, width)) + 0.5
    return (255 * np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / (2 * sd**2))).round().astype(np.uint8)


def centre_of_mass(image):
    mass = image.double().numpy()
    rows, columns = np.indices(mass.shape) + 0.5
    return np.array([(mass * columns).sum(), (mass * rows).sum()]) / mass.sum()


@pytest.mark.parametrize("zoom", [1.5, 1, 0.3, 0.12])
def test_pixels_move_with_their_labels(zoom):
    rng = np.random.default_rng(1)
    label = np.array([203.3, 148.8])
    pixels = spot(301, 411, *label, sd=2 / zoom)[..., None]
    for _ in range(8):
        distortion, _ = Augmentation(scale=0.2).draw(rng, flip=True)
        place = geometry.place_box(
            np.array([205 - 32 / zoom, 150 - 32 / zoom, 64 / zoom, 64 / zoom]), (64, 96), 1
        )
        matrix = geometry.distort((64, 96), (64, 96), distortion) @ place
        moved = centre_of_mass(geometry.window_of(pixels, matrix, (64, 96)).warped()[0])
        assert np.abs(moved - geometry.transform(matrix, label)).max() < 0.05


def test_rotation_keeps_distances_on_an_oblong_crop():
    matrix = geometry.distort((64, 256), (32, 224), geometry.Distortion(rotation_deg=33))[:2, :2]
    np.testing.assert_allclose(matrix @ matrix.T, np.eye(2), atol=1e-12)


@pytest.mark.parametrize("size", [(1, 1), (1, 90), (33, 47), (131, 70)])
@pytest.mark.parametrize("framing", ["frame", "fit"])
def test_small_odd_and_large_frames_lose_nothing(tmp_path, size, framing):
    save_image(tmp_path / "a.png", *size)
    corner = [size[1] - 0.4, size[0] - 0.3]
    save_json(tmp_path / "labels.json", {"a": {"labels": {"far": point(*corner), "near": point(0.2, 0.6)}}})
    data, (item,) = open_data(tmp_path, framing=framing)
    task, batch = perfect(data, item)
    assert (task.predict(batch).points[0] - torch.tensor([corner, [0.2, 0.6]])).abs().max() < 0.1
    assert all(data.load(item, seed, train=True).image.shape == (3, 64, 64) for seed in range(5))
    if framing == "frame":
        assert (batch.image[0, 0] > -0.5).sum() == size[0] * size[1]


def test_cut_labels_are_counted_and_crops_reach_them(tmp_path, caplog):
    for name in "ab":
        save_image(tmp_path / f"{name}.png", 64, 300)
    labels = {"labels": {"edge": point(280, 30), "middle": point(150, 30)}}
    save_json(tmp_path / "labels.json", {"a": labels, "b": labels})
    data, (item, _) = open_data(tmp_path)
    data.prepare_training()
    assert "cuts off 1 label(s) in 1 of 1 samples" in caplog.text
    assert ("labels cut off by the centred crop", "1") in list(data.survey(item))
    assert any(data.load(item, seed, train=True).targets_half[0].max() > 240 for seed in range(40))
    data.augment = False
    assert (data.load(item, 0, train=True).cut, data.load(item, 0, train=False).cut) == (1, 0)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("form", ["unity", "coco stored", "coco upright"])
def test_labels_stay_on_their_pixels_under_exif_rotation(tmp_path, orientation, form):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(spot(60, 80, 20.5, 14.5, 2)).save(tmp_path / "a.jpg", exif=exif, quality=100)
    upright = torch.from_numpy(np.array(ImageOps.exif_transpose(Image.open(tmp_path / "a.jpg"))))
    expected = centre_of_mass(upright * (upright > 10))
    options = {}
    if form == "unity":
        save_json(tmp_path / "labels.json", {"a.jpg": {"labels": {"spot": point(20.5, 14.5)}}})
    else:
        (x, y), (height, width) = (
            ((20.5, 14.5), (60, 80)) if form == "coco stored" else (expected, upright.shape)
        )
        contents = coco_contents()
        contents["images"][0] |= {"file_name": "a.jpg", "height": height, "width": width}
        contents["annotations"][0] |= {"keypoints": [x, y, 2] + [0] * 6, "bbox": [x - 9, y - 12, 25, 22]}
        save_json(tmp_path / "coco.json", contents)
        if 2 <= orientation <= 4:
            with pytest.raises(UserError, match=r"a\.jpg has an EXIF rotation.*data\.exif_labels"):
                open_data(tmp_path)
            options = {"exif_labels": form.split()[1]}
    data, (item,) = open_data(tmp_path, **options)
    sample = data.load(item, 0, train=False)
    assert np.abs(sample.points[0].numpy() - expected).max() < 0.1
    brightest = centre_of_mass((sample.image[0] + 0.45).relu())
    assert np.abs(geometry.transform(sample.to_source.numpy(), brightest) - expected).max() < 0.1


def test_a_flip_swaps_mirrored_names(tmp_path):
    save_image(tmp_path / "shots/a.png")
    save_json(tmp_path / "coco.json", coco_contents())
    data, (item,) = open_data(tmp_path, augmentation={"rotation": 0, "scale": 0, "shift": 0})
    flips = 0
    for seed in range(12):
        sample = data.load(item, seed, train=True)
        left, right = (int(each.amax(0).argmax()) for each in sample.targets_half[:2])
        assert left < right
        flips += bool(sample.to_source[0, 0] < 0)
    assert 0 < flips < 12


@pytest.mark.parametrize(
    "pair", ["left_eye right_eye", "eye-left eye-right", "L_Eye R_Eye", "eyeLeft eyeRight"]
)
def test_mirrored_names_are_found(pair):
    left, right = pair.split()
    assert mirrored_names([left, "cleft", right], "auto", None) == {
        left: right,
        right: left,
        "cleft": "cleft",
    }


def test_no_flips_without_pairs():
    for names in (["lv-apex", "rv-apex"], ["left_eye", "right_eye", "left_ear"]):
        assert mirrored_names(names, "auto", None) is None
        with pytest.raises(UserError, match="data.flip_pairs"):
            mirrored_names(names, True, None)
    assert mirrored_names(["a", "b"], "auto", [["a", "b"]]) == {"a": "b", "b": "a"}
    assert mirrored_names(["left", "right"], False, None) is None


def test_middle_frame_is_blanked_only_beside_a_neighbour(tmp_path):
    unity_folder(tmp_path)
    data, (item,) = open_data(tmp_path, neighbour_offset=5)

    def lit(seed, train=True):
        return tuple((data.load(item, seed, train).image[::3].amax((1, 2)) > -0.5).tolist())

    assert {lit(seed) for seed in range(20)} == {(False, True, False)}
    save_image(item.files[0].with_name(item.files[0].name.replace("-0007", "-0012")))
    assert {lit(seed) for seed in range(20)} == {(False, True, True), (False, False, True)}
    assert {lit(seed, train=False) for seed in range(20)} == {(False, True, True)}
    save_image(item.files[0].with_name(item.files[0].name.replace("-0007", "-0002")), 10, 10)
    with pytest.raises(UserError, match="0002.png is not the size of its neighbour"):
        open_data(tmp_path, neighbour_offset=5)


def test_straight_segments_two_point_curves_and_repeats():
    corner = np.array([[0, 0], [10, 0], [10, 10], [20, 15.0]])
    samples = sample_stroke(Stroke(corner, (True, False, False, False)))
    np.testing.assert_allclose(samples[:20], np.linspace([0, 0], [10, 0], 20), atol=1e-9)
    np.testing.assert_allclose(samples[-1], corner[-1])
    assert np.abs(sample_stroke(Stroke(corner, (False,) * 4))[:20, 1]).max() > 0.5
    np.testing.assert_allclose(sample_stroke(Stroke(corner[:2])), np.linspace([0, 0], [10, 0], 10), atol=1e-9)
    assert sample_stroke(Stroke(np.ones((4, 2)))).tolist() == [[1, 1]]
