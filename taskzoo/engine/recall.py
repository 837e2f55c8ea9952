"""Works out what weights were trained on, if they are of a release that did not record that."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

from taskzoo.core.data import AnyData, DataModule
from taskzoo.core.data.scored import seen_by_name
from taskzoo.engine.checkpoint.weights import Weights
from taskzoo.engine.config.components import nodes_in
from taskzoo.engine.config.settings import Settings
from taskzoo.engine.run.local_data import with_local_data
from taskzoo.errors import UserError
from taskzoo.io.files import is_folder

log = logging.getLogger(__name__)


def split_record_of(weights: Weights, settings: Settings) -> dict[str, Any]:
    """Return the weights' `split_record`. If it lacks `seen`, add that from their run's data, if it can be found."""
    record = weights.description.split
    saved = weights.description.data
    if "seen" in record or "held_out" not in record or saved is None:
        return record
    arguments = {name: value for name, value in saved.args.items() if not any(nodes_in(value))}
    component = settings.data.with_known(arguments | {"on_error": "skip", "batch_size": 1, "download": False})
    root = component.get("root")
    has_moved = root is not None and not is_folder(Path(root))
    gone = [name for name in ("val_root", "test_root") if not is_folder(Path(component.get(name) or "."))]
    component = component.with_values(
        **dict.fromkeys(gone), root=settings.data.get("root") if has_moved else root
    )
    logging.disable(logging.WARNING)  # about data that this command may not use
    try:
        data: AnyData = with_local_data(component).build(DataModule)
        data.listing_rules = record.get("listing_rules", 1)
        listing = data.find_usable()
        seen = seen_by_name(listing, data.split_keys, record["held_out"])
        is_found = not has_moved or listing.fingerprint == record["fingerprint"]
    except UserError:
        is_found = False
    finally:
        logging.disable(logging.NOTSET)
    if is_found:
        return record | {"seen": asdict(seen)}
    log.warning(
        "%s holds no record of its training samples, and its data is no longer in %s. Any copies of those samples "
        "cannot be kept out of the scores.",
        weights.path,
        root or "its place",
    )
    return record
