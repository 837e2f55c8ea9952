"""Reads the reference cases: inputs and outputs of the original implementations."""

import json
import runpy

import numpy as np
import torch


class Case:
    def __init__(self, folder, name):
        self.path = folder / f"{name}.json"
        self.manifest = json.loads(self.path.read_text())
        self.config = self.manifest.get("config")
        self.tolerance = self.manifest.get("tolerance")
        with np.load(self.path.with_suffix(".npz")) as arrays:
            self.arrays = dict(arrays)

    def __getitem__(self, name):
        return torch.from_numpy(self.arrays[name])

    def checkpoint(self):
        """The object that the original's authors save."""
        return runpy.run_path(str(self.path.with_name("weights.py")))["checkpoint"](self.path)

    def save(self, path):
        torch.save(self.checkpoint(), path)
        return path
