"""NVIDIA's .pkl snapshots: read exactly, refused by name, and never run."""

import contextlib
import io
import pickle
import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import taskzoo
from taskzoo.errors import UserError
from taskzoo.io.tensor_files import read_weights
from taskzoo.models.stylegan2.pretrained import (
    hash_generator,
    published_layout,
    read_generator,
    stored_tensors,
)
from tests import nvidia_files
from tests.inversion_files import save
from tests.nvidia_files import Call, pickled, write_snapshot

CODES = torch.randn(2, 4, 8, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def test_reference(reference):
    case = reference("stylegan2_ada_32")
    file = case.path.with_suffix(".pkl")
    generator = taskzoo.load_model(file)
    unclamped = taskzoo.load_model(file, overrides=["model.conv_clamp=null"])
    torch.testing.assert_close(generator.map(case["z"]), case["w"], rtol=0, atol=case.tolerance)
    torch.testing.assert_close(generator(case["w_plus"]), case["image"], rtol=0, atol=case.tolerance)
    torch.testing.assert_close(
        unclamped(case["w_plus"]), case["image_unclamped"], rtol=0, atol=case.tolerance
    )
    assert torch.equal(generator.latent_avg, case.checkpoint()["G_ema"]["mapping.w_avg"])


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_the_clamp_survives_every_file_that_we_write(tmp_path, protocol):
    clamped = read_generator(write_snapshot(tmp_path / "a.pkl", nvidia_files.generator(clamp=0.5), protocol))
    free = read_generator(write_snapshot(tmp_path / "b.pkl", nvidia_files.generator(clamp=None), protocol))
    assert not torch.allclose(clamped(CODES), free(CODES)) and hash_generator(clamped) == hash_generator(free)
    embedded = {f"generator.{key}": value.contiguous() for key, value in stored_tensors(clamped).items()}
    save_file(embedded, tmp_path / "export")
    for file in (tmp_path / "export", save(tmp_path / "tuned.pt", published_layout(clamped))):
        assert torch.equal(read_generator(file)(CODES), clamped(CODES))


def touching(marker):
    return Call(Path.touch, marker)


def nested_in_torch_file(marker):
    torch.save(touching(marker), buffer := io.BytesIO(), _use_new_zipfile_serialization=False)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("payload", "message"),
    [
        (touching, r"would run code \('pathlib.*Path.touch'\)"),
        (
            lambda marker: Call(torch.storage._load_from_bytes, pickle.dumps(touching(marker), 2)),
            "nested pickle",
        ),
        (lambda marker: Call(torch.storage._load_from_bytes, nested_in_torch_file(marker)), "nested pickle"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_code_in_a_snapshot_is_refused_and_never_runs(tmp_path, payload, message):
    marker = tmp_path / "ran"
    file = write_snapshot(tmp_path / "g.pkl", protocol=4, D=payload(marker))
    with pytest.raises(UserError, match=message):
        read_generator(file)
    assert not marker.exists()
    with contextlib.suppress(RuntimeError):  # torch misses its magic number, but only afterwards
        pickle.loads(pickle.dumps(payload(marker)))
    assert marker.exists(), "an ordinary unpickler runs it"


def test_the_stored_source_is_not_run(tmp_path):
    network = nvidia_files.generator()
    network.source = f"open({str(tmp_path / 'ran')!r}, 'w').close()"
    assert read_generator(write_snapshot(tmp_path / "g.pkl", network)).size == 8
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("offset", "size", "stride"),
    [
        (0, (5,), (1,)),
        (1, (4,), (1,)),
        (0, (2, 2), (4, 1)),
        (-1, (2,), (1,)),
        (3, (2,), (-1,)),
        (0, (10**9,), (0,)),
    ],
)
@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_a_view_beyond_its_storage_is_refused(tmp_path, offset, size, stride):
    view = Call(torch._utils._rebuild_tensor_v2, torch.zeros(4).storage(), offset, size, stride, False, {})
    with pytest.raises(UserError, match="beyond its storage"):
        read_generator(write_snapshot(tmp_path / "g.pkl", D=view))


@pytest.mark.parametrize(
    ("place", "change", "message"),
    [
        ("", {"c_dim": 10}, r"conditional generator \(G_ema.c_dim is 10\)"),
        ("", {"img_channels": 1}, "not an RGB generator"),
        ("", {"z_dim": 4}, "z and w differ"),
        ("synthesis.b8", {"architecture": "resnet"}, "b8.architecture is 'resnet'"),
        ("synthesis.b8.conv0", {"activation": "relu"}, "conv0.activation is 'relu'"),
        ("synthesis.b8.conv1", {"use_noise": False}, "without noise"),
        ("synthesis.b8.torgb", {"conv_clamp": None}, "clamped differently"),
        ("mapping.fc0", {"bias_gain": 1}, "another mapping rate"),
        ("synthesis.b8.conv0", {"resample_filter": torch.ones(4, 4) / 16}, r"not \[1, 3, 3, 1\]"),
        ("synthesis.b4", {"const": None}, "b4 has no tensor const"),
    ],
)
def test_other_kinds_are_named(tmp_path, place, change, message):
    network = nvidia_files.generator()
    module = network.at(place)
    (module.tensors if change.keys() <= module.tensors.keys() else module.attributes).update(change)
    with pytest.raises(UserError, match=f"g.pkl: .*{message}"):
        read_generator(write_snapshot(tmp_path / "g.pkl", network))


def test_stylegan3_and_tensorflow_are_named(tmp_path):
    network = nvidia_files.generator()
    network.at("synthesis").children = {"input": nvidia_files.Module(size=np.array([36, 36]))}
    with pytest.raises(UserError, match="StyleGAN3"):
        read_generator(write_snapshot(tmp_path / "g.pkl", network))
    (tmp_path / "g.pkl").write_bytes(b"\x80\x04\x8c\x14dnnlib.tflib.network\x8c\x07Network\x93.")
    with pytest.raises(UserError, match="TensorFlow.*legacy.py"):
        read_generator(tmp_path / "g.pkl")


def test_an_old_torch_file_may_mention_nvidias_modules(tmp_path):
    torch.save(
        {"from": "dnnlib", "a": torch.ones(1)}, tmp_path / "a.pt", _use_new_zipfile_serialization=False
    )
    assert read_weights(tmp_path / "a.pt").tensors() == {"a": 1}


def damaged(whole, chance):
    at = chance.randrange(len(whole))
    other = chance.randrange(len(whole))
    return chance.choice(
        [
            whole[:at],
            whole[:at] + chance.randbytes(1) + whole[at + 1 :],
            whole[:at] + chance.randbytes(4) + whole[at + 4 :],
            whole[:at] + whole[at + chance.randint(1, 9) :],
            whole[:at] + whole[other : other + 9] + whole[at:],
        ]
    )


def outcome_of(file):
    try:
        generator = read_generator(file)
    except UserError as error:
        assert str(error).startswith(str(file)) and len(str(error)) < 900
        return re.search(
            "damaged|incomplete|would run code|supported|not fit|holds no|cannot be loaded", str(error)
        )[0]
    assert generator(generator.draw_codes(torch.arange(1))).shape == (1, 3, generator.size, generator.size)
    return "read"


@pytest.mark.parametrize("count", [200, pytest.param(3000, marks=pytest.mark.slow)])
def test_damaged_bytes_give_a_working_generator_or_a_clear_refusal(tmp_path, count):
    chance = random.Random(count)
    whole = pickled({"G_ema": nvidia_files.generator(width=1, style_dim=2, levels=1)})
    outcomes = set()
    for _ in range(count):
        (tmp_path / "g.pkl").write_bytes(damaged(whole, chance))
        outcomes.add(outcome_of(tmp_path / "g.pkl"))
    assert outcomes >= {"read", "damaged"}


def test_odd_values_give_a_working_generator_or_a_clear_refusal(tmp_path):
    chance = random.Random(0)
    odd = [
        None,
        "text",
        -1,
        10**400,
        float("nan"),
        [],
        {},
        torch.ones(()),
        torch.ones(0),
        torch.ones(2, 3).long(),
    ]
    odd += [torch.ones(2, 3), np.ones(2)]
    places = [
        "",
        "mapping",
        "mapping.fc0",
        "synthesis",
        "synthesis.b4",
        "synthesis.b4.conv1",
        "synthesis.b4.torgb",
    ]
    outcomes = []
    for _ in range(120):
        network = nvidia_files.generator(levels=1, clamp=chance.choice([256] * 20 + odd))
        module = network.at(chance.choice(places))
        entries = chance.choice(
            [each for each in (module.tensors, module.children, module.attributes) if each]
        )
        entries[chance.choice(list(entries))] = chance.choice(odd)
        outcomes.append(outcome_of(write_snapshot(tmp_path / "g.pkl", network)))
    assert outcomes.count("read") < 40
