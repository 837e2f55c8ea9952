"""What `predict` writes besides the flow, and what the task does without labels."""

import cv2
import netCDF4
import numpy as np
import pytest
import tifffile
import torch

from taskzoo.core.data.samples import collate
from taskzoo.core.outputs import OutputFolder
from taskzoo.datamodules.flow import FlowData
from taskzoo.datamodules.flow.batch import FlowBatch, FlowInput
from taskzoo.datamodules.flow.pictures import flow_colours, with_key
from taskzoo.errors import UserError
from taskzoo.models.flow_output import FlowOutput
from taskzoo.tasks.flow import OpticalFlow, writer
from tests.flow_files import fields, write_scene, write_series
from tests.runs import table
from tests.simulated import waits_by_step
from tests.videos import moving_frames, save_video


class Brightening(torch.nn.Module):
    """Flows right by 10 times the gain in brightness, and is 5 times as uncertain as the first frame is bright."""

    channels = 1

    def forward(self, first, second):
        return torch.cat([10 * (second - first), 0 * first], 1)

    def staged_flow(self, first, second):
        flow = self(first, second)
        return FlowOutput(flow, [flow], extras={"uncertainty": 5 * first}, mixtures=[0 * flow])


def frames(first, second):
    return FlowInput(["a"], None, first, second)


def confident(**args):
    return OpticalFlow(Brightening(), **{"loss": "auto", "confidence": ["occlusion", "uncertainty"]} | args)


@pytest.mark.parametrize("tile", [None, 16])
def test_occlusion_and_uncertainty_are_written_beside_the_flow(tmp_path, tile):
    first = torch.full((1, 1, 20, 40), 0.6)
    second = first + 0.3
    second[..., 10:20] = 0.6  # these pixels stand still, so those that move onto them do not come back
    batch = frames(first, second)
    task = confident(tile=tile, tile_overlap=4)
    task.writer(OutputFolder(tmp_path)).add(batch, task.infer(batch))
    hidden = cv2.imread(str(tmp_path / "a_occlusion.png"), cv2.IMREAD_UNCHANGED)
    assert np.flatnonzero(hidden[5]).tolist() == [7, 8, 9, 37, 38, 39] and hidden.max() == 255
    np.testing.assert_allclose(
        tifffile.imread(tmp_path / "a_uncertainty.tif"), np.full((20, 40), 3), rtol=1e-5
    )
    assert cv2.readOpticalFlow(str(tmp_path / "a.flo"))[0, 0] == pytest.approx([3, 0], abs=1e-5)


def test_winds_carry_their_confidence_in_the_same_file(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "draw_winds", lambda *_: None)
    write_series(tmp_path / "in", descending=["lat"])
    data = FlowData()
    data.prepare_predicting([tmp_path / "in"])
    batch = collate([data.dataset("predict")[0]])
    task = confident()
    task.writer(OutputFolder(tmp_path / "out")).add(batch, task.infer(batch))
    wanted = np.where(np.isnan(fields()["QV"]), np.nan, 5 * batch.first[0, 0])
    with netCDF4.Dataset(tmp_path / "out/0.nc") as written:
        np.testing.assert_allclose(written["uncertainty"][0, ::-1].filled(np.nan), wanted)
        assert set(written["occlusion"][0].compressed()) == {0, 1}


def test_an_uncertainty_that_is_missing_or_untrained_is_refused():
    class Plain(torch.nn.Module):
        forward = Brightening.forward

    batch = frames(*torch.rand(2, 1, 1, 8, 8))
    with pytest.raises(UserError, match="Plain does not predict its uncertainty"):
        OpticalFlow(Plain(), confidence=["uncertainty"]).infer(batch)
    with pytest.raises(UserError, match="task.loss=l1 does not train"):
        confident(loss="l1").infer(batch)
    with pytest.raises(UserError, match="task.loss=mixture needs a model"):
        OpticalFlow(Plain(), loss="mixture").loss(FlowBatch(*batch[:4], None, None, None, None))


def test_flow_from_smaller_frames_is_in_the_inputs_pixels():
    first = torch.zeros(1, 1, 20, 40)
    output = confident(frame_scale=0.5).infer(frames(first, first + 0.3))
    torch.testing.assert_close(output.flow[:, 0], torch.full((1, 20, 40), 6.0))
    assert output.extras["uncertainty"].shape == (1, 1, 20, 40)


