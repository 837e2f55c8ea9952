"""Small keypoint data folders and networks for tests."""

import json

import numpy as np
import torch
from PIL import Image

from taskzoo.core.data.samples import collate
from taskzoo.datamodules.keypoints import KeypointData
from taskzoo.models.hrnet import HRNet
from taskzoo.tasks.keypoints import Keypoints

SMALL = dict(
    widths=[8, 16],
    stage_modules=[1],
    branch_blocks=1,
    stem_width=4,
    stem_blocks=1,
    head_width=4,
    head_blocks=1,
)
VIDEO = "01-" + "ab12" * 16
FRAME = f"{VIDEO}-0007.png"
NAMES = ["lv-ivs-bottom", "lv-pw-top", "curve-wall", "gone", "unclear"]


def point(x, y):
    return {"type": "point", "x": str(x), "y": str(y)}


def unity_labels():
    return {
        "lv-ivs-bottom": point(20.5, 10.25),
        "lv-pw-top": point(50.5, 50.25),
        "curve-wall": {"type": "curve", "x": "10 40 70", "y": "40 55 45"},
        "gone": {"type": "off", "x": "", "y": ""},
        "unclear": {"type": "blurred", "x": " ", "y": " "},
    }


def save_image(path, height=60, width=80, seed=None):
    """Without a seed, the file's name and folder decide the pixels, since equal images would share a split."""
    seed = list("/".join(path.parts[-2:]).encode(errors="replace")) if seed is None else seed
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(1, 256, (height, width), np.uint8)).save(path)
    return path


def save_json(path, contents, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(contents, indent=1), encoding=encoding)
    return path


def unity_folder(root, labels=None, frame=FRAME, file="labels/unity/labels-train.json"):
    save_image(root / "png-cache/01/ab/12" / FRAME)
    return save_json(root / file, {frame: {"labels": unity_labels() if labels is None else labels}})


def coco_contents():
    return {
        "images": [{"id": 7, "file_name": "shots/a.png", "height": 60, "width": 80}],
        "categories": [{"id": 1, "name": "face", "keypoints": ["left_eye", "right_eye", "nose"]}],
        "annotations": [
            {
                "id": 3,
                "image_id": 7,
                "category_id": 1,
                "bbox": [10, 5, 50, 40],
                "area": 1500,
                "iscrowd": 0,
                "keypoints": [20.5, 10.5, 2, 45.5, 12.5, 1, 0, 0, 0],
            }
        ],
    }


def open_data(root, **arguments):
    """Return the DataModule and all items that pass the start-up check."""
    data = KeypointData(root=root, split="all", **{"crop_size": 64} | arguments)
    data.prepare_scoring()
    return data, data.items["val"]


def task_for(data, model=None, **arguments):
    values = data.describe()
    shape = {key: values.pop(key) for key in ("keypoint_count", "in_channels")}
    return Keypoints(model or HRNet(**shape, **SMALL), **values | arguments).eval()


class Oracle(torch.nn.Module):
    """Stands in for a network that has learned its targets perfectly."""

    in_channels = 3

    def __init__(self, batch):
        super().__init__()
        self.maps = batch.targets_quarter / 255, batch.targets_half / 255
        self.keypoint_count = batch.targets_half.shape[1]

    def forward(self, image):
        return self.maps


def perfect(data, item, train=False, seed=0, **arguments):
    """Return a task with a perfect network for this item, and the item's batch."""
    batch = collate([data.load(item, seed, train)])
    return task_for(data, Oracle(batch), **arguments), batch


def score(task, batch, prediction=None):
    metrics = task.build_metrics()
    task.update_metrics(metrics, batch, prediction or task.predict(batch))
    results = [(name, metric.compute()) for name, metric in metrics.items() if metric.update_called]
    entries = (result if isinstance(result, dict) else {name: result} for name, result in results)
    return {key: float(value) for entry in entries for key, value in entry.items()}


def thing(count=2, **changes):
    """A COCO annotation of an 80 x 60 image, without its ids."""
    keypoints = [value for number in range(count) for value in (20 + 10 * number, 20, 2)]
    return {"category_id": 1, "bbox": [10, 5, 50, 40], "area": 1500, "keypoints": keypoints} | changes


def coco_set(root, images, names=("a", "b"), file="annotations.json", about=lambda name: {}):
    """Write `images`, which maps each file's name to its annotations. `about` gives an image's further fields."""
    contents = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "it", "keypoints": names}]}
    for number, (name, annotations) in enumerate(images.items()):
        save_image(root / name)
        contents["images"].append({"id": number, "file_name": name} | about(name))
        for each in annotations:
            contents["annotations"].append({"id": len(contents["annotations"]), "image_id": number} | each)
    return save_json(root / file, contents)
