"""bf16 training at a bearable speed on a processor without bf16 arithmetic, to score it and not to time it.

bf16 hardware sums exact products in float32 and rounds the sum once. So does a float32 kernel on widened
operands, and it is many times quicker than the kernels that torch falls back to.
"""

from typing import Any

import torch
from pytorch_lightning import Callback
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
PRODUCTS = {aten.convolution, aten.convolution_backward, aten.mm, aten.addmm, aten.bmm, aten.baddbmm}


class WidenedProducts(TorchDispatchMode):
    def __torch_dispatch__(self, operation: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation.overloadpacket not in PRODUCTS or args[0].dtype != torch.bfloat16:
            return operation(*args, **(kwargs or {}))
        result = operation(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **(kwargs or {}))
        return tree_map_only(torch.Tensor, torch.Tensor.bfloat16, result)


class EmulatedBf16(Callback):
    def on_train_start(self, *_: Any) -> None:
        self.mode: Any = WidenedProducts()  # type: ignore[no-untyped-call]
        self.mode.__enter__()  # type: ignore[no-untyped-call]

    def on_train_end(self, *_: Any) -> None:
        self.mode.__exit__(None, None, None)
