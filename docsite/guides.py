"""Run the guides as they are written: python -m docsite.guides [PAGE ...]

A page's `bash` and `python` blocks run in order, in one shell in an empty folder. Its `pip install` lines are left out,
since the dev install has every extra.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
BLOCK = re.compile(r"^```(bash|python)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def script_of(page: Path) -> str:
    steps = [
        f"python - <<'END_OF_BLOCK'\n{code}END_OF_BLOCK\n" if language == "python" else code
        for language, code in BLOCK.findall(page.read_text(encoding="utf-8"))
    ]
    return re.sub(r"^pip install .*\n", "", "".join(steps), flags=re.MULTILINE)


def run(page: Path, folder: Path) -> bool:
    folder.mkdir(parents=True)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = os.environ | {"PATH": path, "WANDB_MODE": "offline", "ORT_DISABLE_TELEMETRY": "1"}
    command = ["bash", "-e", "-o", "pipefail", "-v", "-c", script_of(page)]
    return subprocess.run(command, cwd=folder, env=variables, stdin=subprocess.DEVNULL).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("pages", nargs="*", type=Path, help="by default, all of docs/guides")
    parser.add_argument(
        "--output", type=Path, help="gets a folder for each page; by default, a temporary one"
    )
    given = parser.parse_args()
    output = given.output or Path(tempfile.mkdtemp(prefix="taskzoo-guides-"))
    verdicts = []
    for page in given.pages or sorted((DOCS / "guides").glob("*.md")):
        if "sbatch" in script_of(page) and not shutil.which("sbatch"):
            verdicts.append(f"{page.name} was left out, since this machine has no SLURM")
            continue
        start = time.monotonic()
        verdict = "ran" if run(page, output / page.stem) else "FAILED"
        verdicts.append(f"{page.name} {verdict} in {time.monotonic() - start:.0f} s: {output / page.stem}")
    print(*verdicts, sep="\n")
    sys.exit(any("FAILED" in each for each in verdicts))


if __name__ == "__main__":
    main()
