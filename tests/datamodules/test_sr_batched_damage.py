"""Real-world damage as tensor operations on a batch, against OpenCV, Pillow and the damage of single images."""

import io

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats

from taskzoo.core.data.packed import CPU, unpack_on
from taskzoo.core.data.samples import collate
from taskzoo.datamodules.demo import photos
from taskzoo.datamodules.pairs.degradations import as_floats
from taskzoo.datamodules.pairs.ranges import PassRanges, Ranges
from taskzoo.datamodules.pairs.real_world import batched, canvases, drawing, jpeg, noise, resizing, single
from taskzoo.datamodules.sr import SuperResolutionData
from taskzoo.datamodules.sr.packed import on_canvas, pairs_at_once, pairs_one_by_one
from taskzoo.io.images import read_pixels, write_pixels
from tests.runs import distance, signal_in_step
from tests.simulated import waits_by_step

SIDE = 45


@pytest.fixture(scope="module")
def photo():
    return read_pixels(photos.photo_files(photos.TRAIN)[0], 3)


def parts_of(photo, random, count, channels=3, least=1, most=SIDE):
    parts = []
    for _ in range(count):
        (top, left), (height, width) = random.integers(150, size=2), random.integers(least, most + 1, 2)
        parts.append(np.array(photo[top : top + height, left : left + width, :channels]))
    return parts


def on_canvases(images):
    """What lies beyond an image must not matter, so it is noise."""
    pixels = torch.rand(len(images), SIDE, SIDE, images[0].shape[2])
    for canvas, image in zip(pixels, images, strict=True):
        canvas[: image.shape[0], : image.shape[1]] = torch.from_numpy(image)
    return canvases.Canvases(pixels, torch.tensor([image.shape[:2] for image in images])[..., None])


def assert_shows(result, wanted, tolerance):
    for pixels, size, image in zip(*result, wanted, strict=True):
        height, width = size.flatten().tolist()
        np.testing.assert_allclose(pixels[:height, :width], image, rtol=0, atol=tolerance)


@pytest.mark.parametrize("channels", [1, 3])
def test_jpeg_gives_pillows_pixels(channels, photo):
    random = np.random.default_rng(channels)
    images = parts_of(photo, random, 50, channels, least=5)
    images += [random.integers(256, size=image.shape, dtype=np.uint8) for image in images]
    qualities = [None, *random.permutation(np.arange(2, 101)).tolist()]

    def by_pillow(image, quality):
        if quality is None:
            return image
        Image.fromarray(image.squeeze()).save(file := io.BytesIO(), "JPEG", quality=quality)
        return np.atleast_3d(Image.open(file))

    result = jpeg.compressed(on_canvases([as_floats(image) for image in images]), qualities)
    assert_shows(result, map(as_floats, map(by_pillow, images, qualities)), 1e-6)


@pytest.mark.parametrize("method", resizing.METHODS)
def test_resizing_is_opencvs_or_pillows(method, photo):
    random = np.random.default_rng(resizing.METHODS.index(method))
    images = [as_floats(image) for image in parts_of(photo, random, 40)]
    factors = [1, 0.5, *random.uniform(0.15, 1.5, 38)]
    sizes = [
        tuple(max(1, int(side * by)) for side in image.shape[:2])
        for image, by in zip(images, factors, strict=True)
    ]
    resizes = [drawing.Resize(size, method) for size in sizes]
    result = resizing.resized(on_canvases(images), resizes, 68, 14, resizing.METHODS)
    assert_shows(result, map(single.resized, images, resizes), 2e-4)


@pytest.mark.parametrize("channels", [1, 3])
def test_blur_noise_and_sharpening_are_those_of_single_images(channels, photo):
    random = np.random.default_rng(channels)
    ranges = PassRanges()
    images = [as_floats(image) for image in parts_of(photo, random, 24, channels)]
    batch = on_canvases(images)
    kernels = [None, *(drawing.draw_kernel(ranges, random) for _ in images[1:])]
    assert_shows(canvases.filtered(batch, kernels, 21), map(single.filtered, images, kernels), 1e-5)
    assert_shows(batched.sharpened(batch), map(single.sharpened, images), 1e-3)
    noises = [drawing.draw_noise(ranges, image.shape, random, keyed=True) for image in images]
    wanted = [
        (image + single.noise_for(image, each)).clip(0, 1) for image, each in zip(images, noises, strict=True)
    ]
    # A grey level that rounds the other way moves its noise by up to a photon.
    assert_shows(batched.noisy(batch, noises), wanted, 3.1 / noise.PHOTONS)


