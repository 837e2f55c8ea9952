"""A key that the user gives and that has no effect stops the command."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from taskzoo.datamodules.sr import SuperResolutionData
from taskzoo.engine import preparation
from taskzoo.engine.config.request import Request
from taskzoo.engine.configure import configure
from taskzoo.engine.distributed.cluster import Cluster
from taskzoo.engine.run.folder import RunFolder
from taskzoo.errors import UserError
from tests.configs import settings_of
from tests.datamodules.test_no_trained_sample_is_scored import folder, video
from tests.runs import ROOT

SR = "task=sr preset=tiny"
WEIGHTS = f"weights={ROOT / 'tests/fixtures/format2/sr.ckpt'}"
KEYPOINTS = "task=keypoints preset=tiny"
VITPOSE = f"{KEYPOINTS} model=vitpose task.framing=fit model.width=8 model.depth=1 model.heads=2"
TIMM = f"{KEYPOINTS} model=timm model.keypoint_count=1"


@pytest.fixture
def write(tmp_path):
    (tmp_path / "conf").mkdir()

    def write(name, text):
        file = tmp_path / "conf" / f"{name}.yaml"
        file.parent.mkdir(exist_ok=True)
        file.write_text(f"# @package _global_\n{text}" if name.startswith("experiment/") else text)

    return write


@pytest.fixture
def decide(tmp_path, write):
    def decide(arguments):
        invocation = configure(Request.of("train", [*arguments.split(), "logger=none"], [tmp_path / "conf"]))
        cluster = Cluster(invocation.settings, invocation.request)
        return preparation.decide(invocation, cluster, RunFolder(tmp_path))

    return decide


@pytest.fixture
def idle_noise(monkeypatch):
    monkeypatch.setattr(
        SuperResolutionData, "idle_arguments", lambda _: {"noise_sigma": "No noise."}, raising=False
    )


@pytest.mark.parametrize(
    ("setting", "beside", "advice"),
    [
        ("data.seed=3", "", "Set seed"),
        ("data.val_fraction=0.3", "data.folds=2", "data.folds"),
        ("task.ema_warmup=false", "task.ema_decay=null", "task.ema_decay"),
        ("trainer.gradient_clip_algorithm=value", "", "gradient_clip_val"),
        ("trainer.val_check_interval=2", "trainer.check_val_every_n_epoch=1", "check_val_every_n_epoch"),
        ("scheduler.warmup_shape=cosine", "scheduler.warmup=0", "no warm-up"),
        ("scheduler.max_momentum=0.9", "scheduler=onecycle_linear", "cycle_momentum=true"),
        ("optimizer.momentum=0.5", "optimizer=sgd scheduler=onecycle", "cycle_momentum=false"),
    ],
)
def test_a_key_of_the_engine_that_depends_on_another(decide, setting, beside, advice):
    with pytest.raises(UserError, match=f"{setting} has no effect.*{advice}"):
        decide(f"{SR} {beside} ++{setting}")


def test_nothing_is_held_out_of_data_with_a_validation_split(decide, tmp_path):
    for seed, name in enumerate(("train/a", "train/b", "val/c")):
        (file := tmp_path / "photos" / f"{name}.png").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, (32, 32, 3), dtype=np.uint8)).save(file)
    with pytest.raises(UserError, match=r"data\.split_seed=3 has no effect.*nothing is held out"):
        decide(f"{SR} data.root={tmp_path / 'photos'} data.split_seed=3")
    assert decide(f"{SR} data.root={tmp_path / 'photos/train'} data.split_seed=3").data.held_out


def test_the_split_seed_is_refused_where_it_draws_no_source(decide, tmp_path):
    one = folder(tmp_path / "one", video(0, 30))
    for keys in ("", "data.folds=3"):
        with pytest.raises(UserError, match=r"data\.split_seed=3 has no effect.*stretch of a video"):
            decide(f"{SR} data.root={one} data.split_seed=3 {keys}")
    three = folder(tmp_path / "three", video(0, 6) | video(10, 6, "video2") | video(20, 6, "video3"))
    for keys in ("", "data.folds=3"):
        assert decide(f"{SR} data.root={three} data.split_seed=3 {keys}").data.held_out


def test_a_key_is_refused_whether_typed_or_in_a_file(decide, write, idle_noise):
    decide(SR)  # our own file has the key too
    with pytest.raises(UserError, match=r"data\.noise_sigma=5 has no effect\. No noise\."):
        decide(f"{SR} data.noise_sigma=5")
    write("experiment/mine", "data: {noise_sigma: 15.0}")
    with pytest.raises(UserError, match=r"data\.noise_sigma=15\.0 of experiment/mine\.yaml has no effect"):
        decide(f"{SR} experiment=mine")
    decide(f"{SR} experiment=mine ~data.noise_sigma")


def test_a_copy_of_our_file_gives_only_what_was_changed_in_it(write, tmp_path):
    write("data/mine", (ROOT / "conf/data/sr.yaml").read_text().replace("patch_size: 64", "patch_size: 48"))
    assert list(settings_of("data=mine", config_dirs=[tmp_path / "conf"]).given) == ["data.patch_size"]


def test_a_resumed_run_answers_only_for_newly_typed_keys(tmp_path):
    run = shutil.copytree(ROOT / "tests/fixtures/format2/run", tmp_path / "run")
    settings = settings_of(f"resume={run}", "preset=tiny", "scheduler.warmup_start=0.5")
    assert list(settings.given) == ["scheduler.warmup_start"]


def test_a_key_that_the_data_overrules(decide, write):
    with pytest.raises(UserError, match=r"model\.keypoint_count=3 has no effect\. It follows .* and is 7"):
        decide(f"{KEYPOINTS} model.keypoint_count=3")
    write("experiment/mine", "model: {in_channels: 1}")
    with pytest.raises(UserError, match=r"model\.in_channels=1 of experiment/mine\.yaml has no effect"):
        decide(f"{KEYPOINTS} experiment=mine")
    assert decide(f"{KEYPOINTS} model.keypoint_count=7").plan.model.get("keypoint_count") == 7


def test_a_side_equals_a_square(decide):
    prepared = decide(f"{VITPOSE} model.data_crop_size=64")
    assert prepared.plan.model.get("data_crop_size") == [64, 64]


@pytest.fixture
def own(write, tmp_path):
    """Return the settings under an experiment of the user's with this text."""

    def own(text, *arguments, command="train"):
        write("experiment/mine", text)
        return settings_of("experiment=mine", *arguments, command=command, config_dirs=[tmp_path / "conf"])

    return own


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("notes: nothing reads this", "notes is not a key"),
        ("hydra: {job: {chdir: true}}", "hydra.job.chdir of experiment/mine.yaml has no effect"),
    ],
)
def test_a_key_that_nothing_reads(own, text, message):
    with pytest.raises(UserError, match=message):
        own(text)


