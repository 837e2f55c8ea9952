"""The demo's score on Set5, which it has never seen."""

from pathlib import Path

import torch

import taskzoo
from benchmarks.demos import reference_folder
from taskzoo.core.data.samples import collate
from taskzoo.datamodules.sr import SuperResolutionData


def extra_scores(run_dir: Path) -> dict[str, float]:
    if (set5 := reference_folder("samples/set5")) is None:
        return {}
    task, data = taskzoo.load_task(run_dir / "checkpoints" / "best.ckpt"), SuperResolutionData(root=set5)
    data.prepare_scoring()
    batches = [collate([data.load(item, 0, train=False)]) for item in data.items["val"]]
    with torch.no_grad():
        scores = [task.sample_scores(batch, task.predict(batch))["psnr"] for batch in batches]
    return {"set5_psnr": float(torch.cat(scores).mean())}
