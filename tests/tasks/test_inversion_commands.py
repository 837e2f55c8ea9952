import shutil
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from PIL import Image

import taskzoo
from taskzoo.models.style_encoder import StyleEncoder
from tests.inversion_files import (
    generator_state,
    psp_checkpoint,
    published_state,
    save,
    small_encoder,
    write_photos,
)


@pytest.fixture
def scratch(tmp_path):
    """A folder for files too large to leave behind."""
    yield tmp_path
    shutil.rmtree(tmp_path)


@pytest.fixture(scope="module")
def run(cli, tmp_path_factory):
    """A tiny demo run that has been moved since."""
    folder = tmp_path_factory.mktemp("inversion")
    cli.run("train", "task=inversion", "preset=tiny", f"run_dir={folder / 'first'}")
    return (folder / "first").rename(folder / "moved")


@torch.no_grad()
def test_generator_reference(reference, scratch):
    case = reference("stylegan2_64")
    generator = taskzoo.load_model(case.save(scratch / "g.pt"))
    torch.testing.assert_close(generator.map(case["z"]), case["w"], rtol=0, atol=case.tolerance)
    torch.testing.assert_close(generator(case["w_plus"]), case["image"], rtol=0, atol=case.tolerance)


@torch.no_grad()
@pytest.mark.parametrize("name", [pytest.param("encoder_ir50", marks=pytest.mark.slow), "encoder_resnet"])
def test_encoder_reference(reference, scratch, name):
    """The next test holds the first case to the same codes, through a pSp file."""
    case = reference(name)
    codes = taskzoo.load_model(case.save(scratch / "e.pt"))(case["image"] / 127.5 - 1)
    torch.testing.assert_close(codes, case["codes"], rtol=0, atol=case.tolerance)


@torch.no_grad()
def test_a_psp_file_of_the_references_predicts_with_no_other_argument(cli, reference, scratch):
    case, average = reference("encoder_ir50"), reference("stylegan2_64")["w"][0]
    # The encoder has the 8 styles of a 32 px generator, so the 64 px layers are left out.
    last_level = ("convs.6.", "convs.7.", "to_rgbs.3.", "noises.noise_7", "noises.noise_8")
    whole = reference("stylegan2_64").checkpoint()["g_ema"]
    state = {key: value for key, value in whole.items() if not key.startswith(last_level)}
    file = save(scratch / "psp.pt", psp_checkpoint(case.checkpoint()["model"], state, average.repeat(8, 1)))
    Image.fromarray(case.arrays["image"][0].transpose(1, 2, 0)).save(scratch / "face.png")
    cli.run("predict", f"weights={file}", f"input={scratch / 'face.png'}", f"output={scratch / 'out'}")
    codes = torch.from_numpy(np.load(scratch / "out/face.npy"))
    torch.testing.assert_close(codes, case["codes"][0] + average, rtol=0, atol=case.tolerance)
    generator = taskzoo.load_model(save(scratch / "g.pt", {"g_ema": state, "latent_avg": average}))
    wanted = torch.nn.AdaptiveAvgPool2d(256)(generator(codes[None]))[0].clamp(-1, 1).permute(1, 2, 0)
    np.testing.assert_allclose(
        np.array(Image.open(scratch / "out/face.png")), (wanted + 1) * 127.5, atol=0.51
    )


@pytest.mark.slow
def test_a_moved_demo_run_predicts_and_resumes(cli, run, tmp_path):
    assert "demo generator" in torch.load(run / "demo_generator.pt")["about"]
    photos = write_photos(tmp_path / "photos", 2, size=(1, 9))
    cli.run(
        "predict", f"weights={run}/checkpoints/last.ckpt", f"input={photos}", f"output={tmp_path / 'out'}"
    )
    written = {file.relative_to(tmp_path / "out").as_posix() for file in (tmp_path / "out").rglob("[!.]*.*")}
    written = {name for name in written if not name.startswith(".")}  # without the journal for resume=auto
    assert written == {"0.png", "0.npy", "previews/0.png", "1.png", "1.npy", "previews/1.png"}
    copy = shutil.copytree(run, tmp_path / "copy")
    assert cli.run("train", f"resume={copy}", "trainer.max_steps=5").result["step"] == 5


