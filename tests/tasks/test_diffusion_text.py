"""Diffusion that follows captions. tests/contract/variants/diffusion.py takes it through every command."""

import json
import re
import shutil
import sys

import pytest
import pytorch_lightning as pl
import torch
from torch import nn

import taskzoo
from taskzoo.core.data.samples import collate
from taskzoo.datamodules.diffusion import DiffusionData
from taskzoo.datamodules.diffusion.tokens import TokenCache
from taskzoo.engine.run.sharing import WITHHELD, public_config
from taskzoo.errors import UserError
from taskzoo.io.downloads import fetch_hub
from taskzoo.io.images import read_tensor
from taskzoo.io.text import read_records
from taskzoo.models.adapters.diffusers_dit import DiT, own_name
from taskzoo.models.text_encoder import CLASSES, TextEncoder
from taskzoo.models.unet import UNet
from taskzoo.tasks.diffusion import Diffusion
from tests.configs import decided, settings_of
from tests.diffusers_files import randomised
from tests.keypoints_data import save_image
from tests.transformers_files import LETTERS, text_encoder

diffusers = pytest.importorskip("diffusers")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:You have overridden")

AWKWARD = ["007", "no", "${x}", "???", "=1+1", "../a", 'a "big" cat, asleep', "two\nlines", "café 🐈"]
TINY = ("task=diffusion", "preset=tiny", "model=dit")


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return text_encoder(tmp_path_factory.mktemp("t5"))


@pytest.fixture
def captioned(tmp_path):
    for index, caption in enumerate(AWKWARD):
        save_image(tmp_path / f"photos/{chr(97 + index)}.png", 8, 8, index)
        (tmp_path / f"photos/{chr(97 + index)}.txt").write_text(f"Quorvane {caption}", encoding="utf-8")
    return tmp_path / "photos"


def small_dit(**args):
    torch.manual_seed(0)
    return DiT(1, width=8, layers=2, heads=2, **args)


def text_task(t5, model=None, **args):
    model = model or randomised(small_dit(text_width=12))
    return Diffusion(model, image_size=8, condition="text", text_encoder=t5, sampling_steps=2, **args).eval()


# The encoder.


def test_tokens_are_those_of_transformers_normalised_and_ignore_their_batch(t5):
    ours, _, empty = TextEncoder(t5, 20)(["cat", "a longer caption", " "])
    numbers = torch.tensor([[*map(LETTERS.get, "cat"), 1]])
    theirs = transformers.T5EncoderModel.from_pretrained(t5)(numbers).last_hidden_state[0].detach()
    wanted = (theirs - theirs.mean(1, True)) / theirs.std(1, correction=0, keepdim=True)
    torch.testing.assert_close(ours.float(), wanted, atol=2e-3, rtol=0)
    assert torch.equal(empty, torch.zeros(1, 12, dtype=torch.float16))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*CLASSES, "clip"])
def test_each_kind_of_encoder_is_read_from_a_pipelines_folder(kind, tmp_path):
    """The tokenizer is an old one, without a tokenizer.json."""
    small = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    words = small | {"vocab_size": 16, "pad_token_id": 0, "max_position_embeddings": 12}
    settings = {"text_config": words, "vision_config": small} if kind == "clip" else words
    whole = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **settings)).eval()
    whole.save_pretrained(tmp_path / "text_encoder")
    (folder := tmp_path / "tokenizer").mkdir()
    (folder / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\ncat\n")
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "BertTokenizer"}))
    if kind == "umt5":  # for which transformers converts only SentencePiece's files
        transformers.BertTokenizer.from_pretrained(folder).save_pretrained(folder)
    ours, long = TextEncoder(tmp_path, 120)(["a cat", "a " * 200])
    network = whole.text_model if kind == "clip" else whole.encoder if "t5" in kind else whole
    theirs = network(torch.tensor([[2, 5, 6, 3]])).last_hidden_state[0].detach()
    torch.testing.assert_close(ours.float(), nn.functional.layer_norm(theirs, (8,)), atol=2e-3, rtol=0)
    assert len(long) <= 12 or "t5" in kind


