"""Sends the other ranks what rank zero found in the data, so that a slow file system is scanned once."""

import hashlib
import io
import logging
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, TypeVar

import numpy as np

from taskzoo.core.data import AnyData, DataModule
from taskzoo.engine.distributed.cluster import Cluster

log = logging.getLogger(__name__)

T = TypeVar("T")

PLAIN_VALUES = (type(None), int, float, str, bytes, tuple, list, set, dict, PurePath, np.ndarray)


@dataclass(frozen=True)
class Listing:
    """A DataModule after it has listed its data. A user's class may keep that in any attribute, so all go."""

    attributes: bytes
    #: A digest of what a user's code keeps outside the object, to tell whether listing has changed that.
    surroundings: bytes

    def restore(self, data: AnyData) -> bool:
        """Give it to a new DataModule. Return False, and change nothing, where that must list for itself."""
        if _surroundings(data) != self.surroundings:
            return False
        attributes = _Unpickler(self.attributes, data).load()
        # Listing may have unpacked the data onto the first node's own disk.
        samples = [items[0] for items in attributes["items"].values() if items]
        if not all(file.exists() for item in samples for file in item.files):
            return False
        vars(data).update(attributes)
        return True


def share_listing(cluster: Cluster, data: AnyData | None) -> Listing | None:
    """Every rank calls it, rank zero with its DataModule. None means that each rank lists for itself."""
    if cluster.world_size == 1:
        return None
    listing = cluster.share(lambda: _listing_of(data) if data is not None else None)
    return listing if cluster.rank else None


def list_once(cluster: Cluster, data: AnyData, prepare: Callable[[], T]) -> T:
    """Call `prepare`, which lists `data`, on rank zero. Every rank gets its effect and its result."""
    result = cluster.share(prepare)
    listing = share_listing(cluster, data)
    if cluster.rank and not (listing and listing.restore(data)):
        prepare()
    cluster.wait_for_all()
    return result


def _listing_of(data: AnyData) -> Listing | None:
    try:
        return Listing(_pickled(vars(data), data), _surroundings(data))
    except Exception as error:  # a user's object may refuse in any way
        log.info("Each rank lists the data itself, as %s cannot be sent (%s).", type(data).__name__, error)
        return None


def _surroundings(data: AnyData) -> bytes:
    """Digest the plain variables of a user's classes and of their modules."""
    classes = [each for each in type(data).__mro__ if issubclass(each, DataModule)]
    own = [each for each in classes if not each.__module__.startswith("taskzoo.")]
    values = [
        _pickled((name, value), data)
        for each in own
        for place in (each, sys.modules[each.__module__])
        for name, value in vars(place).items()
        if isinstance(value, PLAIN_VALUES) and not name.startswith("__")
    ]
    return hashlib.blake2b(b"".join(values)).digest()


def _pickled(value: object, data: AnyData) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream, data).dump(value)
    return stream.getvalue()


def _the_receiver() -> None:
    """Stands for the DataModule itself, so that an attribute which refers to it gets no copy of it."""


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, data: AnyData) -> None:
        super().__init__(stream)
        self.data = data

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.memmap):
            raise pickle.PicklingError("it maps a file, which would be copied whole")
        return (_the_receiver, ()) if value is self.data else NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, data: AnyData) -> None:
        super().__init__(io.BytesIO(pickled))
        self.data = data

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return (lambda: self.data) if found is _the_receiver else found
