"""A sound file that taskzoo does not read is named for what it is, and never called damaged."""

import gzip
import io
import json
import pickle
import struct
import tarfile

import numpy as np
import pytest
import torch

from taskzoo.errors import UserError
from taskzoo.io.tensor_files import read_weights

STATE = {"weight": torch.ones(2, 3)}


def written(write):
    write(buffer := io.BytesIO())
    return buffer.getvalue()


def saved(value, **options):
    return written(lambda buffer: torch.save(value, buffer, **options))


def onnx_model():
    helper = pytest.importorskip("onnx").helper
    return helper.make_model(
        helper.make_graph([], "empty", [], []), producer_name="pytorch"
    ).SerializeToString()


def tarred(buffer):
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("model.pth"))


def six_bit_floats():
    header = json.dumps({"weight": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [0, 3]}}).encode()
    return struct.pack("<Q", len(header)) + header + bytes(3)


SOUND = {
    "onnx": (onnx_model, "an ONNX model"),
    "npy": (lambda: written(lambda buffer: np.save(buffer, np.ones(2))), "a NumPy array"),
    "npz": (lambda: written(lambda buffer: np.savez(buffer, a=np.ones(2))), "NumPy .npz"),
    "hdf5": (lambda: b"\x89HDF\r\n\x1a\n" + bytes(64), "HDF5"),
    "gguf": (lambda: b"GGUF\x03" + bytes(64), "GGUF"),
    "gzip": (lambda: gzip.compress(saved(STATE)), "Unpack it"),
    "tar": (lambda: written(tarred), "Unpack it"),
    "json with a brace where safetensors has one": (lambda: b'{\n  "a":{"b": 1}}', "it is text"),
    "six-bit safetensors": (six_bit_floats, "type F6_E2M3"),
    **{
        f"pickle {protocol}": (lambda protocol=protocol: pickle.dumps({"a": np.ones(2)}, protocol), "pickle")
        for protocol in range(6)
    },
    "bytes beside the tensors": (lambda: saved(STATE | {"a": b"x"}, pickle_protocol=3), "is whole"),
    "the same, before torch 1.6": (
        lambda: saved(STATE | {"a": b"x"}, pickle_protocol=3, _use_new_zipfile_serialization=False),
        "is whole",
    ),
}


@pytest.mark.parametrize("case", SOUND)
def test_it_is_named(case, tmp_path):
    make, name = SOUND[case]
    (file := tmp_path / "weights").write_bytes(make())
    with pytest.raises(UserError) as error:
        read_weights(file)
    message = str(error.value).removeprefix(f"{file}: ")
    assert name in message
    assert "damaged" not in message and "cut off" not in message


def test_an_altered_archive_is_still_called_damaged(tmp_path):
    (file := tmp_path / "weights").write_bytes(saved(STATE).replace(b"\x80\x02}", b"\x80\x02\xff"))
    with pytest.raises(UserError, match="the file is damaged"):
        read_weights(file)
