"""Whether the demo, which has seen only made-up motion, also works on a real pair."""

from pathlib import Path

import torch

import taskzoo
from benchmarks.demos import reference_folder
from taskzoo.core.data.samples import collate
from taskzoo.datamodules.flow import FlowData


def extra_scores(run_dir: Path) -> dict[str, float]:
    """Score Middlebury's RubberWhale, which may not be bundled; without it there are no extra scores."""
    if (scene := reference_folder("samples/flow/RubberWhale")) is None:
        return {}
    task, data = taskzoo.load_task(run_dir / "checkpoints" / "last.ckpt"), FlowData(root=scene)
    data.prepare_scoring()
    batch = collate([data.dataset("val")[0]])
    with torch.no_grad():
        flows = {"rubberwhale_epe": task.predict(batch), "rubberwhale_zero_flow_epe": task.baseline(batch)}
    return {name: float(task.sample_scores(batch, flow)["epe"]) for name, flow in flows.items()}