def test_a_run_resumes_after_its_trunks_starting_file_is_deleted(cli, tmp_path):
    source = StyleEncoder("resnet", (4, 4, 8, 8), (1, 1, 1, 1), 32, 8, 8)
    trunk = save(tmp_path / "trunk.pth", source._trunk_as_published().state_dict())
    start = [
        "model.trunk=resnet",
        "task.trunk_start=imagenet",
        f"task.imagenet_file={trunk}",
        "optimizer.lr=0",
    ]
    cli.run("train", "task=inversion", "preset=tiny", *start, f"run_dir={tmp_path / 'run'}")
    trunk.unlink()
    assert cli.run("train", f"resume={tmp_path / 'run'}", "trainer.max_steps=5").result["step"] == 5
    assert torch.equal(
        taskzoo.load_model(tmp_path / "run/checkpoints/last.ckpt").conv1.weight, source.conv1.weight
    )


def test_a_checkpoint_takes_its_own_generator_only(cli, run, tmp_path):
    weights = f"weights={run}/checkpoints/last.ckpt"
    other = save(tmp_path / "other.pt", {"g_ema": generator_state()})
    assert "not the generator that" in cli.fails("eval", weights, f"task.generator={other}")
    alone = shutil.copy(run / "checkpoints/last.ckpt", tmp_path / "alone.ckpt")
    assert "task.generator=FILE" in cli.fails("eval", f"weights={alone}")
    found = cli.run("eval", f"weights={alone}", f"task.generator={run}/demo_generator.pt").result
    refined = cli.run("eval", weights, "task.refine_steps=5").result
    assert refined["metrics"]["mse"] < found["metrics"]["mse"]


def test_an_export_can_carry_the_generator(cli, run, tmp_path):
    checkpoint, export = run / "checkpoints/last.ckpt", tmp_path / "both.safetensors"
    cli.run("export", f"weights={checkpoint}", f"output={export}", "embed=true")
    task, image = taskzoo.load_task(export), torch.rand(1, 3, 32, 32)
    assert task.generator_file == str(export)
    torch.testing.assert_close(task(image), taskzoo.load_task(checkpoint)(image), rtol=0, atol=0)


def test_trains_on_the_generators_samples_and_refuses_a_mismatch(cli, tmp_path):
    encoder = save(tmp_path / "e.pt", {"model": published_state(small_encoder())})
    fitting, larger = (save(tmp_path / f"{n}.pt", {"g_ema": generator_state([4] * n)}) for n in (4, 5))
    recipe = [f"weights={encoder}", "task.losses.lpips=0", "trainer.max_steps=2", "data.generated_samples=40"]
    done = cli.run("train", *recipe, f"task.generator={fitting}", f"run_dir={tmp_path / 'run'}")
    assert "drawn from the generator" in done.output and done.result["samples"] == 2
    assert done.result["baseline"]["mse"] > 0
    assert "do not match" in cli.fails(
        "train", *recipe, f"task.generator={larger}", f"run_dir={tmp_path / 'no'}"
    )
    assert "task.generator=FILE" in cli.fails("eval", "task=inversion", f"weights={fitting}")


def test_two_ranks_end_with_one_encoder(cli, tmp_path):
    keep = f"""
import torch
from taskzoo.tasks.inversion import Inversion
Inversion.on_train_start = lambda self: setattr(self, "first", self.model.styles[0].linear.weight.clone())
Inversion.on_train_end = lambda self: torch.save(
    (self.first, dict(self.model.named_parameters())), f"{tmp_path}/{{self.global_rank}}.pt"
)
"""
    cli.run("train", "task=inversion", "preset=tiny", f"run_dir={tmp_path / 'run'}", ranks=2, patch=keep)
    (start, first), (_, second) = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert not torch.equal(start, first["styles.0.linear.weight"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "strategy"),
    [("ranger", "ddp_sharded"), pytest.param("lookahead", "deepspeed", marks=pytest.mark.slow)],
)
def test_slow_weights_resume_exactly_when_sharded(cli, tmp_path, optimizer, strategy):
    if strategy == "deepspeed" and not find_spec("deepspeed"):
        pytest.skip("needs the deepspeed extra")
    recipe = [
        "task=inversion",
        "preset=tiny",
        "scheduler=constant",
        f"optimizer={optimizer}",
        "optimizer.k=3",
    ]
    for name, steps in (("whole", 4), ("parts", 2)):
        length, folder = f"trainer.max_steps={steps}", f"run_dir={tmp_path / name}"
        cli.run("train", *recipe, f"strategy={strategy}", length, folder, ranks=2)
    cli.run("train", f"resume={tmp_path / 'parts'}", "trainer.max_steps=4", ranks=2)
    whole, parts = (torch.load(tmp_path / name / "checkpoints/last.ckpt") for name in ("whole", "parts"))
    torch.testing.assert_close(parts["state_dict"], whole["state_dict"], rtol=0, atol=0)
