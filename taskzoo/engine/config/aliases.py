"""Keys that Hydra's and Lightning's users type by habit, and ours that they stand for."""

import shlex
from dataclasses import replace
from pathlib import Path

from taskzoo.engine.config.request import Request, Typed, parse, quote
from taskzoo.errors import UserError


def with_our_keys(request: Request, sweep: bool = False) -> Request:
    return replace(
        request, overrides=tuple(_ours(each, request.command, sweep) for each in request.overrides)
    )


def _ours(typed: Typed, command: str, sweep: bool) -> Typed:
    if typed.key == ("hydra.sweep.dir" if sweep else "hydra.run.dir"):
        # In Hydra's own key, ${...} is an interpolation wherever it stands.
        return replace(
            typed,
            key="run_dir",
            text=f"run_dir={typed.raw}",
            verbatim="${" not in typed.raw,
            value=str(typed.value),
        )
    if typed.key != "ckpt_path" or typed.sweeps:
        return typed
    if command != "train":
        return parse(f"weights={typed.raw}")
    if typed.value is None:
        return parse("resume=null")
    file = Path(typed.value).expanduser()
    if file.name == "last.ckpt" and (file.parent.parent / "config.yaml").is_file():
        return parse(f"resume={quote(str(file.parent.parent))}")
    raise UserError(
        f"ckpt_path: {file} is not a run's last.ckpt. To continue a run, use resume=RUN_DIR; "
        f"to start a new one from this file, use {shlex.quote(f'weights={file}')}."
    )
