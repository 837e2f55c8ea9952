"""DeepSpeed ZeRO with our one-file checkpoints. It uses private names, which is why DeepSpeed is pinned."""

import copy
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from pytorch_lightning.plugins.precision import DeepSpeedPrecision
from pytorch_lightning.strategies import Strategy
from torch import Tensor, nn

from taskzoo.core.checkpoint import ParameterState
from taskzoo.core.optim.optimization import auxiliary_parameters
from taskzoo.core.task import AnyTask
from taskzoo.engine.config.components import Component
from taskzoo.engine.config.settings import Settings
from taskzoo.engine.distributed.cluster import Cluster
from taskzoo.engine.distributed.portable import PortableStrategy, is_elementwise, load_states
from taskzoo.engine.lightning_compat import DeepSpeedWithoutCudaCheck
from taskzoo.engine.plan import Plan
from taskzoo.engine.run import console
from taskzoo.errors import UserError, import_extra

BUCKET_ELEMENTS = 5 * 10**7  # a tenth of the default, which alone would take 2 GB


def import_deepspeed(accelerator: str) -> Any:
    os.environ["DS_ACCELERATOR"] = accelerator
    deepspeed = import_extra("deepspeed", "deepspeed", "strategy=deepspeed")
    console.silence_libraries()
    return deepspeed


class Fragment(NamedTuple):
    """The part of one parameter whose optimizer state this rank keeps, inside a flat partition."""

    in_partition: slice
    in_parameter: slice