def test_hashed_noise_is_uniform_and_independent():
    places = np.indices((200, 200, 3), np.int32, sparse=True)
    fields = np.stack([noise.hashed_quantiles(key, *places) for key in (0, 12345, 2**31 - 1)])
    assert stats.chisquare(np.bincount(fields.ravel(), minlength=noise.QUANTILES)).pvalue > 0.001
    values = stats.zscore(fields, axis=None)
    # Every shift along rows, columns, channels and keys at once.
    correlations = np.fft.ifftn(np.abs(np.fft.fftn(values)) ** 2).real.ravel()[1:] / values.size
    assert np.abs(correlations).max() < 5.5 / np.sqrt(values.size)


def data_in(folder, images, **arguments):
    folder.mkdir(exist_ok=True)
    for index, image in enumerate(images):
        write_pixels(folder / f"{index}.png", image)
    data = SuperResolutionData(root=folder, **{"degradation": "real"} | arguments)
    return data, data.find_usable().items["train"]


def packed_batch(data, items, seeds):
    return collate([data.load_packed(items[seed % len(items)], seed, train=True) for seed in seeds])


def assert_differ_by_rounding(ours, theirs):
    """A level that rounds the other way before a JPEG can change a whole block, but only seldom."""
    for side, wanted in zip(ours[1:], theirs[1:], strict=True):
        torch.testing.assert_close(side.cpu(), wanted.cpu(), rtol=0, atol=1e-3)
    levels = (ours[0].cpu() - theirs[0].cpu()).abs().flatten(1).mean(1) * 255
    assert levels.median() < 0.05
    assert levels.mean() < 0.5


@pytest.mark.parametrize("seed", range(8))
def test_a_batch_gives_the_pairs_that_single_images_do(seed, photo, tmp_path):
    random = np.random.default_rng(seed)
    scale, patch = 1 + seed % 4, int(random.integers(14, 20))
    # The photos may be smaller than the surroundings, and than the crop.
    images = parts_of(photo, random, 4, 1 if seed == 5 else 3, least=17 * scale, most=34 * scale)
    images[0] = images[0] if seed % 2 else images[0][: 9 * scale]
    images = [image.astype(np.uint16) * 257 if seed == 2 else image for image in images]
    arguments = {"channels": 1 if seed == 3 else 3, "sharpen": seed % 3 > 0, "shuffle_colours": seed > 3}
    stack = packed_batch(*data_in(tmp_path, images, scale=scale, patch_size=patch, **arguments), range(12))
    ours = pairs_at_once(stack.canvas, stack.plan)
    assert ours[0].shape == (12, arguments["channels"], patch, patch)
    assert all(each.is_contiguous() for each in ours)
    assert_differ_by_rounding(ours, pairs_one_by_one(stack.canvas, stack.plan))


