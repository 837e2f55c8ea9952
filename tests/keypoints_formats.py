"""Writes one set of labels as each annotation tool does, without any code of the product.

A set maps each image's path to its objects, and an object maps names to (x, y) from the image's top left corner.
"""

import json

import numpy as np

from tests.keypoints_data import save_image, save_json

WIDTH, HEIGHT = 80, 60
NAMES = ["nose", "left_ear", "right_ear", "tail"]


def random_set(seed, objects=1):
    """Two videos whose frames have the same names. One keypoint of each object after the first is unlabelled."""
    rng = np.random.default_rng(seed)
    images = {}
    for number, path in enumerate(["day1/img01.png", "day1/img02.png", "day2/img01.png", "day2/img03.png"]):
        positions = rng.uniform(1, (WIDTH - 1, HEIGHT - 1), (objects, len(NAMES), 2)).tolist()
        left_out = NAMES[number] if number else None
        images[path] = [
            {n: xy for n, xy in zip(NAMES, each, strict=True) if n != left_out} for each in positions
        ]
    return images


def _save_images(folder, images):
    for number, path in enumerate(images):
        save_image(folder / path, HEIGHT, WIDTH, number)


def _write(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


def unity(root, images):
    _save_images(root, images)
    labels = {
        path: {"labels": {name: {"type": "point", "x": str(x), "y": str(y)} for name, (x, y) in only.items()}}
        for path, (only,) in images.items()
    }
    return save_json(root / "labels.json", labels)


def coco(root, images):
    _save_images(root, images)
    annotations = [
        {
            "image_id": number,
            "category_id": 1,
            "keypoints": [
                value for name in NAMES for value in ([*each[name], 2] if name in each else [0, 0, 0])
            ],
        }
        for number, objects in enumerate(images.values())
        for each in objects
    ]
    contents = {
        "images": [{"id": number, "file_name": path} for number, path in enumerate(images)],
        "annotations": [each | {"id": number} for number, each in enumerate(annotations)],
        "categories": [{"id": 1, "name": "mouse", "keypoints": NAMES, "skeleton": [[1, 4]]}],
    }
    return save_json(root / "annotations.json", contents)


def _table(images, index):
    count = max(map(len, images.values()))
    columns = [(f"mouse{one}", name, axis) for one in range(count) for name in NAMES for axis in "xy"]
    gap = [""] * (len(index("a/b")) - 1)
    rows = [["scorer", *gap, *["ada"] * len(columns)]]
    for place, title in enumerate(("individuals", "bodyparts", "coords")):
        rows += [[title, *gap, *(column[place] for column in columns)]] if place or count > 1 else []
    for path, objects in images.items():
        cells = (
            each[name][axis] - 0.5 if name in each else ""
            for each in objects
            for name in NAMES
            for axis in (0, 1)
        )
        rows.append([*index(path), *map(str, cells)])
    return [",".join(row) for row in rows]


def dlc(root, images):
    _save_images(root / "labeled-data", images)
    _write(root / "config.yaml", ["scorer: ada", "skeleton:", "- - nose", "  - tail", "- [nose, unused]"])
    for video in {path.split("/")[0] for path in images}:
        own = {path: objects for path, objects in images.items() if path.startswith(video)}
        table = _table(own, lambda path: ["labeled-data", *path.split("/")])
        _write(root / "labeled-data" / video / "CollectedData_ada.csv", table)
    return root / "labeled-data" / "day1" / "CollectedData_ada.csv"


def lightning_pose(root, images):
    _save_images(root / "labeled-data", images)
    return _write(
        root / "CollectedData.csv", _table(images, lambda path: [f"labeled-data/{path}".replace("/", "\\")])
    )


def yolo(root, images):
    _save_images(root / "images" / "train", images)
    for path, objects in images.items():
        lines = []
        for each in objects:
            points = ([each[n][0] / WIDTH, each[n][1] / HEIGHT, 2] if n in each else [0, 0, 0] for n in NAMES)
            lines.append(
                "0 0.5 0.5 0.75 0.5 " + " ".join(f"{value:.6f}" for point in points for value in point)
            )
        _write((root / "labels" / "train" / path).with_suffix(".txt"), lines)
    settings = ["path: /elsewhere/mice", "train: images/train", "val: images/train", "kpt_shape: [4, 3]"]
    settings += ["flip_idx: [0, 2, 1, 3]", "names: {0: mouse}", f"kpt_names: {{0: {json.dumps(NAMES)}}}"]
    return _write(root / "data.yaml", settings)


def cvat(root, images):
    _save_images(root / "images", images)
    lines = ['<?xml version="1.0" encoding="utf-8"?>', "<annotations>", "<version>1.1</version>"]
    for number, (path, objects) in enumerate(images.items()):
        lines.append(f'<image id="{number}" name="{path}" width="{WIDTH}" height="{HEIGHT}">')
        for each in objects:
            lines.append('<skeleton label="mouse">')
            for name in NAMES:
                x, y = each.get(name, (5, 5))
                flags = f'outside="{int(name not in each)}" occluded="{int(name == "tail")}"'
                lines.append(f'<points label="{name}" {flags} points="{x:.2f},{y:.2f}"></points>')
            lines.append("</skeleton>")
        lines.append("</image>")
    return _write(root / "annotations.xml", [*lines, "</annotations>"])


def labelme(root, images):
    _save_images(root, images)
    for path, objects in images.items():
        shapes = [
            {
                "label": name,
                "points": [xy],
                "group_id": number if len(objects) > 1 else None,
                "shape_type": "point",
            }
            for number, each in enumerate(objects)
            for name, xy in each.items()
        ]
        about = {
            "imagePath": path.split("/")[1],
            "imageData": None,
            "imageHeight": HEIGHT,
            "imageWidth": WIDTH,
        }
        save_json((root / path).with_suffix(".json"), {"version": "5.5.0", "shapes": shapes} | about)
    return root / "day1" / "img01.json"


def label_studio(root, images):
    _save_images(root, images)
    size = {"original_width": WIDTH, "original_height": HEIGHT}
    tasks = []
    for path, objects in images.items():
        results = []
        for number, each in enumerate(objects):
            parent = {"parentID": f"box{number}"} if len(objects) > 1 else {}
            box = {"x": 5 * number, "y": 0, "width": 95, "height": 100, "rotation": 0}
            results += (
                [{"id": f"box{number}", "type": "rectanglelabels", "value": box} | size] if parent else []
            )
            for name, (x, y) in each.items():
                value = {"x": 100 * x / WIDTH, "y": 100 * y / HEIGHT, "width": 0.3, "keypointlabels": [name]}
                results.append(
                    {"id": f"{name}{number}", "type": "keypointlabels", "value": value} | size | parent
                )
        wrong = [{"type": "keypointlabels", "value": {"x": 1, "y": 1, "keypointlabels": ["nose"]}} | size]
        annotations = [{"was_cancelled": False, "result": results}, {"was_cancelled": True, "result": wrong}]
        data = {"image": f"/data/local-files/?d=mice/{path}"}
        tasks.append(
            {
                "id": len(tasks) + 1,
                "data": data,
                "annotations": annotations,
                "predictions": [{"result": wrong}],
            }
        )
    return save_json(root / "project-1-at-2026-01-05.json", tasks)


WRITERS = [unity, coco, dlc, lightning_pose, yolo, cvat, labelme, label_studio]


def labels_of(items):
    """Return what was read, as a set."""
    images = {}
    for item in items:
        labels = {name: strokes[0].points[0].tolist() for name, strokes in item.all_labels().items()}
        images.setdefault("/".join(item.files[0].parts[-2:]), []).append(labels)
    return images


def assert_same(read, written, tolerance=0.01):
    assert {path: [sorted(each) for each in objects] for path, objects in read.items()} == {
        path: [sorted(each) for each in objects] for path, objects in written.items()
    }
    for path, objects in written.items():
        for ours, theirs in zip(read[path], objects, strict=True):
            np.testing.assert_allclose([ours[name] for name in theirs], list(theirs.values()), atol=tolerance)