def test_what_a_typed_value_replaces_is_no_mistake(own):
    text = (
        "hydra: {job: {chdir: false}}\nplace: /data\ndata: {root: '${place}'}\noptimizer: {eps: 0.1, epps: 1}"
    )
    settings = own(text, "data.root=/other", "optimizer=sgd")
    assert settings.optimizer.get("eps") is None
    with pytest.raises(UserError, match=r"optimizer\.epps is not a key"):
        settings.optimizer.check()


def test_a_length_in_a_file_replaces_the_recipes(own):
    trainer = own("trainer: {max_steps: 1000000}", "task=keypoints").trainer
    assert (trainer.max_steps, trainer.max_epochs) == (1_000_000, None)


def test_only_training_takes_a_typed_rate(own):
    own("optimizer: {lr: 0.1}", WEIGHTS, command="eval")
    with pytest.raises(UserError, match=r"optimizer\.lr=0\.1 has no effect: eval does not train"):
        settings_of(WEIGHTS, "optimizer.lr=0.1", command="eval")


@pytest.mark.parametrize("command", ["train", "eval"])
def test_a_key_of_a_file_that_the_weights_overrule(own, command):
    with pytest.raises(UserError, match=r"task\.scale=4 of experiment/mine\.yaml has no effect, .* says 2"):
        own("task: {scale: 4}", WEIGHTS, command=command)
    assert own("task: {scale: 4}", WEIGHTS, "task.scale=4", command=command).task.get("scale") == 4
    assert own("two: 2\ntask: {scale: '${two}'}", WEIGHTS, command=command).task.get("scale") == 2


