"""Finds a generator in a weights file, and reads its architecture off the tensors."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from taskzoo.core.checkpoint import Checkpoint, Description, Export
from taskzoo.core.published import Imported, TypedArgs
from taskzoo.core.weights import check_described, load_exactly
from taskzoo.errors import UserError
from taskzoo.io.tensor_files import WeightsFile, read_weights, strip_prefixes
from taskzoo.io.tensor_names import count_numbered, renamed, under
from taskzoo.models.stylegan2 import nvidia
from taskzoo.models.stylegan2.generator import StyleGAN2
from taskzoo.models.stylegan2.layers import blur_kernel

log = logging.getLogger(__name__)

#: Where a generator lies: on its own, inside a pSp checkpoint, or inside an export of inversion.
PREFIXES = ("", "decoder.", "generator.")
WRAPPERS = ("g_ema", "g", "state_dict")
#: From the names of rosinality's discriminator to ours.
DISCRIMINATOR_NAMES = (
    (r"^convs\.0\.\d", "from_rgb"),
    (r"^final_conv\.\d", "last"),
    (r"^final_linear\.0", "hidden"),
    (r"^final_linear\.1", "logit"),
    (r"conv1\.\d", "first"),
    (r"conv2\.\d", "second"),
    (r"skip\.1\.weight", "skip"),
)


def shape_of(state: Mapping[str, Tensor], key: str, ndim: int, source: Path) -> torch.Size:
    """Return the shape of a tensor that the architecture is read from."""
    if key not in state or state[key].ndim != ndim or not state[key].numel():
        cause = f"has the shape {tuple(state[key].shape)}" if key in state else "is missing"
        raise UserError(f"{source}: the tensor {key} {cause}. The file is incomplete or of another network.")
    return state[key].shape


def find_generator(file: WeightsFile, prefixes: Sequence[str] = PREFIXES) -> dict[str, Tensor] | None:
    """Return the generator's tensors, or None if the file holds none."""
    if nvidia.holds_snapshot(file):
        return nvidia.translate(file)
    tensors = file.tensors(*WRAPPERS)
    for prefix in prefixes:
        state = strip_prefixes(under(prefix, tensors))
        if "input.input" in state or "conv1.conv.modulation.weight" in state:
            clamp = file.contents.get("conv_clamp")  # beside g_ema, where rosinality's code overlooks it
            return state | ({"conv_clamp": clamp} if isinstance(clamp, Tensor) else {})
    return None


def _trained_here(file: WeightsFile) -> dict[str, Tensor] | None:
    """Return the generator's tensors if the file is a checkpoint or an export of the GAN task."""
    description, state = Description(), {}
    if export := Export.read(file.contents, file.metadata, file.path):
        description, state = export.description, export.network
    elif (checkpoint := Checkpoint(file.contents, file.path)).holds_task:
        description, state = checkpoint.description, checkpoint.network
    if "input.input" not in state:
        return None
    if any(".lora_" in key for key in state):
        raise UserError(f"{file.path} has LoRA adapters. Export it to .safetensors, and name that file.")
    clamp = description.model and description.model.args.get("conv_clamp")
    return state | ({"conv_clamp": torch.tensor(float(clamp))} if isinstance(clamp, int | float) else {})


def find_discriminator(file: WeightsFile) -> dict[str, Tensor]:
    """Return the tensors of a published file's discriminator, or none. The generator is of use without it."""
    if isinstance(file.contents.get("d"), Mapping):
        learnt = {key: each for key, each in file.tensors("d").items() if not key.endswith(".kernel")}
        blocks = [(rf"^convs\.{at + 1}\.", f"blocks.{at}.") for at in range(count_numbered(learnt, "convs"))]
        return renamed(learnt, [*DISCRIMINATOR_NAMES, *blocks])
    try:
        return nvidia.translate_discriminator(file) if file.contents.get("D") else {}
    except UserError as error:
        log.info("%s Only its generator is read.", error)
        return {}


def _discriminator_widths(state: Mapping[str, Tensor]) -> list[int]:
    blocks = [f"blocks.{at}.first.bias" for at in reversed(range(count_numbered(state, "blocks")))]
    return [state[key].numel() for key in ("last.bias", *blocks) if key in state]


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
    """Translate `file` if it is a StyleGAN2's own, and not an encoder's that holds one too."""
    state = find_generator(file, prefixes=[""])
    if state is None:
        return None
    generator = build_generator(file, state)
    discriminator = find_discriminator(file)
    widths = _discriminator_widths(discriminator)
    task_args = {
        "image_size": generator.size,
        "discriminator_widths": widths if len(widths) == len(generator.widths) else None,
    }
    arguments = infer_architecture(state, file.path)
    return Imported("stylegan2", arguments, generator.state_dict(), task_args, discriminator)


def read_generator(source: str | Path) -> StyleGAN2:
    """Load a StyleGAN2 file, ours or published, or the generator inside a pSp checkpoint or an export."""
    file = read_weights(source)
    tensors = _trained_here(file) or find_generator(file)
    if tensors is None:
        raise UserError(
            f"{file.path} holds no StyleGAN2 generator. Name a checkpoint of task=gan, a .pkl of "
            "stylegan2-ada-pytorch, a file with the entry g_ema in the layout of rosinality/stylegan2-pytorch, "
            "or a pSp checkpoint."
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
