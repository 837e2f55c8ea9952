"""Chooses what validates, so that nothing in it is a copy, or a neighbour in time, of a training sample."""

import bisect
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

from taskzoo.core.data.seen import Digests, Seen
from taskzoo.core.seeds import derive_seed
from taskzoo.errors import UserError

log = logging.getLogger(__name__)

#: The share of a video's earlier part that is left out before its held-out end, besides the direct neighbours.
USUAL_GAP = 0.02
OWN_VALIDATION = "name other data with data.val_root"


class Place(NamedTuple):
    """Where a sample lies in the data. A run records what it holds out by `source`, or else by `frame`."""

    #: What is held out whole where that can be: a photo, a video or a scene.
    source: str
    #: The sample's own part of a video or series. Otherwise it is the source.
    frame: str
    #: In a video or series: the sample's position, and the last position that is too like it to be in another split.
    span: tuple[int, int] | None = None
    #: The files only look like a video, and may as well be a class of photos. So a long run of them is never held
    #: out whole.
    is_guess: bool = False
    #: The class, of which training must keep some.
    kind: str | None = None

    def is_among(self, held_out: Collection[str]) -> bool:
        return self.source in held_out or self.frame in held_out


Videos = dict[str, list[Place]]


class Division(NamedTuple):
    """The outcome for a list of samples. One that is in neither part lies in the gap between them."""

    held_out: list[str]  # sources and frames, as a run records them
    sources: list[str]  # of each sample; in a video that is cut, each frame is its own
    is_training: list[bool]
    is_validation: list[bool]
    ignores_seed: bool  # the choice was made now, and the seed had no part in it


