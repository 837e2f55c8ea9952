"""A micro-batch's forward and backward passes as one CUDA graph, behind an ordinary differentiable loss.

Everything after the gradients stays outside: accumulation, DDP's hooks, clipping, the optimizer, its schedule and
the EMA. So no rate or decay can be frozen into the graph.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from taskzoo.core.task import AnyTask
from taskzoo.engine.fast import freezing


class Outputs(NamedTuple):
    """What a pass leaves. A graph writes to the same tensors at each replay."""

    loss: Tensor
    gradients: dict[nn.Parameter, Tensor]
    reported_names: list[str]
    reported: Tensor


class Recording:
    """The graph for one phase and one batch shape. Use it under the autocast of training.

    Args:
        task: whose plain step is recorded.
        modules: all that the step may run.
        batch: an example.
        loss_gradient: what the backward pass starts from. Each replay reads it anew.
        stream: where to warm up and capture, which may not be the default stream.
    """

    def __init__(
        self,
        task: AnyTask,
        modules: Sequence[nn.Module],
        batch: Any,
        loss_gradient: Tensor,
        stream: torch.cuda.Stream,
    ) -> None:
        self.task = task
        self.modules = modules
        self.batch = freezing.static_copy(batch, task.device)
        self.loss_gradient = loss_gradient
        self.stream = stream
        self.graph = torch.cuda.CUDAGraph()
        self.outputs: Outputs

    def warm_up(self) -> None:
        """Compile, tune cuDNN, fill caches and allocate cuBLAS's workspaces, which a capture cannot."""
        with self._without_trace() as aliases:
            self._run(aliases)

    def rehearse(self) -> None:
        """Warm up, and refuse a step that cannot be replayed. A failed capture could spoil the CUDA state."""
        with self._without_trace() as aliases:
            unaliased = self._run({each: each for each in aliases}).gradients.keys()
        if names := [name for name, each in self.task.named_parameters() if each in unaliased]:
            raise freezing.Unrecordable(f"{names[0]} is not read from its module, so it would not be trained")
        self.warm_up()  # second, since a block that has just filled a cache is compiled once more
        with self._without_trace() as aliases, freezing.refusing_host_work(self.modules, self.task.device):
            self._run(aliases)

    def capture(self, beside: "Recording | None") -> None:
        pool = None if beside is None else beside.graph.pool()
        with (
            self._without_trace() as aliases,
            # thread_local, since the loader's thread pins memory meanwhile.
            torch.cuda.graph(self.graph, pool=pool, stream=self.stream, capture_error_mode="thread_local"),
        ):
            self.outputs = self._run(aliases)
        # The graph has only addresses, so a mask that a module caches must outlive its replacement.
        self._caches = [
            each for module in self.modules for each in vars(module).values() if isinstance(each, Tensor)
        ]

    def replay(self, batch: Any) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the loss and the reported values. Run the backward pass before the next replay."""
        freezing.refill(self.batch, batch)
        self.graph.replay()
        outputs = self.outputs
        loss: Tensor = _Replayed.apply(self, *outputs.gradients)
        return loss, dict(zip(outputs.reported_names, outputs.reported.clone(), strict=True))

    def _run(self, aliases: dict[nn.Parameter, nn.Parameter]) -> Outputs:
        stepper = self.task.stepper
        torch.clear_autocast_cache()  # the cast of a weight from before would never be repeated
        loss = stepper.loss(self.batch)
        torch.clear_autocast_cache()  # nor may a plain pass take the graph's
        with torch.autocast(loss.device.type, enabled=False):
            found = torch.autograd.grad(loss, list(aliases.values()), self.loss_gradient, allow_unused=True)
            gradients = {
                parameter: _laid_out_as(parameter, gradient)
                for parameter, gradient in zip(aliases, found, strict=True)
                if gradient is not None
            }
            reported = torch.stack([each.float() for each in stepper.reported.values()])
        return Outputs(loss.detach(), gradients, list(stepper.reported), reported)

    @contextmanager
    def _without_trace(self) -> Iterator[dict[nn.Parameter, nn.Parameter]]:
        """For a pass that must not count: it leaves the random state, and buffers such as BatchNorm's, as they were."""
        device = self.task.device
        buffers = {each: each.clone() for module in self.modules for each in module.buffers(recurse=False)}
        self.stream.wait_stream(torch.cuda.current_stream())
        try:
            with (
                torch.random.fork_rng(devices=[device] if device.type == "cuda" else []),
                _aliased(self.modules) as aliases,
                torch.cuda.stream(self.stream),
            ):
                yield aliases
        finally:
            torch.cuda.current_stream().wait_stream(self.stream)
            for buffer, value in buffers.items():
                if not buffer.equal(value):  # a constant may be a view that cannot be written
                    buffer.detach().copy_(value)


class _Replayed(torch.autograd.Function):
    """Ties the loss of the last replay to the parameters."""

    @staticmethod
    def forward(context: Any, recording: Recording, *_parameters: Tensor) -> Tensor:
        # The next replay writes to this tensor too, so autograd refuses a backward pass that comes too late.
        context.save_for_backward(recording.loss_gradient)
        context.gradients = list(recording.outputs.gradients.values())
        return recording.outputs.loss.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (expected,) = context.saved_tensors
        # New tensors: autograd would adopt the graph's own as .grad, and the next replay would overwrite them.
        return None, *torch._foreach_mul(context.gradients, gradients[0] / expected)


def _laid_out_as(parameter: Tensor, gradient: Tensor) -> Tensor:
    """Otherwise autograd would copy it outside the graph, in a launch of its own."""
    is_alike = gradient.stride() == parameter.stride()
    return gradient if is_alike else torch.empty_like(parameter).copy_(gradient)


@contextmanager
def _aliased(modules: Sequence[nn.Module]) -> Iterator[dict[nn.Parameter, nn.Parameter]]:
    """Swap each trained parameter for one that shares its memory.

    DDP keeps the real ones' accumulation nodes alive on the default stream, and a graph may not wait for that.
    """
    places = [
        (module, name, each)
        for module in modules
        for name, each in module._parameters.items()
        if each is not None and each.requires_grad
    ]
    aliases = {each: nn.Parameter(each.detach()) for _, _, each in places}
    for module, name, each in places:
        module._parameters[name] = aliases[each]
    try:
        yield aliases
    finally:
        for module, name, each in places:
            module._parameters[name] = each
