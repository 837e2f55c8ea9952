"""The part of `export` that writes a folder, in one of a task's `folder_formats`."""

import json
import tempfile
from pathlib import Path

from safetensors import SafetensorError

from taskzoo.core.published import FOLDER_NOTES
from taskzoo.core.task import AnyTask
from taskzoo.engine.config.settings import ExportSettings
from taskzoo.errors import UserError
from taskzoo.io.text import read_json


def output_folder(settings: ExportSettings, weights: Path) -> Path:
    """Return `output`, unless writing there could destroy anything but an earlier export."""
    if settings.output is None:
        raise UserError(f"format={settings.format} writes a folder. Add output=DIR.")
    output = Path(settings.output)
    if settings.embed:
        raise UserError("embed=true applies to .safetensors only. Leave it out.")
    if output.exists() and not output.is_dir():
        raise UserError(f"output: {output} is a file, but format={settings.format} writes a folder.")
    if weights.resolve().is_relative_to(output.resolve()):
        raise UserError(f"output: {output} holds the weights themselves. Choose another folder.")
    if output.is_dir() and any(output.iterdir()):
        if not (output / FOLDER_NOTES).is_file():
            raise UserError(f"output: {output} holds files that are no export. Name a new or empty folder.")
        if not settings.overwrite:
            raise UserError(f"output: {output} exists. Choose another name, or add overwrite=true.")
    return output


def write_folder(task: AnyTask, folder_format: str, output: Path) -> None:
    """Put the export in place once it is whole and checked. What a user has added to an earlier one stays."""
    output.parent.mkdir(parents=True, exist_ok=True)
    beside = output if output.is_dir() else output.parent  # on the same disk, so that moving is renaming
    with tempfile.TemporaryDirectory(dir=beside, prefix=".export-") as scratch:
        new = Path(scratch, "new")
        new.mkdir()
        try:
            notes = task.export_folder(folder_format, new)
        except SafetensorError as error:  # a full disk, in that library's words
            raise UserError(f"output: {output} could not be written ({error}).") from error
        entries = sorted(entry.name for entry in new.iterdir())
        notes = {"format": folder_format, "entries": entries} | notes
        (new / FOLDER_NOTES).write_text(json.dumps(notes, indent=2), encoding="utf-8")
        if not output.is_dir():
            new.rename(output)
            return
        replaced = [*entries, *_earlier_entries(output)]
        for entry in [entry for entry in output.iterdir() if entry.name in replaced]:
            entry.rename(Path(scratch, f"old-{entry.name}"))
        for name in (FOLDER_NOTES, *entries):
            (new / name).replace(output / name)


def _earlier_entries(output: Path) -> list[object]:
    notes = read_json(output / FOLDER_NOTES) if (output / FOLDER_NOTES).is_file() else None
    entries = notes.get("entries") if isinstance(notes, dict) else None
    return entries if isinstance(entries, list) else []
