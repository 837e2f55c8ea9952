"""The `export` command."""

import io
import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from taskzoo.commands.export_folder import output_folder, write_folder
from taskzoo.core.checkpoint import Description, Export
from taskzoo.core.protocols import offers
from taskzoo.core.published import WrapsLibrary, published_layout
from taskzoo.core.task import AnyTask, Task
from taskzoo.core.task.optional import Embeds, ExportsFolders
from taskzoo.engine import build
from taskzoo.engine.checkpoint.weights import Weights
from taskzoo.engine.config.nested import leaves
from taskzoo.engine.config.settings import ExportSettings
from taskzoo.engine.configure import Invocation
from taskzoo.engine.recall import split_record_of
from taskzoo.engine.run import console
from taskzoo.engine.run.sharing import public_description
from taskzoo.errors import UserError, check_choice, import_extra
from taskzoo.io.files import atomic_write, is_partial
from taskzoo.io.kinds import some

log = logging.getLogger(__name__)

SUFFIXES = (".safetensors", ".onnx", ".pth")
ONNX_OPSET = 20
ONNX_TOLERANCE = 1e-3


def export(invocation: Invocation[ExportSettings]) -> None:
    settings = invocation.settings
    weights = build.check_runnable(invocation.weights)
    folder_formats = settings.task.subclass_of(Task).folder_formats
    check_choice("format", settings.format, ("auto", *(suffix[1:] for suffix in SUFFIXES), *folder_formats))
    is_folder = settings.format in folder_formats
    output = (
        output_folder(settings, weights.path)
        if is_folder
        else _output_file(settings, weights, folder_formats)
    )
    task = build.load_for_inference(settings, weights).requires_grad_(False)
    suffix = output.suffix.lower()
    if is_folder or suffix == ".onnx" or (suffix == ".safetensors" and settings.embed):
        task.load_for("predict")
    console.announce(f"task {settings.task.name} | {weights.path} | to {output}")
    if is_folder:
        console.silence_libraries()
        write_folder(cast(ExportsFolders, task), settings.format, output)
    else:
        whole = replace(
            task.description, split=split_record_of(weights, settings), step=weights.description.step
        )
        _write_file(task, settings, public_description(whole, settings), output)
    size = sum(file.stat().st_size for file in (output, *output.rglob("*")) if file.is_file())
    log.info("Wrote %s (%.1f MB)", output, size / 1e6)


def _write_file(task: AnyTask, settings: ExportSettings, description: Description, output: Path) -> None:
    try:
        with atomic_write(output) as temporary:
            temporary.touch()  # a folder that cannot be written shows before minutes of tracing
            # Python writes the bytes, since each library reports a full disk in a way of its own.
            match output.suffix.lower():
                case ".safetensors":
                    temporary.write_bytes(_as_safetensors(task, settings, description))
                case ".onnx":
                    with _blaming_the_library(task.model):
                        _write_onnx(task, settings.seed, description, temporary)
                case _:
                    torch.save(published_layout(task.network), buffer := io.BytesIO())
                    temporary.write_bytes(buffer.getbuffer())
    except OSError as error:
        if error.errno and (error.filename is None or is_partial(Path(error.filename).name)):
            raise OSError(error.errno, error.strerror, str(output)) from error
        raise


@contextmanager
def _blaming_the_library(model: nn.Module) -> Iterator[None]:
    """A traceback helps the author of a model, but not the user of a library's."""
    try:
        yield
    except (UserError, OSError):
        raise
    except Exception as error:
        if not offers(model, WrapsLibrary):
            raise
        cause = str(error).strip().partition("\n")[0][:200]
        raise UserError(
            f"This network cannot be traced for ONNX at a free size ({cause}). Export to .pth or .safetensors."
        ) from error


def _output_file(settings: ExportSettings, weights: Weights, folder_formats: Sequence[str]) -> Path:
    output = Path(settings.output or "")
    suffixes = SUFFIXES if settings.format == "auto" else (f".{settings.format}",)
    if output.suffix.lower() not in suffixes:
        folders = "".join(f" For a folder, add format={name}." for name in folder_formats)
        raise UserError(
            f"output={settings.output} must be a file that ends in one of {', '.join(suffixes)}.{folders}"
        )
    if output.resolve() == weights.path.resolve():
        raise UserError(f"output: {output} is the weights file itself. Choose another name.")
    if output.is_dir():
        raise UserError(f"output: {output} is a folder. Name a file.")
    if output.exists() and not settings.overwrite:
        raise UserError(f"output: {output} exists. Choose another name, or add overwrite=true.")
    if settings.embed is True and output.suffix.lower() != ".safetensors":
        raise UserError("embed=true applies to .safetensors only. Leave it out.")
    return output


