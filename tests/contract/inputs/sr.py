import numpy as np
from PIL import Image


def arguments(folder):
    random = np.random.default_rng(0)
    for index, size in enumerate([(9, 14), (9, 14), (20, 7)]):
        Image.fromarray(random.integers(0, 256, (*size, 3), dtype=np.uint8)).save(folder / f"{index}.png")
    return [f"input={folder}"]
