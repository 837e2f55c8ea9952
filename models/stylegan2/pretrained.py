"""Finds a generator in a weights file, and reads its architecture off the tensors."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from taskzoo.core.published import Imported, TypedArgs
from taskzoo.core.weights import check_described, load_exactly
from taskzoo.errors import UserError
from taskzoo.io.tensor_files import WeightsFile, read_weights, strip_prefixes
from taskzoo.io.tensor_names import count_numbered, under
from taskzoo.models.stylegan2 import nvidia
from taskzoo.models.stylegan2.generator import StyleGAN2
from taskzoo.models.stylegan2.layers import blur_kernel

#: Where a generator lies: on its own, inside a pSp checkpoint, or inside one of our exports.
PREFIXES = ("", "decoder.", "generator.")
WRAPPERS = ("g_ema", "g", "state_dict")


def shape_of(state: Mapping[str, Tensor], key: str, ndim: int, source: Path) -> torch.Size:
    """Return the shape of a tensor that the architecture is read from."""
    if key not in state or state[key].ndim != ndim or not state[key].numel():
        cause = f"has the shape {tuple(state[key].shape)}" if key in state else "is missing"
        raise UserError(f"{source}: the tensor {key} {cause}. The file is incomplete or of another network.")
    return state[key].shape


def find_generator(file: WeightsFile) -> dict[str, Tensor] | None:
    """Return the generator's tensors, or None if the file holds none."""
    if nvidia.holds_snapshot(file):
        return nvidia.translate(file)
    tensors = file.tensors(*WRAPPERS)
    for prefix in PREFIXES:
        state = strip_prefixes(under(prefix, tensors))
        if "input.input" in state or "conv1.conv.modulation.weight" in state:
            clamp = file.contents.get("conv_clamp")  # beside g_ema, where rosinality's code overlooks it
            return state | ({"conv_clamp": clamp} if isinstance(clamp, Tensor) else {})
    return None


def infer_architecture(state: Mapping[str, Tensor], source: Path) -> dict[str, Any]:
    """Return the arguments of `StyleGAN2` for these tensors."""
    heads = ["to_rgb1", *(f"to_rgbs.{level}" for level in range(count_numbered(state, "to_rgbs")))]
    arguments: dict[str, Any] = {
        "widths": [shape_of(state, f"{head}.conv.weight", 5, source)[2] for head in heads],
        "style_dim": shape_of(state, "conv1.conv.modulation.weight", 2, source)[1],
        "mapping_depth": count_numbered(state, "style"),
    }
    if "conv_clamp" in state:
        shape_of(state, "conv_clamp", 0, source)
        arguments["conv_clamp"] = float(state["conv_clamp"])
    return arguments


def build_generator(file: WeightsFile, tensors: Mapping[str, Tensor]) -> StyleGAN2:
    """Load `tensors`, drawing the stored noise and the average code where the file has none."""
    state = dict(tensors)
    arguments = infer_architecture(state, file.path)
    state.pop("conv_clamp", None)
    check_described(StyleGAN2, arguments, state, file.path)
    with torch.random.fork_rng(devices=[]):
        generator = StyleGAN2(**arguments)
    for key in [key for key in state if key.endswith((".blur.kernel", ".upsample.kernel"))]:
        kernel = state.pop(key).float()
        if kernel.shape != (4, 4) or not torch.allclose(kernel, blur_kernel(), atol=1e-3):
            raise UserError(
                f"{file.path}: {key} is not StyleGAN2's [1, 3, 3, 1] filter, the only one supported."
            )
    if not any(key.startswith("noises.") for key in state):
        state |= generator.noises.state_dict(prefix="noises.")
    average = state.get("latent_avg", file.contents.get("latent_avg"))
    if isinstance(average, Tensor) and average.ndim == 2:  # pSp repeats it for every style
        average = average[0]
    state["latent_avg"] = average if isinstance(average, Tensor) else generator.latent_avg
    load_exactly(generator, state, file.path)
    if not isinstance(average, Tensor):
        generator.latent_avg.copy_(generator.estimate_average())
    return generator.eval()


def recognise(file: WeightsFile, args: TypedArgs) -> Imported | None:
    """Translate `file` if it holds a generator, which `load_model` can return but no task trains."""
    state = find_generator(file)
    if state is None:
        return None
    return Imported(
        "stylegan2",
        infer_architecture(state, file.path),
        build_generator(file, state).state_dict(),
        not_a_task=f"{file.path} is a StyleGAN2 generator. To train an encoder for it, pass it as "
        "task=inversion task.generator=FILE; weights= takes the encoder.",
    )


def read_generator(source: str | Path) -> StyleGAN2:
    """Load a StyleGAN2 file, or the generator inside a pSp checkpoint or an export."""
    file = read_weights(source)
    tensors = find_generator(file)
    if tensors is None:
        raise UserError(
            f"{file.path} holds no StyleGAN2 generator. Name a .pkl of stylegan2-ada-pytorch, a file with the entry "
            "g_ema in the layout of rosinality/stylegan2-pytorch, or a pSp checkpoint."
        )
    return build_generator(file, tensors)


def stored_tensors(generator: StyleGAN2) -> dict[str, Tensor]:
    """Return all that `build_generator` needs to make this generator again."""
    clamp = {} if generator.conv_clamp is None else {"conv_clamp": torch.tensor(generator.conv_clamp)}
    return generator.state_dict() | clamp


def published_layout(generator: StyleGAN2) -> dict[str, Any]:
    """Return the contents of a file that rosinality/stylegan2-pytorch loads too."""
    state = {key: value.cpu() for key, value in stored_tensors(generator).items()}
    beside: dict[str, Tensor] = {key: state.pop(key) for key in ("latent_avg", "conv_clamp") if key in state}
    for level in range(len(generator.to_rgbs)):
        state[f"convs.{2 * level}.conv.blur.kernel"] = blur_kernel()
        state[f"to_rgbs.{level}.upsample.kernel"] = blur_kernel()
    return {"g_ema": state, **beside}


def hash_generator(generator: StyleGAN2) -> str:
    """Return a SHA-256 of the learned weights, which is the same in whichever file they are stored."""
    digest = hashlib.sha256()
    for name, parameter in sorted(generator.named_parameters()):
        digest.update(name.encode())
        digest.update(parameter.detach().cpu().contiguous().numpy().data)
    return digest.hexdigest()