def _as_safetensors(task: AnyTask, settings: ExportSettings, description: Description) -> bytes:
    assert description.task is not None
    embedded = task.embeddable() if settings.embed and isinstance(task, Embeds) else {}
    if settings.embed is True and not embedded:
        raise UserError(f"embed=true: task={settings.task.name} needs no other network. Leave the key out.")
    if settings.embed == "auto":  # a name on a hub is still there, but a path is gone
        embedded = {name: state for name, state in embedded.items() if not description.task.args.get(name)}
    description = replace(description, embedded=list(embedded))
    if embedded:
        log.info("The file also holds %s.", " and ".join(f"task.{name}" for name in embedded))
    if keys := _left_out(task.description, description):
        log.info("It holds no path, so it lacks %s. Give those again where needed.", some(keys))
    if offers(task.model, WrapsLibrary) and not (task.baseline_state or embedded):
        contents = Export(description, task.model.state_for_library(), {}, task.model.library_prefix)
    else:
        contents = Export(description, task.model.state_dict(), task.baseline_state)
    tensors = {
        key: value.detach().clone(memory_format=torch.contiguous_format)
        for key, value in contents.tensors(embedded).items()
    }
    return safetensors.torch.save(tensors, metadata=contents.metadata())


def _left_out(whole: Description, public: Description) -> list[str]:
    def given(description: Description) -> set[str]:
        parts = {"task": description.task, "model": description.model}
        return {
            key for key, value in leaves({key: part.args for key, part in parts.items() if part}) if value
        }

    return sorted(given(whole) - given(public) - {f"task.{name}" for name in public.embedded})


def _write_onnx(task: AnyTask, seed: int, description: Description, file: Path) -> None:
    assert description.task is not None
    for module in ("onnx", "onnxscript", "onnxruntime"):
        runtime = import_extra(module, "onnx", "ONNX export")
    console.silence_libraries()
    torch.manual_seed(seed)
    signature = task.signature()
    inputs = task.example_inputs(2)
    free = torch.export.Dim.DYNAMIC
    sizes = {2: free, 3: free} if signature.size_multiple else {}
    dynamic = torch.export.ShapesCollection()
    for tensor in inputs:
        dynamic[tensor] = {0: free} | (sizes if tensor.ndim == 4 else {})
    log.info("Tracing the network. At full size this takes minutes.")
    chatter: Any = io.StringIO()
    with nullcontext() if console.debugging() else redirect_stdout(chatter), redirect_stderr(chatter):
        graph = torch.export.export(task, inputs, dynamic_shapes=dynamic, strict=False)
        program = torch.onnx.export(
            graph,
            input_names=list(signature.inputs),
            output_names=list(signature.outputs),
            opset_version=ONNX_OPSET,
            verbose=False,
        )
    assert program is not None
    # The exporter notes on each node the source files and lines that it came from.
    passes = import_extra("onnx_ir.passes.common", "onnx", "ONNX export")
    passes.ClearMetadataAndDocStringPass()(program.model)
    program.model.metadata_props.update(signature.inputs | signature.outputs)
    program.model.metadata_props["taskzoo"] = json.dumps(
        {"name": description.task.name, "args": description.task.args}
    )
    program.save(file, external_data=False)
    session = runtime.InferenceSession(file, providers=["CPUExecutionProvider"])
    others = tuple(_resized(tensor, signature.size_multiple) for tensor in task.example_inputs(3))
    difference = max(_difference(task, session, each) for each in (task.example_inputs(1), others))
    if not difference <= ONNX_TOLERANCE:
        raise UserError(
            f"The ONNX graph differs from PyTorch by {difference:.2g}, above {ONNX_TOLERANCE:g}, so nothing "
            "was written. Export to .safetensors instead."
        )
    for kind, entries in (("Input", signature.inputs), ("Output", signature.outputs)):
        for name, meaning in entries.items():
            log.info("%s %s: %s", kind, name, meaning)
    multiple = signature.size_multiple
    size = "this size" if not multiple else "any size" if multiple == 1 else f"any multiple of {multiple} px"
    log.info("It takes any batch size, and images of %s.", size)
    log.info(
        "ONNX Runtime agrees with PyTorch to %.1e, also on shapes other than the traced one.", difference
    )


def _resized(tensor: Tensor, multiple: int | None) -> Tensor:
    if not multiple or tensor.ndim != 4:
        return tensor
    # Growth that is odd where the network allows it, and unequal, so that a baked-in size shows.
    rows, columns = (-(-pixels // multiple) * multiple for pixels in (13, 38))
    return functional.interpolate(tensor, (tensor.shape[2] + rows, tensor.shape[3] + columns))


def _difference(task: AnyTask, session: Any, inputs: tuple[Tensor, ...]) -> float:
    feed = {
        name: tensor.contiguous().numpy()
        for name, tensor in zip(task.signature().inputs, inputs, strict=True)
    }
    with torch.no_grad():
        wanted = task(*inputs)
    pairs = zip([wanted] if isinstance(wanted, Tensor) else wanted, session.run(None, feed), strict=True)
    gaps = [(ours - torch.from_numpy(theirs)).abs().max() for ours, theirs in pairs]
    return float(torch.stack(gaps).nan_to_num(nan=torch.inf).max())
