"""PIV: the drawn particles, cross-correlation, the network and their commands."""

from functools import partial

import cv2
import numpy as np
import pytest
import tifffile
import torch

from benchmarks.piv import FLOWS, SIDE, record, run_network, vortices
from taskzoo.core.data.samples import collate
from taskzoo.datamodules.flow import FlowData, particles
from taskzoo.engine import build
from taskzoo.engine.config.request import Request
from taskzoo.engine.configure import configure
from taskzoo.errors import UserError
from taskzoo.models.piv import CrossCorrelation, PIVNet
from tests.configs import decided, settings_of, task_and_data
from tests.flow_files import write_flow

SMALL = ("experiment=flow_piv", "preset=demo", "model.width=4", "data.crop_size=32")


def new_network():
    torch.manual_seed(0)
    return PIVNet(width=8, dilations=[1])


def as_batch(frame):
    return torch.tensor(frame)[None, None] / 255


@pytest.fixture(scope="module")
def swirl():
    """Frames of the benchmark's camera, which shares no code with training's, and their flow."""

    def flow(z):
        return 6.3 - 3.6j + 0.02j * (z - 48)

    truth = flow(np.arange(101) + 1j * np.arange(90)[:, None])
    frames = [as_batch(each[:90, :101]) for each in record(flow, noise=2, loss=0, seed=9)]
    return *frames, torch.tensor(np.stack([truth.real, truth.imag]))[None].float()


def test_drawn_particles_move_by_their_flow():
    """OpenCV's warp undoes the true flow better than one that is half a pixel off in any direction."""
    wins = 0
    for seed in range(12):
        first, second, flow = particles.make_pair((64, 80), np.random.RandomState(seed))
        places = np.dstack(np.meshgrid(np.arange(80), np.arange(64))) + flow
        inside = ((places > 2) & (places < (77, 61))).all(2)
        fits = []
        for offset in ((0, 0), (0.5, 0), (-0.5, 0), (0, 0.5), (0, -0.5)):
            back = cv2.remap(np.float32(second), np.float32(places + offset), None, cv2.INTER_LANCZOS4)
            fits.append(np.corrcoef(first[inside, 0], back[inside])[0, 1])
        wins += np.argmax(fits) == 0
    assert wins == 12


def test_particles_enter_the_frame(monkeypatch):
    monkeypatch.setattr(particles, "_flow", lambda size, random: np.full((2, *size), 16.0))
    monkeypatch.setattr(particles, "_background", lambda size, random: 0)
    seconds = np.array([particles.make_pair((32, 32), np.random.RandomState(n)).second for n in range(30)])
    assert seconds[:, :12].mean() == pytest.approx(seconds[:, 20:].mean(), rel=0.25)


def test_training_pairs_follow_the_seed_and_validation_is_fixed():
    data = FlowData(demo=True, demo_images="particles", channels=1, crop_size=16)
    data.prepare_training()
    train, val = data.items["train"][0], data.items["val"]
    assert torch.equal(data.load(train, 1, True).second, data.load(train, 1, True).second)
    assert not torch.equal(data.load(train, 1, True).flow, data.load(train, 2, True).flow)
    assert torch.equal(data.load(val[0], 1, False).second, data.load(val[0], 2, False).second)
    assert not torch.equal(data.load(val[0], 1, False).flow, data.load(val[1], 1, False).flow)


@pytest.mark.parametrize(("make", "limit"), [(CrossCorrelation, 0.1), (new_network, 0.2)])
@torch.no_grad()
def test_a_known_flow_is_found_at_any_exposure(make, limit, swirl):
    """Even a new network finds it, since it starts as least squares."""
    first, second, truth = swirl
    model = make()
    flow = model(first, second)
    assert (flow - truth)[..., 16:-16, 16:-16].norm(dim=1).mean() < limit
    # Eight bits of signal over a camera's offset in a 16-bit file, with a weaker second pulse.
    dim = model((255 * first + 400) / 65535, (150 * second + 400) / 65535)
    assert (dim - flow).abs().mean() < 1e-3


