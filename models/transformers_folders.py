"""Frozen networks that transformers has saved, read so that no file chooses code to run.

A weights file may name any folder or hub model here. `from_pretrained` would follow that one's config to remote
kernels, adapters and pickles, so it gets only a class from the caller's list, that class's own settings and tensors.
"""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from taskzoo.core.weights import check_described
from taskzoo.errors import UserError, import_extra
from taskzoo.io.downloads import fetch_hub
from taskzoo.io.kinds import some
from taskzoo.io.tensor_files import read_weights
from taskzoo.models.diffusers_folders import read_config

#: The weights, whole or in shards.
WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors")


def find_folder(key: str, source: str | Path, further: Sequence[str] = ()) -> Path:
    """Return the folder `source`, or download the config, the weights and the `further` files of `hf:owner/name`."""
    if str(source).startswith("hf:"):
        return fetch_hub(str(source), ["config.json", *WEIGHTS, *further])
    if not (folder := Path(source).expanduser()).is_dir():
        raise UserError(
            f"{key}: {folder} {'is a file' if folder.exists() else 'does not exist'}. Name the folder that "
            f"holds its config.json, or a model on Hugging Face as in {key}=hf:{'/'.join(folder.parts[-2:])}."
        )
    return folder


def read_folder(key: str, folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the config and the tensors."""
    files = next(filter(None, (sorted(folder.glob(pattern)) for pattern in WEIGHTS)), [])
    if not (files and (config := read_config(folder))):
        raise UserError(
            f"{key}: {folder} lacks config.json or model.safetensors. transformers' save_pretrained writes both."
        )
    return config, {name: each for file in files for name, each in read_weights(file).tensors().items()}


def build_network(
    key: str, config: Mapping[str, Any], tensors: dict[str, Tensor], classes: Mapping[str, str]
) -> Any:
    """Return the network in float32. `classes` has transformers' class for each `model_type` that is allowed."""
    transformers = import_extra("transformers", "transformers", key)
    if (kind := str(config.get("model_type"))) not in classes:
        raise UserError(f"{key} is of the type {kind}, and only {', '.join(classes)} can be read.")
    network_class = getattr(transformers, classes[kind])
    own = network_class.config_class().to_dict().keys() - transformers.PretrainedConfig().to_dict().keys()
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it would list the tensors of a decoder or a head as unused
    transformers.logging.disable_progress_bar()
    try:
        settings = network_class.config_class(**{name: config[name] for name in own & config.keys()})
        check_described(network_class, {"config": settings}, tensors, key)
        with torch.random.fork_rng(devices=[]):
            network, report = network_class.from_pretrained(
                None, config=settings, state_dict=tensors, dtype=torch.float32, output_loading_info=True
            )
    except UserError:
        raise
    except Exception as error:  # transformers and its checks of a config raise many kinds
        cause = " ".join(str(error).split())[:200]
        raise UserError(f"{key}: its config and tensors make no {classes[kind]} ({cause}).") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
    if getattr(network, "pooler", None) is not None:
        network.pooler = None  # BERT's, which no token passes through and many files lack
    if missing := sorted(report["missing_keys"] & network.state_dict().keys()):
        raise UserError(f"{key} lacks the tensor(s) {some(missing)}. Copy or download it again.")
    return network.requires_grad_(False).eval()


def parameters_hash(network: nn.Module) -> str:
    """Digest the numbers alone, since their names and order change with the version of transformers."""
    digests = (hashlib.sha256(each.cpu().contiguous().numpy().data).digest() for each in network.parameters())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:32]
