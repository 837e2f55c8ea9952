"""diffusers' networks and folders, in and out."""

import copy
import json
import shutil

import pytest
import torch

import taskzoo
from taskzoo.commands.export_folder import write_folder
from taskzoo.errors import UserError
from taskzoo.io.tensor_files import read_weights
from taskzoo.models.adapters.diffusers_dit import DiT
from taskzoo.models.adapters.diffusers_unet import DiffusersUNet
from taskzoo.models.unet import UNet
from taskzoo.tasks.diffusion import Diffusion
from tests.diffusers_files import autoencoder, randomised
from tests.runs import contents

diffusers = pytest.importorskip("diffusers")

NETWORKS = {
    "unet": lambda **keys: UNet(widths=[8, 8], depth=1, heads=2, groups=2, scale_shift=True, **keys),
    "adapter": lambda **keys: DiffusersUNet(
        widths=[8, 8], depth=1, groups=2, options={"act_fn": "mish"}, **keys
    ),
    "dit": lambda **keys: DiT(width=16, layers=2, heads=2, **keys),
}
TIME = torch.tensor([300.0, 20.0])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def recognise(folder, **typed):
    return Diffusion.recognise(read_weights(folder), typed)


def build(network, classes=(), **args):
    model = NETWORKS[network](channels=2 if "autoencoder" in args else 1, num_classes=len(classes))
    task = Diffusion(
        randomised(model, 0.05),
        image_size=8,
        conditional=bool(classes),
        classes=classes,
        sampling_steps=2,
        **args,
    )
    return task.eval().requires_grad_(False)


def stock_dit(**config):
    shape = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2, "sample_size": 4}
    return diffusers.DiTTransformer2DModel(**shape, in_channels=2, num_embeds_ada_norm=3, **config).eval()


def test_the_dit_starts_at_zero_and_has_the_papers_size():
    assert not NETWORKS["dit"]()(torch.randn(2, 3, 4, 4), TIME).any()
    with torch.device("meta"):
        count = sum(each.numel() for each in DiT(4, 1000, 1152, 28, 16).parameters())
    assert count == pytest.approx(675e6, rel=1e-3)


def test_the_dit_hides_no_labels_itself_and_trains_no_class():
    model = randomised(NETWORKS["dit"](num_classes=2)).train()
    noisy, time, labels = torch.randn(200, 3, 2, 2), torch.zeros(200), torch.zeros(200, dtype=torch.long)
    assert torch.equal(model(noisy, time, labels), model(noisy, time, labels))
    model(noisy, time, labels + 2).square().sum().backward()
    assert all(each.grad is not None for each in model.parameters())
    assert model.embedders[0].class_embedder.embedding_table.weight.grad.any(1).tolist() == [
        False,
        False,
        True,
    ]


@torch.no_grad()
def test_the_dit_keeps_each_patch_of_an_oblong_input_in_its_place():
    model = randomised(NETWORKS["dit"]())
    for block in model.transformer_blocks:  # without attention, a patch's output depends on that patch alone
        block.attn1.to_out[0].weight.zero_()
    noisy = torch.randn(2, 3, 8, 12)
    torch.testing.assert_close(
        model(noisy, TIME)[..., :8],
        model.to_diffusers((8, 8))[0].eval()(noisy[..., :8], TIME, torch.tensor([0, 0])).sample,
    )
    with pytest.raises(UserError, match="not square"):
        model.to_diffusers((8, 12))


@pytest.mark.parametrize("network", ["adapter", "dit"])
@pytest.mark.parametrize(("before", "after"), [([], ["a"]), (["a", "b"], []), (["a", "b"], ["b", "c", "d"])])
def test_fine_tuning_on_other_classes_starts_from_the_same_function(network, before, after):
    old, new, noisy = build(network, before), build(network, after), torch.randn(2, 1, 8, 8)
    new.model.load_state_dict(new.adapt_weights(old.model.state_dict(), {"classes": before}))
    torch.testing.assert_close(new(noisy, TIME), old(noisy, TIME))
    if "b" in after:
        torch.testing.assert_close(
            new(noisy, TIME, torch.tensor([0, 1])), old(noisy, TIME, torch.tensor([1, 2]))
        )