def test_eval_scores_the_folder_that_a_file_names(own):
    assert own("data: {root: /new}", WEIGHTS, command="eval").data.get("root") == "/new"


@pytest.fixture
def real_weights(tmp_path, monkeypatch):
    """Weights that were trained on sharpened targets with real damage."""
    monkeypatch.setattr(SuperResolutionData, "belongs_with", {"degradation": ("sharpen",)}, raising=False)
    monkeypatch.setattr(SuperResolutionData, "carried", ("degradation", "sharpen"), raising=False)
    contents = torch.load(WEIGHTS.partition("=")[2], weights_only=True)
    contents["taskzoo"]["data"]["args"] |= {"degradation": "real", "sharpen": True}
    torch.save(contents, tmp_path / "real.ckpt")
    return f"weights={tmp_path / 'real.ckpt'}"


@pytest.mark.parametrize(
    ("command", "arguments", "expected"),
    [
        ("eval", "", ("real", True)),
        ("eval", "data.degradation=bicubic", ("bicubic", False)),
        ("eval", "data.degradation=bicubic data.sharpen=true", ("bicubic", True)),
        ("train", "preset=demo", ("real", True)),
        ("train", "experiment=sr_fast", ("real", True)),
        ("train", "data.degradation=noise", ("noise", False)),
    ],
)
def test_settings_that_belong_together_come_from_one_place(real_weights, command, arguments, expected):
    data = settings_of(real_weights, *arguments.split(), command=command).data
    assert (data.get("degradation"), data.get("sharpen")) == expected


def test_an_experiment_beats_what_is_only_carried(real_weights):
    assert settings_of(WEIGHTS, "experiment=sr_real").data.get("degradation") == "real"


@pytest.mark.parametrize(
    ("arguments", "key", "waking"),
    [
        (SR, "tail_width", "model.tail=pixelshuffle"),
        ("task=diffusion preset=tiny task.channels=1 model.head_width=4", "heads", "model.head_width=null"),
        (
            "model=raft_small task=flow task.channels=3 model.freeze_batch_norm=true",
            "freeze_batch_norm",
            "model.context_norm=batch",
        ),
        (f"{VITPOSE} model.keypoint_count=1", "expert_width", "model.experts=2 model.expert_width=4"),
        (f"{TIMM} model.backbone=test_resnet model.head=linear", "head_width", "model.head=auto"),
        (f"{TIMM} model.backbone=test_vit", "coarsest_stride", "model.backbone=test_resnet"),
    ],
)
def test_a_model_names_the_keys_that_it_does_not_use(arguments, key, waking):
    idle, awake = (settings_of(*words.split()).model.call() for words in (arguments, f"{arguments} {waking}"))
    assert key in idle.idle_arguments() and key not in awake.idle_arguments()


@pytest.mark.parametrize(
    ("key", "fix"),
    [
        ("data.patch_size=8", "Only training"),
        ("task.discriminator_width=8", "Only training"),
        ("data.batch_size=2", "val_batch_size"),
    ],
)
def test_eval_refuses_keys_that_only_training_reads(key, fix, cli):
    weights = Path(__file__).parents[1] / "fixtures/format2/sr.ckpt"
    assert re.search(f"{key} has no effect.*{fix}", cli.fails("eval", f"weights={weights}", key))
