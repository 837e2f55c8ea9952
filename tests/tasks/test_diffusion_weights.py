import json
import random
import shutil

import pytest
import torch

import taskzoo
from taskzoo.datamodules.diffusion.batch import DiffusionBatch
from taskzoo.errors import UserError
from taskzoo.io.downloads import fetch_hub
from taskzoo.io.tensor_files import read_weights
from taskzoo.models.unet.pretrained import read_settings
from taskzoo.tasks.diffusion import Diffusion

HUB_MODEL = "google/ddpm-cifar10-32"


def lay_out(case, folder):
    (folder / "cifar.json").write_text(json.dumps(case.config))
    return case.save(folder / "00001000.pt")


def recognise(path, **typed):
    return Diffusion.recognise(read_weights(path), typed)


@pytest.fixture
def small_case(reference):
    return reference("diffusion_unet_ema")


@pytest.mark.parametrize("name", ["diffusion_unet", "diffusion_unet_ema"])
@torch.no_grad()
def test_reference_case(reference, tmp_path, name):
    case = reference(name)
    file = lay_out(case, tmp_path)

    def check(ours, key):
        print(f"{name} {key}: {(ours - case[key]).abs().max():.1e}")
        torch.testing.assert_close(ours, case[key], atol=case.tolerance, rtol=0)

    timesteps = case.config["diffuser"]["T"]
    check(taskzoo.load_model(file)(case["x_t"], case["t"] * 1000 / timesteps), "eps")
    for eta, key in ((0, "sample_eta0"), (0.5, "sample_eta05")):
        task = taskzoo.load_task(
            file, overrides=["task.sampler=ddim", "task.sampling_steps=5", f"task.eta={eta}"]
        )
        assert task.sampler.times == case["sample_times"].tolist()
        noise = iter([case["init"], *case["step_noise"]])
        check(list(task.sampler.trajectory(task.pipeline.denoise, noise.__next__))[-1].clean, key)
    check(task.process.level(case["t"].view(-1, 1, 1, 1)).add_noise(case["x0"], case["noise"]), "x_t")
    batch = DiffusionBatch(
        None, None, case["x0"], None, case["noise"], (case["t"] + 0.5) / timesteps, None, None
    )
    check(task.loss(batch)["denoising"], "loss")


def test_the_ema_is_taken_unless_turned_off_and_a_young_one_is_flagged(small_case, tmp_path, caplog):
    file, saved = lay_out(small_case, tmp_path), small_case.checkpoint()
    averaged = saved["ema_state_dict"]
    averaged["n_averaged"] = torch.tensor(1000)
    live = {key.removeprefix("module."): value for key, value in averaged.items() if key != "n_averaged"}
    live["unet.out.2.bias"] = live["unet.out.2.bias"] + 1
    torch.save(saved | {"model_state_dict": live, "optimizer_state_dict": {"state": {}}}, file)
    assert torch.equal(recognise(file, ema_decay=None).state["out_conv.bias"], live["unet.out.2.bias"])
    assert not caplog.text
    assert torch.equal(recognise(file).state["out_conv.bias"], averaged["module.unet.out.2.bias"])
    assert "still 90% the starting weights" in caplog.text


def test_the_configuration_is_found_among_others_or_named(reference, small_case, tmp_path):
    file = lay_out(small_case, tmp_path)
    (tmp_path / "another.json").write_text(json.dumps(reference("diffusion_unet").config))
    (tmp_path / "notes.json").write_text("[1]")
    assert recognise(file).model_args["heads"] == 2
    with pytest.raises(UserError, match=r"is not the network that .*another.json describes"):
        recognise(file, config_file=tmp_path / "another.json")

    twin = json.loads(json.dumps(small_case.config))
    twin["diffuser"]["unet"]["num_heads"] = 4
    (tmp_path / "twin.json").write_text(json.dumps(twin), encoding="utf-16")
    with pytest.raises(UserError, match=r"several configurations beside it \(cifar.json, twin.json\)"):
        recognise(file)
    assert recognise(file, config_file=tmp_path / "twin.json").model_args["heads"] == 4

    twin["diffuser"]["linear"] = True
    (tmp_path / "twin.json").write_text(json.dumps(twin))
    with pytest.raises(UserError, match="another schedule"):
        recognise(file, config_file=tmp_path / "twin.json")

    for path in tmp_path.glob("*.json"):
        path.unlink()
    with pytest.raises(UserError, match="task.config_file=FILE"):
        recognise(file)


