"""The pictures that validation shows."""

import numpy as np
from torch import Tensor

from taskzoo.core.pictures import panels
from taskzoo.datamodules.keypoints import drawing
from taskzoo.datamodules.keypoints.batch import KeypointBatch
from taskzoo.datamodules.keypoints.geometry import transform
from taskzoo.datamodules.keypoints.labels import Array
from taskzoo.tasks.keypoints import decoding
from taskzoo.tasks.keypoints.findings import Namer
from taskzoo.tasks.keypoints.heatmaps import by_stride
from taskzoo.tasks.keypoints.prediction import KeypointPrediction

SMALLEST_SIDE = 384


def preview_row(batch: KeypointBatch, prediction: KeypointPrediction, index: int, namer: Namer) -> Tensor:
    """Return one sample's labels, prediction and heatmaps side by side, over the image that the model saw."""
    image = drawing.middle_frame(batch.image[index])
    to_input = np.linalg.inv(decoding.as_square_matrix(batch.to_source[index]))

    def on_input(shapes: dict[str, list[Array]]) -> dict[str, list[Array]]:
        return {name: [transform(to_input, line) for line in lines] for name, lines in shapes.items()}

    findings = namer.findings(batch, prediction, index)
    labels = on_input(batch.truth[index].shapes)
    found = on_input(findings.found)
    captions = [(caption, transform(to_input, ends)) for caption, ends in findings.captions()]
    heatmaps = by_stride(tuple(maps[index, None] for maps in prediction.heatmaps), batch.image)
    at_stride_two = heatmaps[2] if 2 in heatmaps else decoding.enlarge(heatmaps[4])
    tinted = drawing.tinted(image, at_stride_two[0], list(namer.colours.values()))
    pictures = {
        "labels": drawing.overlay(image, labels, namer.colours, (), SMALLEST_SIDE, namer.skeleton),
        "prediction": drawing.overlay(image, found, namer.colours, captions, SMALLEST_SIDE, namer.skeleton),
        "heatmaps": drawing.overlay(tinted, {}, {}, least=SMALLEST_SIDE),
    }
    return panels(pictures)
