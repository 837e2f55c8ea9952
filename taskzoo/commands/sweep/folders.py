"""Gives each job of a sweep its folder. A repeated sweep finds it by the job's values, whatever its number."""

import itertools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from taskzoo.engine.config.request import parse
from taskzoo.engine.run.folder import RunFolder, plain_json

JOB_FILE = "job.json"
LONGEST_NAME = 120  # bytes


def job_folder(
    sweep: Path, number: int, label: str, swept: Mapping[str, Any], shared: Mapping[str, Any], sweep_id: str
) -> RunFolder:
    """Return the folder of an earlier sweep's job with these values, or else a new one named after `label`."""
    name = re.sub(r"[^\w.,=+-]+", "_", f"{number}_{label}").encode()[:LONGEST_NAME].decode(errors="ignore")
    # Its own name comes first, so that jobs with equal values keep a folder each.
    earlier = sorted(sweep.glob(f"*/{JOB_FILE}"), key=lambda file: (file.parent.name != name, file))
    for run in (RunFolder(file.parent) for file in earlier):
        job = run.read(JOB_FILE)
        is_taken = job["sweep"] == sweep_id and job["job"] != number
        if not is_taken and _has_values(run, job["values"], swept, shared):
            return run
    names = itertools.chain([name], (f"{name}_{count}" for count in itertools.count(2)))
    return RunFolder(next(sweep / each for each in names if not (sweep / each / JOB_FILE).exists()))


def _has_values(
    run: RunFolder, swept_then: Mapping[str, Any], swept: Mapping[str, Any], shared: Mapping[str, Any]
) -> bool:
    """A key may have been swept in one command, and have had a single value in the other."""
    now = {**shared, **swept}
    if any(key not in now or _plain(now[key]) != value for key, value in swept_then.items()):
        return False
    if not (newly_swept := swept.keys() - swept_then.keys()):
        return True
    typed = {each.key: each.value for each in map(parse, run.read("overrides.yaml", []))}
    return all(key in typed and typed[key] == swept[key] for key in newly_swept)


def _plain(value: Any) -> Any:
    return json.loads(json.dumps(plain_json(value)))
