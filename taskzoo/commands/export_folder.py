"""The part of `export` that writes a folder, in one of a task's `folder_formats`."""

import contextlib
import json
import os
import tempfile
from collections.abc import Collection
from pathlib import Path

from safetensors import SafetensorError

from taskzoo.core.published import FOLDER_NOTES
from taskzoo.core.task.optional import ExportsFolders
from taskzoo.engine.config.settings import ExportSettings
from taskzoo.errors import UserError
from taskzoo.io.files import file_hash
from taskzoo.io.kinds import some
from taskzoo.io.text import read_json


def output_folder(settings: ExportSettings, weights: Path) -> Path:
    """Return `output`, unless writing there could destroy anything but an earlier export."""
    if settings.output is None:
        raise UserError(f"format={settings.format} writes a folder. Add output=DIR.")
    output = Path(settings.output)
    if settings.embed is True:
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


def write_folder(task: ExportsFolders, folder_format: str, output: Path) -> None:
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
        hashes = {name: file_hash(new / name) for name in _files_in(new)}
        notes = {"format": folder_format, "files": hashes} | notes
        (new / FOLDER_NOTES).write_text(json.dumps(notes, indent=2), encoding="utf-8")
        if not output.is_dir():
            new.rename(output)
            return
        for name in _replaceable(output, hashes):
            _remove(output, Path(name))
        for name in (FOLDER_NOTES, *hashes):
            (output / name).parent.mkdir(parents=True, exist_ok=True)
            (new / name).replace(output / name)


def _remove(output: Path, name: Path) -> None:
    """Remove a file or an empty folder, and the folders above it that this leaves empty."""
    if (output / name).is_file():
        (output / name).unlink()
        name = name.parent
    with contextlib.suppress(OSError):
        while name.parts:
            (output / name).rmdir()
            name = name.parent


def _files_in(folder: Path) -> list[str]:
    return sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())


def _replaceable(output: Path, coming: Collection[str]) -> list[str]:
    """Return what the earlier export wrote. Stop where one was edited, or another file is in the way."""
    notes = read_json(output / FOLDER_NOTES) if (output / FOLDER_NOTES).is_file() else None
    notes = notes if isinstance(notes, dict) else {}
    present = _files_in(output)
    if isinstance(hashes := notes.get("files"), dict):
        ours = [name for name in present if name in hashes and hashes[name] == file_hash(output / name)]
        doubtful = [name for name in present if name in hashes and name not in ours]
    else:  # these notes list only the top level, so only a file's name can show that an export wrote it
        entries = notes["entries"] if isinstance(notes.get("entries"), list) else []
        listed = [name for name in present if Path(name).parts[0] in entries]
        ours = [name for name in listed if name in coming]
        ours += [each.name for each in output.iterdir() if each.name in entries and each.is_dir()]  # if empty
        parts = {Path(name).parts[0] for name in coming}
        doubtful = [name for name in listed if Path(name).parts[0] not in parts]
    doubtful += [name for name in coming if os.path.lexists(output / name) and name not in ours]
    doubtful += [str(each) for name in coming for each in Path(name).parents if (output / each).is_file()]
    if doubtful:
        raise UserError(
            f"output: {output} holds {some(sorted(set(doubtful)))}, which may be your own work, so nothing was "
            "replaced. Move that away, or choose another folder."
        )
    return ours
