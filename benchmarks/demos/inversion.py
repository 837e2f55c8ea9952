"""What refinement adds to the demo, and what the demo's recipe reaches with a generator that was never fitted."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parents[2] / "scripts"
REFINE_STEPS = 50


def _mse(command: str, *arguments: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        run_dir = Path(folder, "run")
        subprocess.run(
            [sys.executable, SCRIPTS / f"{command}.py", *arguments, f"run_dir={run_dir}"], check=True
        )
        return float(json.loads((run_dir / "result.json").read_text())["metrics"]["mse"])


def extra_scores(run_dir: Path) -> dict[str, float]:
    weights = run_dir / "checkpoints" / "last.ckpt"
    return {
        "mse_refined": _mse("eval", f"weights={weights}", f"task.refine_steps={REFINE_STEPS}"),
        "mse_random_generator": _mse("train", "task=inversion", "task.demo_generator.steps=0", "logger=none"),
    }