def changed(t5, folder, **entries):
    shutil.copytree(t5, folder)
    config = json.loads((t5 / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | entries))
    return folder


def test_a_folder_names_no_code_to_run(t5, tmp_path):
    names_code = {
        "auto_map": {"AutoModel": "own.Model", "AutoConfig": "own.Config"},
        "_attn_implementation": "own",
    }
    folder = changed(t5, tmp_path / "t5", **names_code, transformers_weights="adapter_model.bin")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (folder / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(tmp_path)}))
    assert TextEncoder(folder, 20).hash == TextEncoder(t5, 20).hash
    assert not (tmp_path / "ran").exists()
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="lacks config.json or model.safetensors"):
        TextEncoder(folder, 20)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"model_type": "own"}, "is of the type own, and only t5"),
        ({"num_layers": 2}, "lacks the tensor"),
        ({"d_ff": 10**9}, "do not fit"),
        ({"d_ff": 17}, "make no T5EncoderModel"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(t5, tmp_path, entries, message):
    with pytest.raises(UserError, match=message):
        TextEncoder(changed(t5, tmp_path / "t5", **entries), 20)


def test_captions_that_are_all_empty_are_refused(t5):
    with pytest.raises(UserError, match="Every caption is empty"):
        TokenCache(TextEncoder(t5, 20), [""])


def test_another_encoder_is_refused(t5, tmp_path):
    task = text_task(text_encoder(tmp_path, seed=1), text_encoder_hash=TextEncoder(t5, 20).hash)
    with pytest.raises(UserError, match="is not the encoder that these weights were trained with"):
        task.load_for("predict")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["google-t5/t5-small", "sentence-transformers/all-MiniLM-L6-v2"])
def test_published_encoders_give_what_transformers_does(name):
    try:
        fetch_hub(name, ["config.json"])
    except UserError as error:
        pytest.skip(f"the Hub cannot be reached: {error}")
    ours = TextEncoder(f"hf:{name}", 120)(AWKWARD)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    network = transformers.AutoModelForTextEncoding.from_pretrained(name)
    for tokens, caption in zip(ours, AWKWARD, strict=True):
        theirs = network(**tokenizer(caption, return_tensors="pt")).last_hidden_state[0].detach()
        torch.testing.assert_close(
            tokens.float(), nn.functional.layer_norm(theirs, theirs.shape[1:]), atol=1e-3, rtol=1e-3
        )


# The network.


@torch.no_grad()
def test_the_dit_computes_what_diffusers_blocks_do_and_ignores_padding():
    """diffusers can build such a network, but `from_pretrained` would drop its cross-attention."""
    ours = randomised(small_dit(text_width=12))
    stock = diffusers.Transformer2DModel(
        **ours.config, sample_size=8, norm_type="ada_norm_zero", cross_attention_dim=8, caption_channels=12
    ).eval()
    state = ours.state_dict()
    state |= {
        f"caption_projection.linear_{new}.{kind}": state[f"text_projection.{old}.{kind}"]
        for old, new in ((0, 1), (2, 2))
        for kind in ("weight", "bias")
    }
    stock.load_state_dict({key: state[own_name(key, 1)] for key in stock.state_dict()})
    noisy, time, text = torch.randn(2, 1, 8, 8), torch.tensor([3.0, 500.0]), torch.randn(2, 5, 12)
    mask = torch.arange(5) < torch.tensor([[5], [2]])
    output = ours(noisy, time, text=text, text_mask=mask)
    theirs = stock(noisy, text, time, class_labels=torch.tensor([0, 0]), encoder_attention_mask=mask).sample
    torch.testing.assert_close(output, theirs, atol=1e-5, rtol=0)
    torch.testing.assert_close(
        output[1:], ours(noisy[1:], time[1:], text=text[1:, :2], text_mask=mask[1:, :2])
    )
    assert not torch.allclose(output, ours(noisy, time, text=text.flip(0), text_mask=mask), atol=1e-4)
    with pytest.raises(UserError, match="format=diffusers: it has no class for this network"):
        ours.to_diffusers((8, 8))


