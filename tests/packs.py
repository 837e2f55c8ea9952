"""Writes the same files as a folder and as each kind of pack, with the formats' own libraries."""

import io
import json
import tarfile
from pathlib import Path

import cv2
import numpy as np


def png(seed, side=16):
    pixels = np.random.default_rng(seed).integers(0, 256, (side, side, 3), np.uint8)
    return cv2.imencode(".png", pixels)[1].tobytes()


def two_classes(count=24, side=16):
    return {f"{('cat', 'dog')[number % 2]}/{number}.png": png(number, side) for number in range(count)}


def shuffled(files):
    names = list(files)
    return {names[row]: files[names[row]] for row in np.random.default_rng(0).permutation(len(names))}


def write_loose(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root


def write_shards(root, files, series="shard", fields=lambda name: {}, per_shard=10):
    import webdataset

    root.mkdir(parents=True, exist_ok=True)
    with webdataset.ShardWriter(f"{root}/{series}-%03d.tar", maxcount=per_shard, verbose=0) as shards:
        for name, data in shuffled(files).items():
            key, _, field = name.partition(".")
            shards.write({"__key__": key, field: data, **fields(name)})
    return root


def write_tar(file, members):
    """Each member is a name with its bytes, or with the target of a link. Any name is written as it is."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(file, "w") as tar:
        for name, data in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name)
            if isinstance(data, Path):
                info.type, info.linkname = tarfile.SYMTYPE, str(data)
                tar.addfile(info)
            else:
                info.size = len(data)
                tar.addfile(info, io.BytesIO(data))
    return file


def write_table(file, rows, features=None):
    import pyarrow
    from pyarrow import parquet

    file.parent.mkdir(parents=True, exist_ok=True)
    table = pyarrow.Table.from_pylist(rows)
    if features:
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    parquet.write_table(table, file, row_group_size=5)
    return file


def write_parquet(root, files, series="train", classes=("cat", "dog")):
    """As Hugging Face's `datasets` writes a folder of classes."""
    rows = [
        {"image": {"bytes": data, "path": Path(name).name}, "label": classes.index(Path(name).parent.name)}
        for name, data in shuffled(files).items()
    ]
    features = {"image": {"_type": "Image"}, "label": {"names": classes, "_type": "ClassLabel"}}
    for part in range(2):
        write_table(root / f"{series}-{part:05d}-of-00002.parquet", rows[part::2], features)
    return root


def write_lmdb(root, files):
    """As BasicSR does."""
    import lmdb

    root.mkdir(parents=True)
    with lmdb.open(str(root), map_size=2**26) as database, database.begin(write=True) as transaction:
        for name, data in files.items():
            transaction.put(name.removesuffix(".png").encode(), data)
    (root / "meta_info.txt").write_text("".join(f"{name} (16,16,3) 1\n" for name in files))
    return root


WRITERS = {"loose": write_loose, "shards": write_shards, "parquet": write_parquet, "set.lmdb": write_lmdb}