class _Precision(DeepSpeedPrecision):
    def convert_input(self, data: Any) -> Any:
        return data

    def backward(self, tensor: Tensor, model: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        # Lightning has divided the loss by the number of accumulated batches; DeepSpeed would do so again.
        super().backward(tensor, model, optimizer, *args, scale_wrt_gas=False, **kwargs)

    def optimizer_step(  # type: ignore[override]
        self, optimizer: Any, model: AnyTask, closure: Any, **kwargs: Any
    ) -> Any:
        result = super().optimizer_step(optimizer, model, closure, **kwargs)
        zero: Any = model.trainer.optimizers[0]
        # DeepSpeed skips a step whose gradients are not finite, and calls that an overflow.
        norm = float("nan") if zero.overflow else zero._global_grad_norm
        model.stepper.gradient_norm = torch.as_tensor(norm or 0.0, dtype=torch.float32, device=model.device)
        return result


class OneFileDeepSpeed(PortableStrategy, DeepSpeedWithoutCudaCheck):
    """`strategy=deepspeed`."""

    save_checkpoint = Strategy.save_checkpoint

    @classmethod
    def check(cls, settings: Settings, cluster: Cluster, precision: str) -> None:
        if precision == "16":
            raise UserError(
                "precision=16 cannot work with strategy=deepspeed, which clips the gradients before it unscales "
                "them. Use precision=bf16, or strategy=ddp_sharded."
            )
        if settings.trainer.gradient_clip_algorithm == "value":
            raise UserError(
                "trainer.gradient_clip_algorithm=value cannot work with strategy=deepspeed, which clips only by "
                "the norm. Use strategy=ddp_sharded."
            )
        if cluster.accelerator == "cuda" and cluster.devices != list(range(len(cluster.devices))):
            raise UserError(
                "strategy=deepspeed cannot pick GPUs by trainer.devices. Set CUDA_VISIBLE_DEVICES instead."
            )
        _check_optimizer(settings.optimizer)
        import_deepspeed(cluster.accelerator)

    @classmethod
    def check_adversarial(cls, settings: Settings) -> None:
        if cls.shards_weights(settings):
            raise UserError(
                "strategy.stage=3 cannot work with an adversarial loss, which needs the discriminator's whole "
                "weights. Use stage 2, or strategy=ddp_sharded."
            )
        if settings.trainer.gradient_clip_val:
            raise UserError(
                "trainer.gradient_clip_val cannot work with an adversarial loss under strategy=deepspeed, which "
                "would clip the model and the discriminator as one. Use strategy=ddp_sharded."
            )

    @classmethod
    def shards_weights(cls, settings: Settings) -> bool:
        return settings.strategy.stage == 3

    @classmethod
    def for_training(
        cls, task: AnyTask, settings: Settings, plan: Plan, cluster: Cluster
    ) -> PortableStrategy:
        stage = settings.strategy.stage or 2
        clip = settings.trainer.gradient_clip_val
        return cls(cluster, stage, plan.precision, clip, plan.batching.per_device, task)

    def __init__(
        self,
        cluster: Cluster,
        stage: int,
        precision: str,
        clip: float | None,
        batch_size: int,
        task: AnyTask,
    ) -> None:
        self.deepspeed = import_deepspeed(cluster.accelerator)
        self.stage = stage
        parameters = [*task.model.parameters(), *(task.adversary.parameters() if task.adversary else ())]
        parameters += auxiliary_parameters(task)
        bucket = min(BUCKET_ELEMENTS, 2 * sum(each.numel() for each in parameters))
        config = {
            "train_micro_batch_size_per_gpu": batch_size,
            "gradient_clipping": clip or 0.0,
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {
                "stage": stage,
                "reduce_bucket_size": bucket,
                "allgather_bucket_size": bucket,
                # Otherwise the EMA of small weights lags one step behind.
                "stage3_param_persistence_threshold": 0,
            },
            # DeepSpeed's own bf16 mode would cast every weight; this is autocast, as under DDP.
            "torch_autocast": {
                "enabled": precision == "bf16",
                "dtype": "bfloat16",
                "lower_precision_safe_modules": [],
            },
        }
        super().__init__(
            config=config,
            parallel_devices=[torch.device(cluster.accelerator, index) for index in cluster.devices],
            cluster_environment=cluster.environment,
            precision_plugin=_Precision("32-true"),
            timeout=cluster.timeout,
        )
        self._shapes = {each: each.shape for each in parameters}  # stage 3 leaves empty shells
        self._hollow_model = _without_weights(task.model) if stage == 3 else None

    def setup_distributed(self) -> None:
        if self.root_device.type == "cpu":  # or DeepSpeed builds a C++ operator that only inference uses
            self.deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        super().setup_distributed()

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        # Past the engine, which would start fetching weights that scoring does not use.
        assert self.lightning_module is not None
        return self.lightning_module.validation_step(*args, **kwargs)

    def _whole(self, tensor: Tensor) -> Tensor:
        if not hasattr(tensor, "ds_id"):
            return tensor.detach().clone()  # a view would drag its whole flat buffer into the file
        with self.deepspeed.zero.GatheredParameters([tensor]):
            return tensor.detach().clone()

    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.lightning_module is not None
        state = self.lightning_module.state_dict(keep_vars=True)
        return {key: self._whole(value).cpu() for key, value in state.items()}

    def whole_copy(self, network: nn.Module) -> nn.Module | None:
        """Return `network` with all its weights, so that ranks may run it unequally often, as tiling does."""
        if self._hollow_model is None:
            return None
        whole = copy.deepcopy(self._hollow_model).to(self.root_device)
        for target, source in zip(whole.parameters(), network.parameters(), strict=True):
            target.data = self._whole(source)
        for buffer, live in zip(whole.buffers(), network.buffers(), strict=True):
            buffer.copy_(live)
        return whole.requires_grad_(False).eval()

    @property
    def _zero(self) -> Any:
        return self.optimizers[0]

    def _partitions(self) -> list[tuple[int, Tensor, list[nn.Parameter]]]:
        """Return each flat partition of this rank, between its group's index and the parameters that it covers."""
        zero = self._zero
        if self.stage < 3:
            return list(zip(itertools.count(), zero.single_partition_of_fp32_groups, zero.bit16_groups))
        flats = zero.fp32_partitioned_groups_flat
        return [
            (zero.sub_group_to_group_id[index], flats[index], zero.fp16_groups[index])
            for index in range(len(flats))
        ]

    def _fragment(self, parameter: Any) -> Fragment:
        if self.stage == 3:
            _, offset, count = self._zero.grad_position[self._zero.get_param_id(parameter)]
            start = count * self.global_rank
            count = max(0, min(count, self._shapes[parameter].numel() - start))  # the last ranks' are padded
        elif (mapping := parameter._hp_mapping) is not None:
            offset = mapping.hp_fragment_address.start
            start = mapping.lp_fragment_address.start
            count = mapping.lp_fragment_address.numel
        else:
            offset = start = count = 0
        return Fragment(slice(offset, offset + count), slice(start, start + count))

    def parameter_groups(self) -> list[list[nn.Parameter]]:
        groups: list[list[nn.Parameter]] = [[] for _ in self._zero.param_groups]
        for group, _, parameters in self._partitions():
            groups[group] += parameters
        return groups

    def gather_states(self) -> dict[nn.Parameter, ParameterState]:
        states: dict[nn.Parameter, ParameterState] = {}
        for _, partition, parameters in self._partitions():
            flat_state = self._zero.optimizer.state.get(partition, {})
            for parameter in parameters if flat_state else ():
                states[parameter] = {
                    key: self._gathered(value, parameter) if is_elementwise(value) else _copied(value)
                    for key, value in flat_state.items()
                }
        return states

    def _gathered(self, flat: Tensor, parameter: nn.Parameter) -> Tensor | None:
        fragment = self._fragment(parameter)
        whole = flat.new_zeros(self._shapes[parameter].numel())
        whole[fragment.in_parameter] = flat[fragment.in_partition]
        dist.all_reduce(whole)
        return whole.view(self._shapes[parameter]).cpu() if self.is_global_zero else None

    def restore_states(self, states: Mapping[nn.Parameter, ParameterState]) -> None:
        if not states:
            return
        # A scalar parameter's state does not show which of its entries are elementwise.
        template = states[max(states, key=lambda parameter: len(self._shapes[parameter]))]
        keys = [key for key, value in template.items() if is_elementwise(value)]
        inner = self._zero.optimizer
        held = [group["params"] for group in inner.param_groups]
        for group in inner.param_groups:  # stage 3 keeps these lists empty between steps
            group["params"] = []
        flat_states = {}
        for index, partition, parameters in self._partitions():
            inner.param_groups[index]["params"].append(partition)
            flat_states[partition] = dict(template) | {key: torch.zeros_like(partition) for key in keys}
            for parameter, key in itertools.product([each for each in parameters if each in states], keys):
                fragment = self._fragment(parameter)
                saved = states[parameter][key].flatten()
                flat_states[partition][key][fragment.in_partition] = saved[fragment.in_parameter]
        load_states(inner, flat_states)
        for group, parameters in zip(inner.param_groups, held, strict=True):
            group["params"] = parameters


def _check_optimizer(optimizer: Component) -> None:
    """DeepSpeed hands the optimizer flat slices, which suits only one that treats each element alone."""
    needs_shapes = getattr(optimizer.factory, "needs_shapes", None)
    if needs_shapes is None:
        if optimizer.target.startswith("torch.optim."):
            needs_shapes = optimizer.is_a(torch.optim.Adafactor) or optimizer.is_a(torch.optim.Muon)
        else:
            needs_shapes = not _steps_alike_on_slices(optimizer)
    if needs_shapes:
        raise UserError(
            f"optimizer={optimizer.name} cannot work with strategy=deepspeed, which flattens the weights. "
            "Use strategy=ddp_sharded. A class that does treat each element alone can say needs_shapes = False."
        )


def _steps_alike_on_slices(optimizer: Component) -> bool:
    # Some optimizers use the shapes only of large matrices, and only after a few steps.
    start, *gradients = torch.randn(9, 256, 256, generator=torch.Generator().manual_seed(0))

    def movement(cut: Callable[[Tensor], Sequence[Tensor]]) -> Tensor:
        weights = [nn.Parameter(each.clone()) for each in cut(start)]
        stepper = optimizer.build(torch.optim.Optimizer, weights)
        for gradient in gradients:
            for weight, part in zip(weights, cut(gradient), strict=True):
                weight.grad = part.clone()
            stepper.step()
        return torch.cat([each.detach().flatten() for each in weights]).sub(start.flatten())

    try:
        whole, sliced = (
            movement(lambda each: [each]),
            movement(lambda each: each.flatten().tensor_split([64])),
        )
    except UserError:
        raise
    except Exception:  # it may refuse a flat weight in any way
        return False
    return bool((whole - sliced).abs().max() <= 1e-3 * whole.abs().max())


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else copy.deepcopy(value)


def _without_weights(model: nn.Module) -> nn.Module:
    hollow = copy.deepcopy(model)
    for parameter in hollow.parameters():
        parameter.data = parameter.data.new_empty(0)
    return hollow
