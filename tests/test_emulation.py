"""The emulation behind the demos' bf16 scores rounds as torch's own bf16 kernels do."""

import torch

from benchmarks.emulation import WidenedProducts


def test_widened_products_are_nearer_to_bf16_than_float32_is():
    torch.manual_seed(0)
    image, kernel, matrix = torch.randn(2, 8, 9, 9), torch.randn(16, 8, 3, 3), torch.randn(7, 7)

    def result(mixed):
        with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
            return (torch.conv2d(image, kernel) @ matrix).float()

    native = result(mixed=True)
    with WidenedProducts():
        emulated = result(mixed=True)
    assert (emulated - native).norm() < 0.2 * (result(mixed=False) - native).norm()
