"""The full encoders against full generators. All weights are seeded noise in the published layouts."""

import shutil

import pytest
from torchvision.models import resnet50

from tests.inversion_files import (
    alexnet_state,
    arcface_state,
    generator_state,
    moco_checkpoint,
    save,
    with_statistics,
    write_photos,
)

pytestmark = pytest.mark.slow

WIDTHS = (512, 512, 512, 512, 512, 256, 128, 64, 32)
WATCH = """
import hashlib
from taskzoo.tasks.inversion import Inversion

def digest(network):
    return hashlib.sha256(b"".join(each.numpy().tobytes() for each in network.state_dict().values())).digest()

def before(self):
    self.digests = [digest(each) for each in (self.model.styles, *self.network_set.frozen)]

def after(self):
    same = [digest(each) == old for each, old in zip((self.model.styles, *self.network_set.frozen), self.digests)]
    assert all(each.grad is None for network in self.network_set.frozen for each in network.parameters())
    print("unchanged:", same, flush=True)

Inversion.on_train_start, Inversion.on_train_end = before, after
"""


@pytest.mark.parametrize(
    ("experiment", "levels", "steps"),
    [("inversion_original", 7, 2), ("inversion_original", 9, 1), ("inversion_psp", 4, 1)],
    ids=["original-256px", "original-1024px", "psp-32px"],
)
def test_trains_with_every_term_and_leaves_frozen_networks_alone(cli, tmp_path, experiment, levels, steps):
    files = {
        "generator": {"g_ema": generator_state(WIDTHS[:levels], style_dim=512, mapping_depth=8)},
        "alexnet_file": alexnet_state(),
        "arcface_file": arcface_state(),
        "moco_file": moco_checkpoint(with_statistics(resnet50())),
    }
    paths = [f"task.{key}={save(tmp_path / f'{key}.pt', contents)}" for key, contents in files.items()]
    del files
    try:
        done = cli.run(
            "train",
            f"experiment={experiment}",
            *paths,
            "task.losses.moco=0.5",
            "task.losses.w_norm=0.005",
            f"data.root={write_photos(tmp_path / 'photos', 3, size=(300, 280))}",
            "data.batch_size=1",
            f"trainer.max_steps={steps}",
            f"run_dir={tmp_path / 'run'}",
            patch=WATCH,
        )
        result = done.result
    finally:
        shutil.rmtree(tmp_path)
    print(done.output)
    assert result["step"] == steps and "unchanged: [False, True, True, True, True]" in done.output
    assert all(result["metrics"][f"loss_{term}"] > 0 for term in ("mse", "lpips", "id", "moco", "w_norm"))
    assert {"other_lpips", "arcface_similarity"} < result["metrics"].keys()
