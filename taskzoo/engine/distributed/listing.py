"""Sends the other ranks what rank zero found in the data, so that a slow file system is scanned once."""

from collections.abc import Callable
from typing import Any, TypeVar

from taskzoo.core.data import AnyData
from taskzoo.core.data.listing import Listing
from taskzoo.engine.distributed.cluster import Cluster
from taskzoo.io import mirrors

T = TypeVar("T")


def share_listing(cluster: Cluster, data: AnyData | None) -> Listing[Any] | None:
    """Every rank calls it, rank zero with its DataModule. None means that the rank must list for itself."""
    mirrors.fetch(cluster.share(mirrors.versions))  # each node needs its own copy of the data behind URLs
    # A user's class may keep what it learns in any attribute, which the listing would lack.
    listing = cluster.share(lambda: data.listing if data is not None and data.is_built_in else None)
    if listing is None or cluster.rank == 0:
        return None
    # Bundled data may have been unpacked onto the first node's own disk.
    files = (file for items in listing.items.values() for item in items[:1] for file in item.files)
    return listing if all(file.exists() for file in files) else None


def list_once(cluster: Cluster, data: AnyData, prepare: Callable[[], T]) -> T:
    """Call `prepare`, which lists `data`, on rank zero. Every rank gets its listing and its result."""
    result = cluster.share(prepare)
    if listing := share_listing(cluster, data):
        data.listing = listing
    elif cluster.rank:
        prepare()
    cluster.wait_for_all()
    return result