@pytest.mark.parametrize("classes", [0, 3])
@torch.no_grad()
def test_fine_tuning_adds_text_without_changing_the_output(t5, tmp_path, classes):
    """The weights are a diffusers folder, which knows nothing of `text_width`."""
    earlier = randomised(small_dit(num_classes=classes))
    earlier.to_diffusers((8, 8))[0].save_pretrained(tmp_path / "dit")
    keys = (
        f"weights={tmp_path / 'dit'}",
        "task.prediction=noise",
        f"task.text_encoder={t5}",
        "task.condition=text",
    )
    task = decided(tmp_path / "run", "task=diffusion", "preset=tiny", *keys)[2].task.eval()
    noisy, time = torch.randn(2, 1, 8, 8), torch.tensor([3.0, 500.0])
    given = task.condition.encode(["a cat", ""], task.device)
    assert torch.equal(task.network(noisy, time, **given), earlier(noisy, time))


def test_an_edited_caption_changes_the_fingerprint_that_resuming_compares(captioned):
    def fingerprint():
        return DiffusionData(image_size=8, root=captioned, condition="text").find_usable().fingerprint

    before = fingerprint()
    assert fingerprint() == before
    (captioned / "a.txt").write_text("Quorvane 008", encoding="utf-8")  # of the same size
    assert fingerprint() != before


@pytest.mark.parametrize(
    ("experiment", "absent", "advice"),
    [
        ("diffusion_text", ("diffusers", "transformers", "huggingface_hub"), "diffusers,hub,transformers"),
        (
            "diffusion_dit_repa",
            ("diffusers", "transformers", "huggingface_hub"),
            "diffusers,hub,transformers",
        ),
        ("diffusion_text", ("huggingface_hub",), "hub"),
    ],
)
def test_all_missing_extras_are_named_at_once(experiment, absent, advice, tmp_path, monkeypatch):
    arguments = settings_of(f"experiment={experiment}", "preset=demo").task.arguments
    for module in absent:
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=re.escape(f"pip install '.[{advice}]'")):
        Diffusion.prepare(arguments, None, tmp_path)


def test_a_unet_is_pointed_to_the_dit(t5):
    with pytest.raises(UserError, match="task.condition=text needs a transformer, not a UNet. Add model=dit"):
        text_task(t5, UNet(1, [8], 1, [], groups=2))


# Training and sampling.


class OwnModel(nn.Module):
    channels = 1

    def __init__(self):
        super().__init__()
        self.read = nn.Linear(12, 1)
        self.seen = []

    def forward(self, noisy, time, text=None, text_mask=None):
        self.seen.append((text, text_mask))
        return noisy + self.read(text.sum(1))[:, :, None, None]


def test_an_own_model_gets_cached_tokens_and_none_where_they_are_dropped(t5, captioned, monkeypatch, caplog):
    task = text_task(t5, OwnModel(), max_tokens=16, label_dropout=0.5, preview_count=0)
    data = DiffusionData(image_size=8, root=captioned, condition="text")
    pl.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False).validate(
        task, datamodule=data, verbose=False
    )
    assert "2 caption(s) are cut to their first 16 tokens" in caplog.text
    assert "1 caption(s) have letters that task.text_encoder cannot tell apart" in caplog.text
    batch = collate([data.dataset("train")[index] for index in range(8)])
    is_dropped = batch.label_draw < 0.5
    kept = [("" if dropped else caption) for caption, dropped in zip(batch.caption, is_dropped, strict=True)]
    wanted = task.condition.encode([*kept, "x" * 16], task.device)
    monkeypatch.setattr(TextEncoder, "forward", None)  # a step does not run it
    task.loss(batch)
    text, mask = task.model.seen[-1]
    assert 0 < is_dropped.sum() < 8 and torch.equal(mask, wanted["text_mask"][:-1])
    torch.testing.assert_close(text, wanted["text"][:-1], atol=2e-3, rtol=0)