def test_the_key_has_each_directions_colour_and_leaves_the_rest_of_the_picture():
    picture = torch.zeros(3, 400, 500)
    keyed = with_key(picture, 7)
    rows, columns = (keyed.sum(0).sum(axis).nonzero()[0, 0] for axis in (1, 0))
    assert rows > 320 and columns > 440
    wheel = keyed[:, rows + 2 : rows + 52, columns + 2 : columns + 52]
    left_and_down = flow_colours(torch.tensor([[-1.0, 0.0], [0.0, 1.0]])[:, None])[:, 0]
    torch.testing.assert_close(wheel[:, [25, 48], [1, 25]], left_and_down, atol=0.08, rtol=0)
    assert not torch.equal(keyed, with_key(picture, 30))


def test_the_unsupervised_loss_reads_plain_frames_and_never_the_truth(tmp_path):
    write_scene(tmp_path / "a"), write_scene(tmp_path / "b", seed=1)
    data = FlowData(root=tmp_path, loss="unsupervised", channels=1)
    data.prepare_training()
    batch = collate([data.dataset("train")[0]])
    task = OpticalFlow(Brightening(), loss="unsupervised")
    terms = task.loss(batch)
    assert terms.keys() == {"census", "smoothness"}
    assert task.loss(batch._replace(flow=batch.flow + 5, valid=~batch.valid)) == terms
    assert task.loss(batch._replace(plain=None)) != terms
    assert task.loss(batch._replace(observed=batch.observed & False))["census"] == 0
    swapped = batch._replace(first=batch.second, second=batch.first, plain=batch.plain.flip(1))
    torch.testing.assert_close(task.loss(swapped), terms)
    waiting = OpticalFlow(Brightening(), loss="unsupervised", visibility_from=1)
    of_all_pixels = OpticalFlow(Brightening(), loss="unsupervised", visibility="all").loss(batch)
    assert waiting.loss(batch) == of_all_pixels != terms
    waiting.stepper.set_phase(1)
    assert waiting.loss(batch) == terms


def test_a_video_trains_without_labels_is_scored_and_is_predicted_on(cli, tmp_path):
    (tmp_path / "data").mkdir()
    video = save_video(tmp_path / "data/clip.mp4", moving_frames(6))
    keys = ["task=flow", "preset=tiny", "task.loss=unsupervised", "trainer.max_steps=2", "data.batch_size=2"]
    done = cli.run("train", *keys, f"data.root={video.parent}", f"run_dir={tmp_path / 'run'}")
    assert done.result["monitor"]["metric"] == "photometric" and "epe" not in done.result["metrics"]
    assert "never feeds" not in done.output
    weights = f"weights={done.run_dir / 'checkpoints/best.ckpt'}"
    scored = cli.run("eval", weights)
    assert [row["name"] for row in table(scored.run_dir / "samples.csv")] == ["clip.mp4/000004"]
    assert scored.result["baseline"] == done.result["baseline"]
    assert scored.result["scoring"]["lead_metric"] == "photometric"
    cli.run("predict", weights, f"input={video}", f"output={tmp_path / 'out'}", "task.confidence=[occlusion]")
    written = sorted(file.name for file in (tmp_path / "out/clip").iterdir())
    assert written == [f"00000{n}{end}" for n in range(5) for end in (".flo", "_flow.png", "_occlusion.png")]


@pytest.mark.slow
def test_the_unsupervised_step_is_deterministic_and_never_waits_on_a_simulated_gpu(gpu, tmp_path):
    keys = [
        "task=flow",
        "preset=tiny",
        "task.loss=unsupervised",
        "precision=bf16",
        "trainer.deterministic=true",
    ]
    keys += ["trainer.max_steps=4", "trainer.limit_val_batches=1", "data.batch_size=2"]
    gpu.run("train", *keys, f"run_dir={tmp_path / 'run'}", waits=tmp_path / "waits")
    waits = waits_by_step(tmp_path / "waits")
    assert waits[1] and waits[2] == waits[3] == set()
