"""Writes each chamber's size in every frame, a row for each beat and each cine, and a plot of each cine."""

import logging
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from taskzoo.core.outputs import OutputFolder
from taskzoo.datamodules.keypoints.inputs import BEATS_PLOT
from taskzoo.datamodules.keypoints.labels import Array
from taskzoo.datamodules.keypoints.spacing import pixel_aspect
from taskzoo.io.dicom import Spacing
from taskzoo.io.images import write_pixels
from taskzoo.io.kinds import some
from taskzoo.io.text import write_csv
from taskzoo.measures.cines import Cine, Figures, biplane, measure_cine
from taskzoo.tasks.keypoints.findings import Findings
from taskzoo.tasks.keypoints.heart.chambers import NOTICE, Chamber
from taskzoo.tasks.keypoints.heart.plots import plot_beats
from taskzoo.tasks.keypoints.outputs.results import Result
from taskzoo.tasks.keypoints.outputs.tables import Row, rounded, write_table

log = logging.getLogger(__name__)

SIZES, BEATS, CINES = TABLES = ("chambers.csv", "beats.csv", "cines.csv")
SIZE_COLUMNS = ("chamber", "area", "wall_length", "diameter", "unit", "volume_ml")
BEAT_COLUMNS = ("image", "chamber", "beat", "ed_frame", "es_frame", "ed_seconds", "es_seconds")
CINE_COLUMNS = ("image", "chamber", "method", "beats", "heart_rate_bpm", "frames", "confident_frames")
#: Ejection fractions that differ by more points are of an irregular rhythm, or of wrong contours.
UNEVEN = 15


def write_chambers(folder: OutputFolder, results: Sequence[Result], chambers: Mapping[str, Chamber]) -> None:
    measured = {result.stem: _measure(result, chambers) for result in results}

    def size_rows(result: Result, row: int) -> Iterator[Row]:
        for name, cine in measured[result.stem].items():
            area, wall, volume, diameter = map(rounded, cine.sizes[row])
            yield [name, area, wall, diameter, *(("mm", volume) if cine.in_mm else ("px", None))]

    write_table(folder.path(SIZES), SIZE_COLUMNS, results, size_rows)
    videos = [result for result in results if result.is_video]
    beats: list[Row] = []
    cines: list[Row] = []
    for result in videos:
        for name, cine in measured[result.stem].items():
            beats += ([result.stem, name, *row, NOTICE] for row in _beat_rows(result, cine))
            cines.append([result.stem, name, *_cine_row(result, cine, chambers[name]), NOTICE])
            if not cine.rhythm.beats:
                log.warning("%s gets no figures of %s: %s.", result.file, name, cine.rhythm.note)
        if folder.options.overlay:
            plot = plot_beats(result, measured[result.stem], chambers)
            write_pixels(folder.path(BEATS_PLOT.format(result.stem)), plot)
    for name, chamber in chambers.items():
        for pair in _pairs([each.stem for each in videos], chamber.biplane):
            figures, note = biplane(*(measured[stem][name] for stem in pair))
            cines.append(["+".join(pair), name, "biplane", *[None] * 4, *map(rounded, figures), note, NOTICE])
    write_csv(folder.path(BEATS), (*BEAT_COLUMNS, *Figures._fields, "notice"), beats)
    write_csv(folder.path(CINES), (*CINE_COLUMNS, *Figures._fields, "note", "notice"), cines)
    log.info("%s has %d beat(s) of %d cine(s). %s", folder.root / BEATS, len(beats), len(videos), NOTICE)


def _measure(result: Result, chambers: Mapping[str, Chamber]) -> dict[str, Cine]:
    frames = list(result)
    measured = {}
    for name, chamber in chambers.items():
        contours, diameters = zip(*(_sure_lines(each, chamber) for each in frames), strict=True)
        # A beat compares two frames, so all must have one scale. A line that has another counts as not found.
        leading = contours if chamber.contour else diameters
        spacings = Counter(result.scale.along(line) for line in leading if line is not None)
        spacing = spacings.most_common(1)[0][0] if spacings else result.scale.whole_frame
        factors = spacing or (pixel_aspect(result.file), 1)
        outlines, across = (_scaled(each, result, spacing, factors) for each in (contours, diameters))
        measured[name] = measure_cine(
            outlines if chamber.contour else None,
            [math.nan if ends is None else math.dist(*ends) for ends in across],
            spacing is not None,
            chamber.min_found,
        )
    return measured


def _sure_lines(findings: Findings, chamber: Chamber) -> tuple[Array | None, Array | None]:
    """Return the chamber's contour and the ends of its diameter, each if it was found with confidence."""
    contour = ends = None
    if chamber.contour in findings.found and findings.shapes[chamber.contour].reaches(chamber.min_confidence):
        contour = findings.shapes[chamber.contour].points
    length = findings.lengths.get(chamber.diameter or "")
    if length and length.value is not None and length.confidence >= chamber.min_confidence:
        ends = length.ends
    return contour, ends


def _scaled(lines: Sequence[Any], result: Result, spacing: Spacing | None, factors: Spacing) -> list[Any]:
    return [
        line * factors if line is not None and len(line) > 1 and result.scale.along(line) == spacing else None
        for line in lines
    ]


def _beat_rows(result: Result, cine: Cine) -> Iterator[Row]:
    for number, (beat, figures) in enumerate(zip(cine.rhythm.beats, cine.beats, strict=True), 1):
        frames = [result.frames[place] for place in beat]
        yield [
            number,
            *frames,
            *(rounded(result.seconds[place], 6) for place in beat),
            *map(rounded, figures),
        ]


def _cine_row(result: Result, cine: Cine, chamber: Chamber) -> Row:
    beats, period, note = cine.rhythm
    step = float(np.diff(result.seconds).mean()) if len(result.frames) > 1 else math.nan
    rate = 60 / (period * step) if beats and step > 0 else math.nan
    found = sum(
        not math.isnan(each.volume_ml if chamber.contour else each.diameter_mm) for each in cine.sizes
    )
    spread = np.ptp([each.ef_percent for each in cine.beats] or 0)
    notes = [
        note,
        f"the beats' ejection fractions differ by {spread:.0f} points" if spread > UNEVEN else "",
        "no volumes, as no pixel spacing is trusted" if beats and chamber.contour and not cine.in_mm else "",
    ]
    method = "single plane" if chamber.contour else "diameter"
    counts = (len(beats), rounded(rate, 1), len(result.frames), found)
    return [method, *counts, *map(rounded, cine.mean), "; ".join(filter(None, notes))]


def _pairs(stems: Sequence[str], views: Sequence[str]) -> list[tuple[str, str]]:
    """Pair the cines whose names differ only in the words for their views, in any case."""
    if not views:
        return []
    first, second = views
    others = {stem.lower(): stem for stem in stems}
    partners = {stem: stem.lower().replace(first, second) for stem in stems}
    pairs = [
        (stem, others[name]) for stem, name in partners.items() if name in others and name != stem.lower()
    ]
    if lone := sorted(set(stems).difference(*pairs)):
        log.warning(
            "%d cine(s) get no biplane figures, as no other is named alike but for %s and %s: %s.",
            len(lone),
            first,
            second,
            some(lone),
        )
    return pairs
