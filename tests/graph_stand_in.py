"""A stand-in for CUDA graphs on a CPU: a replay repeats the recorded operations on the same memory.

It runs no other Python, so it shows stale inputs, overwritten outputs, frozen branches and reads by the host. It
knows nothing of streams or of CUDA's allocator.

cli.run("train", "compile=graphs", ..., patch=INSTALL)
install(monkeypatch.setattr)  # within one test
"""

from contextlib import ExitStack, nullcontext
from functools import partial
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from taskzoo.engine.fast import freezing, graph, recording

INSTALL = "import tests.graph_stand_in\ntests.graph_stand_in.install()\n"
#: The host needs their result, or its shape.
WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "unique_dim"}
#: torch's own words.
WAITED = "called a synchronizing CUDA operation"


class Watching(TorchDispatchMode):
    """Raises where the host would wait for a GPU."""

    @classmethod
    def ignore_compile_internals(cls):
        return True  # or Dynamo would leave blocks uncompiled while this is active

    def __torch_dispatch__(self, operation, _types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        is_masking = name == "index" and any(
            each is not None and each.dtype == torch.bool for each in args[1]
        )
        if name in WAITING or is_masking:
            raise RuntimeError(WAITED)
        return operation(*args, **(kwargs or {}))


class Graph(Watching):
    #: In this process.
    replays = 0

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(operation, types, args, kwargs)
        if not operation.is_view and torch.Tag.inplace_view not in operation.tags:
            self.operations.append(
                (operation, *tree_map_only(Tensor, _same_memory, (args, kwargs or {}, result)))
            )
        return result

    def pool(self):
        return None

    def replay(self):
        Graph.replays += 1
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for operation, args, kwargs, result in self.operations:
                for kept, new in zip(
                    tree_leaves(result), tree_leaves(operation(*args, **kwargs)), strict=True
                ):
                    if isinstance(kept, Tensor) and kept.data_ptr() != new.data_ptr():
                        kept.copy_(new)


def _same_memory(tensor):
    """As a graph's, its writes are hidden from autograd, and it does not follow a parameter that is moved."""
    return tensor.data


class SyncDebugMode(ExitStack):
    def set(self, mode):
        self.close()
        if mode == "error":
            self.enter_context(Watching())
            for name in ("tolist", "numpy"):  # on a CPU, these reach no operation
                self.enter_context(mock.patch.object(Tensor, name, side_effect=RuntimeError(WAITED)))


def install(set_attribute=setattr, backend=None):
    """Let `compile=graphs` run on the CPU.

    Inductor's kernels would bypass the recording, so blocks stay as they are, or are compiled by this `backend`.
    """
    stand_ins = {
        "CUDAGraph": Graph,
        "graph": lambda recorded, **_: recorded,
        "stream": lambda _: nullcontext(),
        "Stream": mock.Mock,
        "current_stream": mock.Mock,
        "get_sync_debug_mode": lambda: 0,
        "set_sync_debug_mode": SyncDebugMode().set,
    }
    # Only the engine's own modules get them, since Dynamo and Lightning take torch.cuda at its word.
    seen_by_the_engine = _Overlaid(torch, cuda=_Overlaid(torch.cuda, **stand_ins))
    for module in (recording, graph, freezing):
        set_attribute(module, "torch", seen_by_the_engine)
    set_attribute(recording, "has_cuda_graphs", lambda _: True)
    set_attribute(torch, "compile", partial(_compiled, torch.compile, backend))


def _compiled(compile_with, backend, function, **_):
    return compile_with(function, backend=backend, dynamic=False) if backend else function


class _Overlaid:
    def __init__(self, module, **replaced):
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name):
        return getattr(self._module, name)