def test_half_precision_and_numbers_as_text_read_like_the_clean_file(small_case, tmp_path):
    file = lay_out(small_case, tmp_path)
    clean = recognise(file)
    tensors = small_case.checkpoint()["ema_state_dict"]
    torch.save({key: value.half() for key, value in tensors.items()}, file)
    text = json.dumps(small_case.config).replace('"T": 400', '"T": "400"').replace("[16, 24]", '[16.0, "24"]')
    (tmp_path / "cifar.json").write_text(text, encoding="utf-8-sig")
    twin = recognise(file)
    assert (twin.model_args, twin.task_args) == (clean.model_args, clean.task_args)
    torch.testing.assert_close(twin.state, clean.state, atol=2e-3, rtol=0)


def alterations(text, count):
    """Cut the JSON `text` off, or replace one of its values."""
    generator = random.Random(0)
    for _ in range(count):
        if generator.random() < 0.2:
            yield text[: generator.randrange(len(text) - 2)]
            continue
        node = contents = json.loads(text)
        while isinstance(node[key := generator.choice(list(node))], dict):
            node = node[key]
        node[key] = generator.choice([None, -1, 0, 7, 1e300, 10**400, 0.5, "x", [], [[]], ["x"], {}, True])
        yield json.dumps(contents)


def test_a_damaged_configuration_gives_our_error_or_the_right_tensors(small_case, tmp_path):
    file = lay_out(small_case, tmp_path)
    weights, config = read_weights(file), tmp_path / "cifar.json"
    clean, refused = Diffusion.recognise(weights, {}), 0
    for text in alterations(config.read_text(), 120):
        config.write_text(text)
        try:
            imported = Diffusion.recognise(weights, {"config_file": config})
        except UserError:
            refused += 1
        else:
            assert all(torch.equal(imported.state[key], value) for key, value in clean.state.items())
    assert refused > 80


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"num_channels": True}, "num_channels is True, and should be a valid integer"),
        ({"image_size": 10**7}, "image_size is 10000000, and should be less than"),
        ({"learning_rate": "nan"}, "learning_rate is nan, and should be a finite number"),
        ({"diffuser": []}, r"diffuser is \[\], and should be a valid dictionary\."),
        ({"diffuser": {"T": 5}}, "lacks the key unet"),
    ],
)
def test_a_wrong_value_is_named_with_its_file_and_key(change, words, small_case, tmp_path):
    (tmp_path / "run.json").write_text(json.dumps(small_case.config | change))
    with pytest.raises(UserError, match=rf"run\.json.*{words}"):
        read_settings(tmp_path / "run.json")


def test_the_json_alone_gives_the_recipe(reference, tmp_path):
    (tmp_path / "run.json").write_text(json.dumps(reference("diffusion_unet").config))
    settings = read_settings(tmp_path / "run.json")
    assert settings["model.widths"] == [64, 128, 128]
    assert settings["model.attention_levels"] == [1]
    assert (settings["optimizer.lr"], settings["trainer.gradient_clip_val"]) == (1e-4, 1.0)


def save_pipeline(folder, network=None, schedule=None, **saving):
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(0)
    shape = {
        "sample_size": (8, 12),
        "block_out_channels": (16, 24),
        "layers_per_block": 1,
        "norm_num_groups": 4,
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    }
    unet = diffusers.UNet2DModel(**shape | (network or {})).eval()
    scheduler = diffusers.DDPMScheduler(**(schedule or {}))
    diffusers.DDPMPipeline(unet, scheduler).save_pretrained(folder, **saving)
    return unet, scheduler


