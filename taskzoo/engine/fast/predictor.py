"""Runs a task's `infer` on the chosen fast paths, and in float32 again wherever float16 overflows."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from taskzoo.core.kernels import run_in_dtype
from taskzoo.core.pipeline import HostCopy
from taskzoo.core.protocols import HasKernels, offers
from taskzoo.core.task import AnyTask
from taskzoo.engine.blocks import wrap_blocks
from taskzoo.engine.hardware import DTYPES
from taskzoo.errors import UserError

#: A step's batches, and their predictions.
Step = tuple[Sequence[Any], list[Any]]


class FastPaths(NamedTuple):
    """How `predict` computes, as the values of the keys of these names."""

    precision: str = "32"
    kernels: bool = False
    compile: bool = False

    def as_keys(self) -> dict[str, Any]:
        """A path that is off is left out, as in the journals that were written before it existed."""
        return {key: value for key, value in self._asdict().items() if value}

    def in_words(self) -> str:
        return " ".join(f"{key}={str(value).lower()}" for key, value in self.as_keys().items())

    def for_first_line(self) -> list[str]:
        return [
            f"precision {self.precision}",
            *["fused kernels"] * self.kernels,
            *["compiled"] * self.compile,
        ]


def use_kernels(task: AnyTask, on: bool) -> bool:
    """Switch the network's fused kernels, and say whether it has any."""
    network = task.network
    return offers(network, HasKernels) and network.use_kernels(on)


def on_device(task: AnyTask, batches: Sequence[Any]) -> list[Any]:
    return [task.transfer_batch_to_device(batch, task.device, 0) for batch in batches]


class Predictor:
    """Takes over a task's `run_inference`.

    In float16, a step is checked for overflow only once the next one is launched, so that the device has work while
    the host waits. `checks_at_once` does without that.
    """

    def __init__(self, task: AnyTask, paths: FastPaths, checks_at_once: bool = False) -> None:
        self.task = task
        self.paths = paths
        #: How many batches were computed again in float32.
        self.overflows = 0
        self._may_overflow = paths.precision == "16"
        self._lag = int(self._may_overflow and not checks_at_once)
        self._stance: Literal["force_eager", "default", "eager_on_recompile"] = "force_eager"
        self._sums: list[Tensor] = []  # of what the networks have given for this batch
        self._is_finite: dict[int, HostCopy] = {}  # by the id of each batch of this step
        self._held: deque[tuple[Step, dict[int, HostCopy]]] = deque()
        self._run_in_dtype = task.run_inference
        task.run_inference = self.run  # type: ignore[method-assign]
        task.inference_dtype = DTYPES[paths.precision]
        use_kernels(task, paths.kernels)
        if self._may_overflow:  # a result can hide it, once it is clamped or made an integer
            for network in (task.network, *task.network_set.frozen):
                network.register_forward_hook(lambda _module, _inputs, output: self._note_sums(output))

    def compile_for(self, steps: Sequence[Sequence[Any]], device: torch.device) -> None:
        """Compile the shapes of the first step. Others run uncompiled, or each size of photo would take minutes."""

        def stop(cause: str) -> None:
            raise UserError(f"compile=true cannot work, because {cause}. Mend that, or set compile=false.")

        task = self.task.to(device)
        wrap_blocks(task.network, True, False, stop, device.type, task.network_set.frozen)
        self._stance = "default"
        with torch.no_grad():
            for batch in on_device(task, steps[0] if steps else ()):
                self._run_in_dtype(partial(self._in_stance, task.infer), batch)
        self._stance = "eager_on_recompile"

    def run(self, function: Callable[[Any], Any], batch: Any) -> Any:
        run = partial(self._run_in_dtype, partial(self._in_stance, function), batch)
        if not self._may_overflow:
            return run()
        self._sums.clear()
        try:
            result = run()
        except UserError:  # the task may have found the overflow itself; any other mistake is raised again
            return self._in_float32(function, batch)
        self._note_sums(result)
        if self._sums:
            self._is_finite[id(batch)] = HostCopy(torch.stack(self._sums).isfinite().all())
        return result

    def has_overflowed(self) -> bool:
        return bool(self.overflows) or not all(check.result() for check in self._is_finite.values())

    def checked(self, batches: Sequence[Any], outputs: list[Any]) -> Iterator[Step]:
        """Take the step that has just been run, and yield those whose check is due."""
        self._held.append(((batches, outputs), self._is_finite))
        self._is_finite = {}
        return self.release(keep=self._lag)

    def release(self, keep: int = 0) -> Iterator[Step]:
        """Yield the held steps, whose outputs are replaced in place where they overflowed."""
        while len(self._held) > keep:
            (batches, outputs), is_finite = self._held.popleft()
            for index, batch in enumerate(batches):
                if id(batch) in is_finite and not is_finite[id(batch)].result():
                    outputs[index] = self._in_float32(self.task.infer, batch)
            yield batches, outputs

    def _in_stance(self, function: Callable[[Any], Any], batch: Any) -> Any:
        with torch.compiler.set_stance(self._stance):
            return function(batch)

    @torch.no_grad()
    def _in_float32(self, function: Callable[[Any], Any], batch: Any) -> Any:
        self.overflows += 1
        use_kernels(self.task, False)
        result = run_in_dtype(partial(function, batch), self.task.device, torch.float32)
        use_kernels(self.task, self.paths.kernels)
        return result

    def _note_sums(self, value: Any) -> None:
        """A sum is finite only if all its terms are, and takes one kernel."""

        def note(tensor: Tensor) -> None:
            if tensor.is_floating_point() and tensor.device == self.task.device:
                self._sums.append(tensor.detach().sum(dtype=torch.float32))

        apply_to_collection(value, Tensor, note, allow_frozen=True)