@pytest.mark.parametrize("make", [CrossCorrelation, new_network])
@pytest.mark.parametrize("size", [(1, 1), (7, 45)])
@torch.no_grad()
def test_tiny_and_blank_frames_give_a_finite_flow(make, size):
    frames = torch.rand(2, 2, 3, *size, generator=torch.manual_seed(0))
    frames[:, 1] = 0.5
    flow = make()(*frames)
    assert flow.shape == (2, 2, *size) and flow.isfinite().all()


def test_correlation_finds_no_motion_in_blank_frames_and_bridges_a_bad_window(swirl):
    assert CrossCorrelation()(*torch.full((2, 1, 1, 40, 40), 0.3)).abs().max() < 1e-3
    first, second, truth = swirl
    second = second.clone()
    second[..., 34:46, 48:60] = first[..., 10:22, 10:22]
    assert (CrossCorrelation()(first, second) - truth)[..., 16:-16, 16:-16].norm(dim=1).max() < 1


def test_the_recipe_needs_no_data_and_scores_cross_correlation(tmp_path):
    assert settings_of("experiment=flow_piv").data.get("demo")
    task, data = task_and_data(settings_of(*SMALL), tmp_path)
    batch = collate([data.dataset("val")[index] for index in range(3)])
    errors = {name: task.sample_scores(batch, each)["epe"] for name, each in task.baselines(batch).items()}
    assert errors.keys() == {"zero flow", "cross-correlation"}
    assert errors["cross-correlation"].median() < errors["zero flow"].median() / 3
    sum(task.loss(batch).values()).backward()
    assert all(each.grad.abs().sum() > 0 for each in task.model.parameters())


def test_only_a_classical_method_runs_without_weights_and_it_does_not_train(tmp_path):
    def task_of(model):
        invocation = configure(Request.of("predict", ["task=flow", f"model={model}"]))
        return build.load_for_inference(invocation.settings, invocation.weights)

    assert isinstance(task_of("cross_correlation").model, CrossCorrelation)
    with pytest.raises(UserError, match="No weights were given"):
        task_of("pivnet")
    with pytest.raises(UserError, match="CrossCorrelation has nothing to train"):
        decided(tmp_path, "task=flow", "model=cross_correlation", "preset=tiny")


@pytest.mark.slow
def test_the_commands_take_a_users_12_bit_pairs(cli, tmp_path):
    root = tmp_path / "pairs"
    root.mkdir()
    flow = FLOWS["channel, 12 px"]
    truth = flow(np.arange(SIDE) + 1j * np.arange(SIDE)[:, None])
    truth = np.dstack([truth.real, truth.imag])
    for seed in range(3):
        for number, frame in enumerate(record(flow, 2, 0, seed), 1):
            tifffile.imwrite(root / f"{seed:05}_img{number}.tif", frame.astype(np.uint16) * 16)
        write_flow(root / f"{seed:05}_flow.flo", truth)

    trained = cli.run(
        "train", *SMALL, f"data.root={root}", "trainer.max_steps=2", f"run_dir={tmp_path / 'run'}"
    )
    assert trained.result["baselines"]["cross-correlation"]["epe"] < 0.3
    classical = ("task=flow", "model=cross_correlation")
    assert cli.run("eval", *classical, f"data.root={root}").result["metrics"]["epe"] < 0.3
    pair = f"input=[{root}/00000_img1.tif,{root}/00000_img2.tif]"
    cli.run("predict", *classical, pair, f"output={tmp_path / 'out'}")
    (written,) = (tmp_path / "out").glob("*.flo")
    assert np.abs(cv2.readOpticalFlow(str(written)) - truth).mean() < 0.2


def test_correlation_keeps_the_peaks_of_small_vortices():
    flow = partial(vortices, amplitude=2, wavelength=96)
    found = run_network(CrossCorrelation(), *record(flow, noise=0, loss=0, seed=9))
    assert found.real[48:-8:96, 24::96].mean() == pytest.approx(-2, abs=0.2)