@dataclass(frozen=True)
class Splitter:
    """Divides samples by the keys of `data`."""

    fraction: float
    seed: int
    folds: int | None
    fold: int
    #: Replaces the usual gap.
    gap: int | None
    #: Whether a video that is too short for any gap is refused.
    needs_gap: bool
    #: Picks among whole sources; `DataModule.choose_sources`.
    pick: Callable[[Iterable[str]], list[str]]

    def divide(
        self, places: Sequence[Place], digests: Sequence[Digests], seen: Seen, recorded: Sequence[str]
    ) -> Division:
        """Hold out what a run has `recorded`, or else choose."""
        held_out, is_seeded = (list(recorded), True) if recorded else self._choose(places, digests, seen)
        chosen = set(held_out)
        is_validation = [place.is_among(chosen) for place in places]
        # What a series has gained since the run began stays out of it.
        near = _neighbours(places, chosen, self.gap, and_later=bool(recorded) and not self.folds)
        # Leaving out a neighbour that the weights have learnt already would gain nothing.
        is_training = [
            not validates and (trained or place.frame not in near)
            for place, validates, trained in zip(
                places, is_validation, seen.are_wholly_trained(digests), strict=True
            )
        ]
        if near and not any(is_training):
            self._refuse_short_video(places)
            is_training = [not validates for validates in is_validation]
        if cut := {place.source for place in places if place.span and place.frame in chosen}:
            gap = len(places) - sum(is_training) - sum(is_validation)
            log.info(
                "Validation takes a stretch of %d video(s) or series, beside a gap of %d sample(s).",
                len(cut),
                gap,
            )
        sources = [
            place.frame if place.frame in chosen or place.source in cut else place.source for place in places
        ]
        return Division(held_out, sources, is_training, is_validation, not is_seeded)

    def _refuse_short_video(self, places: Sequence[Place]) -> None:
        if self.gap:
            raise UserError(
                f"data.val_gap={self.gap} leaves none of the series' {len(places):,} samples to train on. Lower it."
            )
        if self.needs_gap:
            raise UserError(
                f"The video or series is too short for a gap between training and validation, with {len(places):,} "
                f"samples. Add more, or {OWN_VALIDATION}. data.split=all validates without the gap."
            )

    def _choose(
        self, places: Sequence[Place], digests: Sequence[Digests], seen: Seen
    ) -> tuple[list[str], bool]:
        """Return the sources and frames that the weights have held out, and a share of those that are new to them.

        Like `_share` and `_dealt`, also tell whether the seed had a choice to make.
        """
        original = _originals(places, digests)
        is_trained = seen.are_trained(digests)
        is_held_out = seen.are_held_out(digests)
        touched = {place.source for place in compress(places, is_trained)}
        inherited = _names(compress(places, is_held_out), touched)
        if all(place.is_among(inherited) for place in places):
            # The user has named that very data to train on.
            inherited, is_held_out = set(), [False] * len(places)
        too_like = are_like_trained(places, is_trained, is_held_out)
        candidates = [place for place, is_like in zip(places, too_like, strict=True) if not is_like]
        if not candidates:
            raise UserError(
                "The model has trained on all of this data, so nothing is left to validate on. Add new "
                f"data, or {OWN_VALIDATION}. data.split=all validates on trained samples."
            )
        if self.folds:
            is_their_fold = touched and inherited == self._dealt(places, original)[0]
            if is_their_fold:
                return sorted(inherited), True
            inherited = set()
            chosen, is_seeded = self._dealt(candidates, original, are_some_trained=bool(touched))
        else:
            known = {place.source for place in compress(places, is_held_out)}
            candidates = [place for place in candidates if place.source not in known]
            # A few more samples, such as corrected frames, were added to be learnt.
            sources = {place.source for place in candidates}
            are_few = 2 * len(candidates) <= len(places) and self.fraction * len(sources) < 1
            chosen, is_seeded = (set(), False) if inherited and are_few else self._share(candidates, original)
        if not (chosen or inherited):
            if not touched:
                raise _one_source(places[0].source, has_copies=len(original) > 1)
            chosen = {place.source for place in candidates}
        frames = {place.frame for place in candidates if place.frame in chosen}
        whole = _names((place for place in candidates if place.source in chosen), touched)
        return sorted(inherited | frames | whole), is_seeded

    def _share(self, places: Sequence[Place], original: dict[str, str]) -> tuple[set[str], bool]:
        """Hold out whole sources. Of a video that training cannot spare, hold out the end."""
        videos = _videos(places)
        cut = self._long_guesses(videos)
        sizes = Counter((place.kind, original[place.source]) for place in places)
        kinds = Counter(place.kind for place in places)
        bulk = {
            source
            for source, (first, *_) in videos.items()
            if sizes[first.kind, original[source]] > kinds[first.kind] / 2
        }
        spared = bulk | cut
        rest = [place for place in places if place.source not in spared]
        # A class's only photo is held out only if every class has just one.
        rest = [each for each in rest if sizes[each.kind, original[each.source]] < kinds[each.kind]] or rest
        others = [original[place.source] for place in rest]
        if len(others) < self.fraction / 2 * len(places):
            cut = spared
            others = []
        if is_seeded := len(set(others)) > 1:
            whole = self.pick(others)
        else:
            whole = others[:1] if len(others) < len(places) and not cut else []
        ends = (frame for source in cut for frame in self._end_of(videos[source]))
        return {*_with_copies(whole, original), *ends}, is_seeded

    def _end_of(self, video: Sequence[Place]) -> list[str]:
        positions = _positions(video)
        return _frames_at(video, positions[1:][-max(1, round(self.fraction * len(positions))) :])

    def _dealt(
        self, places: Sequence[Place], original: dict[str, str], are_some_trained: bool = False
    ) -> tuple[set[str], bool]:
        """Deal whole sources round the folds. Where they are too few, each fold gets a stretch of every video."""
        assert self.folds
        videos = _videos(places)
        cut = self._long_guesses(videos)
        if len({original[place.source] for place in places}) < self.folds:
            cut = set(videos)
        ranked = _shuffled((original[place.source] for place in places if place.source not in cut), self.seed)
        parts = max([len(ranked), *(len(_positions(videos[source])) for source in cut)])
        if parts < self.folds:
            which = " that the weights have not trained on" * are_some_trained
            raise UserError(
                f"data.folds={self.folds} needs as many sources (photos, videos or scenes), but the training data "
                f"has {parts}{which}. Use fewer folds, or add data."
            )
        chosen = _with_copies(ranked[self.fold :: self.folds], original)
        for source in cut:
            positions = _positions(videos[source])
            first, stop = (len(positions) * fold // self.folds for fold in (self.fold, self.fold + 1))
            chosen += _frames_at(videos[source], positions[first:stop])
        return set(chosen), len(ranked) > 1

    def _long_guesses(self, videos: Videos) -> set[str]:
        least = self.folds or 1 / self.fraction
        return {source for source, video in videos.items() if video[0].is_guess and len(video) >= least}


def choose_held_out(sources: Iterable[str], fraction: float, seed: int) -> list[str]:
    """Pick `fraction` of two or more sources, at least one and never all, whatever order they come in."""
    ranked = _shuffled(sources, seed)
    return sorted(ranked[: min(max(round(fraction * len(ranked)), 1), len(ranked) - 1)])


def _shuffled(sources: Iterable[str], seed: int) -> list[str]:
    return sorted(set(sources), key=lambda source: derive_seed(seed, source))


def are_like_trained(
    places: Sequence[Place], is_trained: Sequence[bool], is_held_out: Sequence[bool]
) -> list[bool]:
    """Tell which samples no score should cover: the trained ones, their neighbours, and the rest of their source.

    A video of which less than half is trained on, as when it shares a title frame with another, keeps its rest.
    """
    if not any(is_trained):
        return [False] * len(places)
    sizes = Counter(place.source for place in places)
    trained = Counter(place.source for place in compress(places, is_trained) if not place.is_guess)
    frames = {place.frame for place in compress(places, is_trained)}
    frames |= _neighbours(places, frames, gap=0)
    return [
        not held_out and (place.frame in frames or 2 * trained[place.source] >= sizes[place.source])
        for place, held_out in zip(places, is_held_out, strict=True)
    ]


def _neighbours(
    places: Sequence[Place], held_out: Collection[str], gap: int | None, and_later: bool = False
) -> set[str]:
    """Return the frames that lie too near a held-out one of their video, and on request all after the last one."""
    near = set()
    for video in _videos(places).values():
        spans = sorted(place.span for place in video if place.span and place.frame in held_out)
        if not spans:
            continue
        earlier = bisect.bisect_left(_positions(video), spans[0][0])
        margin = gap if gap is not None else 0 if video[0].is_guess else math.floor(USUAL_GAP * earlier)
        blocked = sorted({position for first, last in spans for position in range(first, last + 1)})
        for place in video:
            if place.span and place.frame not in held_out:
                first, last = place.span
                is_near = bisect.bisect_left(blocked, first - margin) < bisect.bisect_right(
                    blocked, last + margin
                )
                if is_near or (and_later and first > blocked[-1]):
                    near.add(place.frame)
    return near


def _videos(places: Iterable[Place]) -> Videos:
    videos = defaultdict(list)
    for place in places:
        if place.span:
            videos[place.source].append(place)
    return videos


def _positions(video: Iterable[Place]) -> list[int]:
    return sorted({place.span[0] for place in video if place.span})


def _frames_at(video: Iterable[Place], positions: Iterable[int]) -> list[str]:
    wanted = set(positions)
    return list({place.frame for place in video if place.span and place.span[0] in wanted})


def _originals(places: Sequence[Place], digests: Sequence[Digests]) -> dict[str, str]:
    """Map each source to the one that it is a copy of, in half of its contents or more, or else to itself.

    Less than that, such as a black frame, does not join two videos. Such a sample is only kept out of the scores.
    """
    contents: dict[str, set[int]] = defaultdict(set)
    for place, sample in zip(places, digests, strict=True):
        contents[place.source].update(sample)
    original: dict[str, str] = {}
    owners: dict[int, str] = {}
    for source, own in sorted(contents.items(), key=lambda entry: -len(entry[1])):
        shared = [owners[digest] for digest in own if digest in owners]
        is_copy = shared and 2 * len(shared) >= len(own)
        original[source] = max(sorted(set(shared)), key=shared.count) if is_copy else source
        for digest in own:
            owners.setdefault(digest, original[source])
    return original


def _with_copies(chosen: Iterable[str], original: dict[str, str]) -> list[str]:
    wanted = set(chosen)
    return [source for source, first in original.items() if first in wanted]


def _names(places: Iterable[Place], touched: Collection[str]) -> set[str]:
    """Name whole sources, but only single frames of those that are `touched` by training."""
    return {place.frame if place.source in touched else place.source for place in places}


def _one_source(source: str, has_copies: bool) -> UserError:
    return UserError(
        f"The data holds one source ({source}){' and copies of it' * has_copies}, so none can be held out for "
        f"validation. Add more, or {OWN_VALIDATION}."
    )