@pytest.mark.parametrize(
    ("network", "args", "pipeline"),
    [
        ("unet", {"schedule": "cosine", "prediction": "v"}, "DDPMPipeline"),
        ("unet", {"process": "flow", "shift": 2, "clip": False}, "DDPMPipeline"),
        ("adapter", {"beta_range": [0.001, 0.01], "sampler": "ddpm", "variance": "large"}, "DDPMPipeline"),
        ("dit", {"autoencoder": {}, "classes": ["cat", "3"], "guidance": 2}, "DiTPipeline"),
        ("dit", {"autoencoder": {}}, "DiTPipeline"),
        ("unet", {"process": "edm", "sigma_data": 0.4, "clip": False}, "do not scale EDM's"),
        ("unet", {"classes": ["cat", "3"], "guidance": 2}, "passes no labels"),
        ("unet", {"timesteps": 400}, "takes 2.5 times the timestep"),
        ("unet", {"autoencoder": {}}, "has no autoencoder"),
        ("dit", {"process": "flow", "clip": False}, "cannot run a flow scheduler and DiTPipeline needs an"),
        ("dit", {"autoencoder": {"shift_factor": 0.2}}, "does not shift latents"),
    ],
)
def test_an_export_is_a_pipeline_or_says_why_not_and_reads_back(tmp_path, caplog, network, args, pipeline):
    if "autoencoder" in args:
        autoencoder(**args["autoencoder"]).save_pretrained(tmp_path / "vae")
        args = args | {"autoencoder": tmp_path / "vae"}
    task = build(network, **args)
    write_folder(task, "diffusers", tmp_path / "out")
    index = tmp_path / "out/model_index.json"
    if pipeline.endswith("Pipeline"):
        assert json.loads(index.read_text())["_class_name"] == pipeline
    else:
        assert pipeline in caplog.text and not index.exists()
    imported = recognise(tmp_path / "out")
    model = type(task.model)(**imported.model_args)
    model.load_state_dict(imported.state)
    sampling = {key: args[key] for key in args.keys() & {"sampler", "variance", "guidance"}}
    again = Diffusion(model, **imported.task_args, **sampling, sampling_steps=2).eval()
    assert again.classes == task.classes
    torch.testing.assert_close(again.sample(2), task.sample(2), atol=1e-4, rtol=0)


@pytest.mark.parametrize("process", ["ddpm", "edm"])
def test_an_export_that_samples_otherwise_is_not_written(tmp_path, process):
    task = build("unet", process=process)
    task.model.arguments["sin_first"] = True
    with pytest.raises(UserError, match="samples differ from ours"):
        write_folder(task, "diffusers", tmp_path / "out")
    assert not any(tmp_path.iterdir())


def test_heads_of_two_widths_are_refused():
    with pytest.raises(UserError, match=r"one width of head, and this network has \[4, 8\]"):
        UNet(widths=[8, 16], attention_levels=[0], heads=2, groups=2).to_diffusers((8, 8))


def test_the_command_replaces_only_an_earlier_export(cli, shared, tmp_path):
    weights = shutil.copytree(shared / "cases/diffusers_checkpoint", tmp_path / "weights")
    out = tmp_path / "out"
    export = (f"weights={weights}", "format=diffusers")
    assert "add format=diffusers" in cli.fails("export", export[0], f"output={out}")
    assert "weights themselves" in cli.fails("export", *export, f"output={weights}", "overwrite=true")
    out.mkdir()
    (out / "README.md").write_text("mine")
    assert "no export" in cli.fails("export", *export, f"output={out}", "overwrite=true")
    (out / "taskzoo.json").write_text('{"entries": ["vae", ".."]}')
    (out / "vae").mkdir()
    before = contents(out)
    assert "overwrite=true" in cli.fails("export", *export, f"output={out}") and contents(out) == before
    assert "DDPMPipeline" in cli.run("export", *export, f"output={out}", "overwrite=true").output
    assert {each.name for each in out.iterdir()} == {
        "README.md",
        "taskzoo.json",
        "model_index.json",
        "unet",
        "scheduler",
    }