@pytest.mark.parametrize(
    ("network", "schedule", "saving"),
    [
        ({}, {}, {}),
        ({"in_channels": 1, "out_channels": 1}, {"num_train_timesteps": 200}, {"safe_serialization": False}),
        (
            {"resnet_time_scale_shift": "scale_shift", "attn_norm_num_groups": 4, "attention_head_dim": None},
            {"beta_schedule": "squaredcos_cap_v2", "prediction_type": "v_prediction"},
            {},
        ),
        ({"flip_sin_to_cos": False, "freq_shift": 1, "downsample_padding": 0, "norm_eps": 1e-3}, {}, {}),
        ({"out_channels": 6}, {"variance_type": "learned_range"}, {}),
        # Our own UNet has none of these, so the adapter takes them.
        ({"act_fn": "gelu", "time_embedding_dim": 20}, {"num_train_timesteps": 200}, {}),
        ({"up_block_types": ("UpBlock2D", "UpBlock2D"), "resnet_time_scale_shift": "scale_shift"}, {}, {}),
    ],
)
@torch.no_grad()
def test_a_diffusers_pipeline_denoises_alike(tmp_path, network, schedule, saving):
    unet, scheduler = save_pipeline(tmp_path, network, schedule, **saving)
    task = taskzoo.load_task(tmp_path)
    noisy = torch.randn(2, *task.image_shape)
    assert task.image_shape[1:] == (8, 12)
    expected = scheduler.step(unet(noisy, 150).sample, 150, noisy).pred_original_sample
    torch.testing.assert_close(task.pipeline.denoise(noisy, 150).clamp(-1, 1), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("network", "schedule", "words"),
    [
        ({"time_embedding_type": "fourier"}, {}, "time_embedding_type is fourier, and only positional"),
        ({"out_channels": 5}, {}, "out_channels is 5"),
        ({}, {"prediction_type": "flow_prediction"}, "only epsilon or v_prediction or sample"),
    ],
)
def test_a_pipeline_that_computes_something_else_is_refused(tmp_path, network, schedule, words):
    save_pipeline(tmp_path, network, schedule)
    with pytest.raises(UserError, match=words):
        recognise(tmp_path)


def test_a_damaged_pipeline_gives_our_error_or_the_right_tensors(tmp_path):
    save_pipeline(tmp_path)
    clean, refused = recognise(tmp_path), 0
    for config in (tmp_path / "unet/config.json", tmp_path / "scheduler/scheduler_config.json"):
        original = config.read_text()
        for text in alterations(original, 60):
            config.write_text(text)
            try:
                imported = recognise(tmp_path)
            except UserError:
                refused += 1
            else:
                assert (
                    imported is None
                    or imported.model == "diffusers_unet"
                    or imported.state.keys() == clean.state.keys()
                )
        config.write_text(original)
    assert refused > 40
    shutil.rmtree(tmp_path / "scheduler")
    with pytest.raises(UserError, match="lacks scheduler_config.json"):
        recognise(tmp_path)


@pytest.fixture(scope="module")
def published():
    diffusers = pytest.importorskip("diffusers")
    try:
        folder = fetch_hub(HUB_MODEL, ["*.json", "*.safetensors"])
    except UserError as error:
        pytest.skip(f"the Hub cannot be reached: {error}")
    return diffusers, diffusers.UNet2DModel.from_pretrained(folder, low_cpu_mem_usage=False).eval()


@pytest.mark.parametrize("sampler", ["ddim", pytest.param("dpmpp_2m", marks=pytest.mark.slow)])
@torch.no_grad()
def test_trajectories_of_the_published_model_match_diffusers(published, sampler):
    diffusers, unet = published
    task = taskzoo.load_task(f"hf:{HUB_MODEL}", overrides=[f"task.sampler={sampler}"])
    if sampler == "ddim":
        scheduler, options = diffusers.DDIMScheduler(), {"use_clipped_model_output": True}
        scheduler.set_timesteps(10)  # it can only step over a grid of its own
        task.sampler.times = scheduler.timesteps.tolist()
    else:
        # Thresholding at 1 is plain clipping.
        scheduler, options = (
            diffusers.DPMSolverMultistepScheduler(thresholding=True, sample_max_value=1.0),
            {},
        )
        scheduler.set_timesteps(timesteps=task.sampler.times)
    start = theirs = torch.randn(1, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    gaps = []
    for state, step in zip(
        task.sampler.trajectory(task.pipeline.denoise, lambda: start), scheduler.timesteps, strict=True
    ):
        gaps.append((state.noisy - theirs).abs().max().item())
        theirs = scheduler.step(unet(theirs, step).sample, step, theirs, **options).prev_sample
    gaps.append((state.clean - theirs).abs().max().item())
    print(f"{sampler}: largest gap {max(gaps):.1e}")
    assert max(gaps) < 1e-3
