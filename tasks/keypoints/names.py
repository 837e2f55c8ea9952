"""The names of a model's heatmaps: as given, for published weights, and when fine-tuning changes them."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from taskzoo.core.protocols import offers, require
from taskzoo.core.published import Imported
from taskzoo.core.weights import warn_of_other_names
from taskzoo.datamodules.keypoints.formats.unity import read_keys
from taskzoo.datamodules.keypoints.labels import Schema
from taskzoo.errors import UserError
from taskzoo.tasks.keypoints.protocol import AdaptsKeypoints, StatesKeypointCount

log = logging.getLogger(__name__)


def choose_names(given: Sequence[str] | None, model: nn.Module) -> list[str]:
    """Return `task.keypoint_names` as text, or numbers from 1 if there are none."""
    if not given:
        return _numbers(require(model, StatesKeypointCount, "task.keypoint_names=null").keypoint_count)
    names = [str(name) for name in given]
    count = model.keypoint_count if offers(model, StatesKeypointCount) else len(names)
    if not len(names) == len(set(names)) == count:
        raise UserError(f"task.keypoint_names must list the network's {count} different names.")
    return names


def with_names(
    imported: Imported, file: Path, args: Mapping[str, Any], usual: Sequence[str] = ()
) -> Imported:
    """Name published weights' keypoints: as typed, as the file says, by a keys.json, as is `usual`, or by number."""
    count = imported.model_args["keypoint_count"]
    given = args.get("keypoint_names") or imported.task_args.get("keypoint_names")
    keys_file = (file if file.is_dir() else file.parent) / "keys.json"
    keys = read_keys(keys_file) if keys_file.is_file() else Schema()
    names = [str(name) for name in given or keys.names]
    if not names and len(usual) == count:
        log.info(
            "The %d keypoints of %s are taken to be COCO's. task.keypoint_names gives others.", count, file
        )
        names = list(usual)
    if not names:
        log.warning(
            "%s names no keypoints and has no keys.json beside it, so they are numbered 1 to %d.", file, count
        )
        names = _numbers(count)
    if not len(names) == len(set(names)) == count:
        source = "the list of keypoint names" if given else keys_file
        raise UserError(
            f"{file} has {count} keypoints, but {source} has {len(set(names))}. Put its own "
            "keys.json beside it, or list its names in channel order with task.keypoint_names=[a,b]."
        )
    schema = Schema()
    for name in names:
        schema.add(name, name in keys.curves)
    named = {
        "keypoint_names": names,
        "curve_names": [name for name in names if name in schema.curves],
        "colours": {name: colour for name, colour in keys.colours.items() if name in names},
    }
    return replace(imported, task_args=imported.task_args | named)


def match_by_name(
    model: nn.Module, state: dict[str, Tensor], earlier: Sequence[str] | None, names: Sequence[str]
) -> dict[str, Tensor]:
    """Fit `state`, which learnt the keypoints `earlier`, to `names`, or warn that the model cannot."""
    if not earlier:
        log.warning("The weights name no keypoints, so their heatmaps are taken to be in this run's order.")
        return state
    old = [str(name) for name in earlier]
    if offers(model, AdaptsKeypoints):
        return model.adapt_keypoints(state, old, names)
    warn_of_other_names(model, "keypoints", "a head", old, names)
    return state


def _numbers(count: int) -> list[str]:
    return [str(number) for number in range(1, count + 1)]
