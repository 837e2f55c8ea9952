name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: make test

  # These jobs have not run yet, so a failure does not fail the workflow. The test suite forks, which
  # Windows cannot do; they run the commands instead, with two ranks and with loader workers.
  other-systems:
    name: ${{ matrix.system }} (not yet run)
    strategy:
      fail-fast: false
      matrix:
        system: [macos-latest, windows-latest]
    runs-on: ${{ matrix.system }}
    continue-on-error: true
    timeout-minutes: 30
    defaults:
      run:
        shell: bash
    env:
      WANDB_MODE: offline
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: python -m venv .venv
      - run: echo "$GITHUB_WORKSPACE/.venv/${{ runner.os == 'Windows' && 'Scripts' || 'bin' }}" >> "$GITHUB_PATH"
      - run: python -m pip install -e .
      - name: Every task trains and is scored
        run: |
          for task in sr keypoints gan inversion flow diffusion; do
            python scripts/train.py task=$task preset=tiny data.num_workers=1 run_dir=runs/$task
            python scripts/eval.py weights=runs/$task/checkpoints/best.ckpt
          done
      - name: Two ranks train, resume and predict
        run: |
          python scripts/train.py task=sr preset=tiny trainer.devices=2 trainer.max_steps=2 run_dir=runs/two
          python scripts/train.py resume=runs/two trainer.max_steps=4
          python scripts/predict.py weights=runs/two/checkpoints/last.ckpt input=docs/guides/first_model.jpg output=out