@torch.no_grad()
def test_a_checkpoint_gives_its_average_with_its_runs_scheduler(shared, tmp_path):
    run = shutil.copytree(shared / "cases/diffusers_checkpoint", tmp_path / "run")
    for path in (run, *run.rglob("*")):
        path.chmod(0o755)
    checkpoint = run / "checkpoint-500"
    noisy = torch.randn(2, 3, 8, 8)
    ema, live = (
        diffusers.UNet2DModel.from_pretrained(checkpoint / name, low_cpu_mem_usage=False)
        for name in ("unet_ema", "unet")
    )
    live = randomised(copy.deepcopy(live))
    live.save_pretrained(checkpoint / "unet")  # the case has the same weights in both
    torch.testing.assert_close(
        taskzoo.load_model(checkpoint)(noisy, TIME), ema(noisy, TIME).sample, atol=1e-4, rtol=0
    )
    for imported in (recognise(checkpoint, ema_decay=None), recognise(checkpoint / "unet")):
        assert torch.equal(imported.state["stem.weight"], live.conv_in.weight)
    shutil.rmtree(run / "scheduler")
    with pytest.raises(UserError, match="say it with task.prediction"):
        recognise(checkpoint)
    assert torch.equal(recognise(checkpoint, prediction="v").state["stem.weight"], ema.conv_in.weight)


@torch.no_grad()
def test_a_conditional_unet_has_guidance_only_if_a_label_is_said_to_mean_none(tmp_path):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    unet = diffusers.UNet2DModel(8, **blocks, norm_num_groups=2, num_class_embeds=3).eval()
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(tmp_path)
    noisy, labels = torch.randn(2, 3, 8, 8), torch.tensor([2, 0])
    task = taskzoo.load_task(tmp_path)
    assert (task.classes, task.condition.dropout) == (["0", "1", "2"], 0)
    guided = taskzoo.load_task(tmp_path, overrides=["task.classes=[cat,dog]", "task.guidance=2"])
    assert guided.model.num_classes == 2
    for each in (task, guided):
        torch.testing.assert_close(
            each(noisy, TIME, labels), unet(noisy, TIME, labels).sample, atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("is_published", [True, False])
@torch.no_grad()
def test_a_dit_pipeline_computes_the_same(tmp_path, is_published):
    dit = stock_dit(out_channels=4 if is_published else None)
    if is_published:
        for block in dit.transformer_blocks:
            block.norm1.emb.load_state_dict(dit.transformer_blocks[0].norm1.emb.state_dict())
    pipeline = diffusers.DiTPipeline(dit, autoencoder(3), diffusers.DDIMScheduler(clip_sample=False))
    pipeline.register_to_config(id2label={"0": "tench, Tinca tinca", "1": "crane", "2": "crane"})
    pipeline.save_pretrained(tmp_path)
    if is_published:  # by its class's earlier name
        config = tmp_path / "transformer/config.json"
        config.write_text(config.read_text().replace("DiTTransformer2DModel", "Transformer2DModel"))
    task = taskzoo.load_task(tmp_path, overrides=["task.sampling_steps=2"])
    assert task.classes == ["tench", "crane_1", "crane_2"]
    assert (len(task.model.embedders), task.condition.dropout) == ((1, 0.1) if is_published else (2, 0))
    noisy, labels = torch.randn(2, 2, 4, 4), torch.tensor([1, 3])
    torch.testing.assert_close(
        task(noisy, TIME, labels), dit(noisy, TIME, labels).sample[:, :2], atol=1e-4, rtol=0
    )
    assert task.sample(1).shape == (1, 3, 8, 8)
