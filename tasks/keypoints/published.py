"""Recognises the published files of the task's networks, and says how each was trained."""

from dataclasses import asdict, replace

from taskzoo.core.published import Imported, TypedArgs
from taskzoo.datamodules.keypoints.targets import TargetStyle
from taskzoo.io.tensor_files import WeightsFile
from taskzoo.models.adapters import vitpose
from taskzoo.models.hrnet import pose_files, pretrained
from taskzoo.tasks.keypoints.names import with_names

SIDES = ("left", "right")
PAIRED_PARTS = ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
COCO_NAMES = ("nose", *(f"{side}_{part}" for part in PAIRED_PARTS for side in SIDES))
LIMBS = "eye-ear shoulder-elbow elbow-wrist shoulder-hip hip-knee knee-ankle"
PERSON_SKELETON = [
    *([f"{side}_{part}" for part in limb.split("-")] for limb in LIMBS.split() for side in SIDES),
    *([f"{side}_{part}" for side in SIDES] for part in ("shoulder", "hip")),
    *(["nose", f"{side}_eye"] for side in SIDES),
]


def unity_network(file: WeightsFile, args: TypedArgs) -> Imported | None:
    """Translate a Unity HRNet."""
    found = pretrained.recognise(file, args)
    return found and with_names(found, file.path, args)


def pose_network(file: WeightsFile, args: TypedArgs) -> Imported | None:
    """Translate an official HRNet pose file or a ViTPose."""
    if not (found := pose_files.recognise(file, args) or vitpose.recognise(file, args)):
        return None
    found = with_names(found, file.path, args, COCO_NAMES)
    trained_with = {
        "framing": "box",
        "targets": asdict(TargetStyle(dot_sd=2.0)),
        "data_skeleton": PERSON_SKELETON if found.task_args["keypoint_names"] == list(COCO_NAMES) else None,
    }
    return replace(found, task_args=found.task_args | trained_with)