@pytest.mark.parametrize("first_factor", PassRanges().resize_range)
def test_the_strongest_shrinking_of_any_size_keeps_white_white(first_factor):
    """Too few taps would darken it."""
    ranges, scale = Ranges(), 3

    def shrunk_to(side):
        resize = drawing.Resize((max(1, int(side)),) * 2, "area")
        return drawing.Pass(None, resize, drawing.Noise(False, True, 0))

    sides = range(scale, SIDE + 1, scale)
    damages = [
        drawing.Damage(
            (side, side),
            (shrunk_to(side * first_factor), shrunk_to(side // scale * ranges.second.resize_range[0])),
            drawing.Finish(shrunk_to(side // scale).resize, None),
        )
        for side in sides
    ]
    white = on_canvases([np.ones((side, side, 1), np.float32) for side in sides])
    assert batched.damaged(white, damages, ranges, scale)[:, 0, 0].min() == 1


def assert_alike_in_any_batch(canvas, orders):
    whole = pairs_at_once(canvas, orders)
    for chosen in ([0], [5, 3], [1, 2, 4, 6, 7]):
        part = pairs_at_once(canvas[chosen], [orders[index] for index in chosen])
        assert all(torch.equal(ours, side[chosen]) for ours, side in zip(part, whole, strict=True))


def test_a_pair_does_not_depend_on_its_batch(photo, tmp_path):
    images = parts_of(photo, np.random.default_rng(0), 4, least=20, most=80)
    stack = packed_batch(*data_in(tmp_path, images, scale=2, patch_size=16, sharpen=True), range(8))
    assert_alike_in_any_batch(stack.canvas, stack.plan)


@pytest.mark.slow
def test_a_batchs_damage_is_as_strong_as_validations(photo):
    """Validation draws its noise from NumPy's generator, and does all else with OpenCV."""
    image, ranges = as_floats(photo[100:144, 200:244]), Ranges()

    def drawn(seed, keyed):
        return drawing.draw_damage(ranges, image.shape, 2, np.random.default_rng(seed), keyed_noise=keyed)

    batch = canvases.Canvases(on_canvas(image, 44).expand(300, -1, -1, -1), torch.full((300, 2, 1), 44))
    ours = batched.damaged(batch, [drawn(seed, True) for seed in range(300)], ranges, 2).numpy()
    theirs = np.stack([as_floats(single.damaged(image, drawn(seed, False))) for seed in range(300, 600)])
    truth = cv2.resize(image, (22, 22), interpolation=cv2.INTER_AREA)
    for measure in (
        np.abs,
        np.positive,
        lambda error: np.diff(error, axis=1) ** 2,
        lambda error: error.std(3),
    ):
        samples = (measure(low - truth).reshape(300, -1).mean(1) for low in (ours, theirs))
        assert stats.ks_2samp(*samples).pvalue > 0.01


def unpacked_on_the_simulated_gpu(stacks):
    import simcuda

    simcuda.waited = simcuda.count_wait
    torch.use_deterministic_algorithms(True)
    batches, launches = [], []
    for stack in stacks:
        simcuda.state.kernels.clear()
        batches.append(unpack_on(stack, torch.device("cuda")))
        launches.append(simcuda.state.kernels.total())
    waits = list(simcuda.state.syncs)
    assert all(side.is_cuda for batch in batches for side in batch[2:])
    return waits, launches, [side.cpu().numpy() for side in batches[0][2:]]


def test_a_gpu_never_waits_and_launches_as_much_for_any_batch(gpu, photo, tmp_path):
    data, items = data_in(tmp_path, [photo[:90, :90], photo[:30, :70]], scale=2, patch_size=16, sharpen=True)
    stacks = [packed_batch(data, items, seeds) for seeds in (range(8), range(8, 10), range(10, 16))]
    waits, launches, sides = gpu.call(unpacked_on_the_simulated_gpu, stacks)
    assert waits == []
    assert launches[1] == launches[2] < 700
    assert_differ_by_rounding([torch.from_numpy(side) for side in sides], unpack_on(stacks[0], CPU)[2:])


@pytest.mark.slow
def test_a_run_on_the_simulated_gpu_never_waits_and_resumes_exactly(gpu, tmp_path):
    keys = ["task=sr", "preset=tiny", "data.degradation=real", "data.sharpen=true", "precision=bf16"]
    keys += ["trainer.val_check_interval=4", "trainer.limit_val_batches=1"]
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    gpu.run("train", *keys, f"run_dir={whole}", waits=tmp_path / "waits")
    waits = waits_by_step(tmp_path / "waits")
    assert waits[1] and not waits[2] | waits[3]
    assert gpu.start("train", *keys, f"run_dir={parts}", patch=signal_in_step(2)).wait().codes == [143]
    gpu.run("train", f"resume={parts}")
    assert distance(parts, whole) == 0


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_gives_the_cpus_pairs_in_any_batch_without_waiting(photo, tmp_path):
    stack = packed_batch(*data_in(tmp_path, [photo, photo[:300, :200]], scale=4, sharpen=True), range(24))
    unpack_on(stack, torch.device("cuda"))  # the first call plans the Fourier transforms
    pinned = stack._replace(seed=stack.seed.pin_memory(), canvas=stack.canvas.pin_memory())
    torch.cuda.set_sync_debug_mode("error")
    try:
        batch = unpack_on(pinned, torch.device("cuda"))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    ours, theirs = batch[2:], unpack_on(stack, CPU)[2:]
    assert_differ_by_rounding(ours, theirs)
    assert_alike_in_any_batch(stack.canvas.cuda(), stack.plan)
