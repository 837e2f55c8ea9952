import argparse
import copy
import hashlib
import io
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from taskzoo.core.weights import load_exactly
from taskzoo.errors import UserError
from taskzoo.io.files import file_hash
from taskzoo.io.tensor_files import read_weights
from tests.image_forms import HTML_PAGE, LFS_POINTER, halved

STATE = {
    "body.weight": torch.arange(24.0).reshape(4, 6),
    "head.bias": torch.ones(2),
    "count": torch.tensor(3),
}


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    return file.getvalue()


def legacy(value):
    return saved(value, _use_new_zipfile_serialization=False)


def prefixed(prefix):
    return {prefix + key: value for key, value in STATE.items()}


def narrowed(dtype):
    return {key: value.to(dtype) if value.is_floating_point() else value for key, value in STATE.items()}


def zipped(*names):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name in names:
            archive.writestr(name, b"x")
    return file.getvalue()


def assert_is_state(tensors):
    torch.testing.assert_close(tensors, STATE, rtol=0, atol=0)


@pytest.fixture
def read(tmp_path):
    def read(data, name="model.pth", **options):
        (tmp_path / name).write_bytes(data)
        return read_weights(tmp_path / name, **options)

    return read


FORMS = {
    "bare": lambda: saved(STATE),
    "legacy": lambda: legacy(STATE),
    "safetensors": lambda: safetensors.torch.save(prefixed("module.")),
    "module": lambda: saved(prefixed("module.")),
    "model": lambda: saved({"params": prefixed("model."), "epoch": 3}),
    "all prefixes": lambda: saved(prefixed("model._orig_mod.module.")),
    "compiled child": lambda: saved({k.replace("body.", "body._orig_mod."): v for k, v in STATE.items()}),
    "half": lambda: saved(narrowed(torch.float16)),
    "bfloat16": lambda: safetensors.torch.save(narrowed(torch.bfloat16)),
    "first wrapper": lambda: saved({"params": {"other": torch.ones(1)}, "ema": STATE}),
    "empty wrapper": lambda: saved({"ema": None, "params": STATE}),
}


@pytest.mark.parametrize("name", ["model.pth", "model.safetensors"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_tensors_under_any_name(form, name, read):
    assert_is_state(read(FORMS[form](), name, verify=True).tensors("ema", "params"))


def test_a_prefix_that_only_some_keys_have_is_kept(read):
    state = {"model.weight": torch.ones(1), "head.weight": torch.ones(1)}
    assert read(saved(state)).tensors("model").keys() == state.keys()
    assert read(saved({"epoch": 1})).tensors("model") == {}


def test_a_real_file_of_cuda_tensors(shared):
    file = read_weights(shared / "samples" / "weights" / "raft-small.pth", verify=True)
    tensors = file.tensors()
    assert len(tensors) == 106 and tensors["fnet.conv1.weight"].device.type == "cpu"
    assert file_hash(file.path) == hashlib.sha256(file.path.read_bytes()).hexdigest()


def test_metadata_and_folders(read, tmp_path):
    file = read(safetensors.torch.save(STATE, {"taskzoo": "{}"}))
    file.path.write_bytes(b"")
    assert file.metadata == {"taskzoo": "{}"}
    assert_is_state(file.contents)
    assert read_weights(tmp_path).path == tmp_path and read_weights(tmp_path).contents == {}


@pytest.mark.parametrize("numpy_module", [b"numpy.core", b"numpy._core"])
def test_namespaces_paths_and_numpy_values_are_plain_data(numpy_module, read):
    array = np.asfortranarray(np.arange(6, dtype=">f4").reshape(2, 3))
    extras = {"best": np.float64(0.5), "step": np.int32(7), "name": np.str_("é"), "mean": array}
    data = legacy({"args": argparse.Namespace(size=64, out=Path("a/b")), "g": STATE} | extras)
    file = read(data.replace(b"numpy._core", numpy_module))
    contents = copy.deepcopy(file.contents)
    assert (contents["args"].size, str(contents["args"].out)) == (64, "a/b")
    assert (contents["best"], contents["step"], contents["name"]) == (0.5, 7, "é")
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(contents["mean"])), array)
    assert_is_state(file.tensors("g"))


@pytest.mark.parametrize("save", [saved, legacy, pickle.dumps, lambda value: pickle.dumps(value, 2)])
def test_code_in_a_file_is_named_and_never_run(save, read, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(UserError, match="would run code"):
        read(save({"state": STATE, "extra": MakesAFolder()}))
    assert not (tmp_path / "ran").exists()


BAD = {
    "empty": (lambda: b"", "empty"),
    "lfs": (lambda: LFS_POINTER, "Git LFS pointer"),
    "html": (lambda: HTML_PAGE, "HTML page"),
    "cut off": (lambda: halved(saved(STATE)), "cut off"),
    "cut off legacy": (lambda: legacy(STATE)[:-9], "cut off"),
    "cut off safetensors": (lambda: safetensors.torch.save(STATE)[:-9], "cut off"),
    "torchscript": (lambda: zipped("m/data.pkl", "m/constants.pkl", "m/code/m.py"), "TorchScript"),
    "zip": (lambda: zipped("model.pth"), "Unpack it"),
    "nvidia": (lambda: b"\x80\x03}q\x00cdnnlib.tflib.network\nNetwork\n.", "NVIDIA StyleGAN.*convert"),
    "whole module": (lambda: saved(nn.Linear(1, 1)), r"would run code \(torch.nn.modules.linear.Linear\)"),
    "object array": (lambda: saved({"a": np.array([None])}), "not plain data"),
    "list": (lambda: saved([1]), "holds a list"),
    "json": (lambda: b'{"layers": 3}', "not a PyTorch or safetensors file"),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_files_are_named_as_what_they_are(case, read):
    make, message = BAD[case]
    with pytest.raises(UserError, match=f"model.pth: .*{message}"):
        read(make())


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UserError, match="gone.pth: the file does not exist"):
        read_weights(tmp_path / "gone.pth")


@pytest.mark.parametrize("form", ["bare", "legacy", "safetensors"])
def test_cut_off_and_altered_files(form, read):
    whole = FORMS[form]()
    rng = np.random.default_rng(0)
    for length in rng.integers(1, len(whole), 60):
        with pytest.raises(UserError, match="cut off"):
            read(whole[:length])
    for _ in range(300):
        data = bytearray(whole)
        data[rng.integers(len(data))] ^= 1 << rng.integers(8)
        try:
            file = read(data, verify=True)
        except UserError:
            continue
        if form == "bare":  # the only one with checksums
            assert_is_state(file.contents)


def test_load_exactly_names_every_kind_of_mismatch():
    def network():
        return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))

    module = network()
    state = network().state_dict()
    del state["1.num_batches_tracked"]
    load_exactly(module, state, "old.pth")
    assert torch.equal(module[0].weight, state["0.weight"])
    del state["0.bias"]
    with pytest.raises(UserError) as error:
        load_exactly(module, state | {"extra": torch.ones(1), "0.weight": torch.ones(3, 5)}, "x.pth")
    for part in ("x.pth", "1 missing: 0.bias", "1 unused: extra", "0.weight is (3, 5), not (3, 2)"):
        assert part in str(error.value)