@torch.no_grad()
def test_guidance_pushes_away_from_the_answer_without_text(t5):
    plain, guided = text_task(t5, clip=False), text_task(t5, guidance=3.0, clip=False)
    noisy = torch.randn(1, 1, 8, 8)
    cat, nothing = (plain.condition.encode([prompt], plain.device) for prompt in ("a cat", ""))
    with_text, without = plain.pipeline.denoise(noisy, 300, cat), plain.pipeline.denoise(noisy, 300, nothing)
    assert not torch.allclose(with_text, without, atol=1e-4)
    torch.testing.assert_close(guided.pipeline.denoise(noisy, 300, cat), without + 3 * (with_text - without))


@pytest.mark.parametrize(
    ("typed", "prompts"),
    [
        (
            "[007,no,true,null,1.50,7,???,=1+1,../a]",
            ["007", "no", "true", "null", "1.50", "7", "???", "=1+1", "../a"],
        ),
        ("""['${x}', 'a "big" cat, asleep', "it's"]""", ["${x}", 'a "big" cat, asleep', "it's"]),
        ("[café 🐈, a dog (small)]", ["café 🐈", "a dog (small)"]),
        ("a cat, asleep", "a cat, asleep"),
    ],
)
def test_typed_prompts_stay_text_and_stay_here(typed, prompts):
    settings = settings_of(*TINY, "task.condition=text", f"task.prompts={typed}")
    assert settings.task.get("prompts") == settings.data.get("prompts") == prompts
    public = public_config(settings.as_config())
    assert public["task"]["prompts"] == public["data"]["prompts"] == WITHHELD


@pytest.mark.slow
def test_captions_and_prompts_through_the_commands(cli, t5, captioned, tmp_path):
    run, own_t5 = tmp_path / "run", shutil.copytree(t5, tmp_path / "t5")
    quoted = [f"'Quorvane {each}'" for each in AWKWARD[:3]]
    keys = f"data.root={captioned}", f"task.text_encoder={own_t5}", f"task.prompts=[{','.join(quoted)}]"
    cli.run("train", *TINY, "task.condition=text", *keys, "logger=wandb", f"run_dir={run}")
    cli.run("train", f"resume={run}", "trainer.max_steps=6")
    sent = [file.read_bytes() for file in (run / "wandb").rglob("*.wandb")]
    assert len(sent) == 2 and not any(b"Quorvane" in each or b".png" in each for each in sent)
    assert not list((run / "wandb").rglob("*.png"))

    export = tmp_path / "model.safetensors"
    cli.run("export", f"weights={run}/checkpoints/last.ckpt", f"output={export}")
    assert b"Quorvane" not in export.read_bytes()
    shutil.rmtree(own_t5)  # the export carries it
    asked = "task.prompts=[" + ",".join(f"'{each}'" for each in AWKWARD) + "]"
    cli.run("predict", f"weights={export}", asked, "count=2", f"output={tmp_path / 'out'}")
    rows = read_records(tmp_path / "out/prompts.csv")
    assert [row["prompt"] for row in rows] == AWKWARD * 2
    assert "'=1+1" in (tmp_path / "out/prompts.csv").read_text(encoding="utf-8")
    written = torch.stack([read_tensor(tmp_path / "out" / row["file"], 1) for row in rows])
    torch.testing.assert_close(
        written, taskzoo.load_task(export).sample(2, prompts=AWKWARD), atol=3e-3, rtol=0
    )

    cli.run(
        "predict",
        f"weights={export}",
        "task.prompts=[a,b]",
        f"input={captioned}/a.png",
        f"output={tmp_path / 'edit'}",
    )
    assert read_records(tmp_path / "edit/prompts.csv") == [
        {"file": "a_00000.png", "prompt": "a"},
        {"file": "a_00001.png", "prompt": "b"},
    ]
    assert "has no class" in cli.fails(
        "export", f"weights={export}", "format=diffusers", f"output={tmp_path / 'pipe'}"
    )
