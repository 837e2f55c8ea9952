"""Recognises the published files of the task's networks, and says how each was trained."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from taskzoo.core.published import Imported, TypedArgs
from taskzoo.datamodules.keypoints.formats.unity import read_keys
from taskzoo.datamodules.keypoints.labels import Schema
from taskzoo.datamodules.keypoints.targets import TargetStyle
from taskzoo.errors import UserError
from taskzoo.io.tensor_files import WeightsFile
from taskzoo.metrics.keypoints_oks import COCO_SIGMAS
from taskzoo.models.adapters import vitpose
from taskzoo.models.hrnet import pose_files, pretrained
from taskzoo.tasks.keypoints.anatomy import numbered

log = logging.getLogger(__name__)

SIDES = ("left", "right")
COCO_NAMES = tuple(COCO_SIGMAS)
LIMBS = "eye-ear shoulder-elbow elbow-wrist shoulder-hip hip-knee knee-ankle"
PERSON_SKELETON = [
    *([f"{side}_{part}" for part in limb.split("-")] for limb in LIMBS.split() for side in SIDES),
    *([f"{side}_{part}" for side in SIDES] for part in ("shoulder", "hip")),
    *(["nose", f"{side}_eye"] for side in SIDES),
]


def unity_network(file: WeightsFile, args: TypedArgs) -> Imported | None:
    """Translate a Unity HRNet."""
    found = pretrained.recognise(file, args)
    return found and _with_names(found, file.path, args)


def pose_network(file: WeightsFile, args: TypedArgs) -> Imported | None:
    """Translate an official HRNet pose file or a ViTPose."""
    if not (found := pose_files.recognise(file, args) or vitpose.recognise(file, args)):
        return None
    found = _with_names(found, file.path, args, COCO_NAMES)
    trained_with = {
        "framing": "box",
        "targets": asdict(TargetStyle(dot_sd=2.0)),
        "data_skeleton": PERSON_SKELETON if found.task_args["keypoint_names"] == list(COCO_NAMES) else None,
    }
    return replace(found, task_args=found.task_args | trained_with)


def _with_names(imported: Imported, file: Path, args: TypedArgs, usual: Sequence[str] = ()) -> Imported:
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
        names = numbered(count)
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
