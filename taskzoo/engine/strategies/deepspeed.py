"""DeepSpeed ZeRO with our one-file checkpoints. It uses private names, which is why DeepSpeed is pinned."""

import copy
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from pytorch_lightning.plugins.precision import DeepSpeedPrecision
from pytorch_lightning.strategies import DDPStrategy, DeepSpeedStrategy, Strategy
from torch import Tensor, nn

from taskzoo.engine import console
from taskzoo.engine.cluster import Cluster
from taskzoo.engine.strategies.optimizer_state import is_elementwise, load_state
from taskzoo.errors import import_extra

BUCKET_ELEMENTS = 5 * 10**7  # a tenth of the default, which alone would take 2 GB


def import_deepspeed(accelerator: str) -> Any:
    os.environ["DS_ACCELERATOR"] = accelerator
    deepspeed = import_extra("deepspeed", "deepspeed", "strategy=deepspeed")
    console.silence_libraries()
    return deepspeed


class Fragment(NamedTuple):
    """The part of one parameter whose optimizer state this rank keeps, inside a flat partition."""

    partition: Tensor
    in_partition: slice
    in_parameter: slice


class _Precision(DeepSpeedPrecision):
    def convert_input(self, data: Any) -> Any:
        return data

    def backward(self, tensor: Tensor, model: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        # Lightning has divided the loss by the number of accumulated batches; DeepSpeed would do so again.
        super().backward(tensor, model, optimizer, *args, scale_wrt_gas=False, **kwargs)

    def optimizer_step(  # type: ignore[override]
        self, optimizer: Any, model: Any, closure: Any, **kwargs: Any
    ) -> Any:
        result = super().optimizer_step(optimizer, model, closure, **kwargs)
        zero = model.trainer.optimizers[0]
        # DeepSpeed skips a step whose gradients are not finite, and calls that an overflow.
        norm = float("nan") if zero.overflow else zero._global_grad_norm
        model.gradient_norm = torch.as_tensor(norm or 0.0, dtype=torch.float32, device=model.device)
        return result


class OneFileDeepSpeed(DeepSpeedStrategy):
    save_checkpoint = Strategy.save_checkpoint

    def __init__(
        self,
        cluster: Cluster,
        stage: int,
        precision: str,
        clip: float | None,
        batch_size: int,
        model: nn.Module,
    ) -> None:
        self.deepspeed, self.stage = import_deepspeed(cluster.accelerator), stage
        bucket = min(BUCKET_ELEMENTS, 2 * sum(each.numel() for each in model.parameters()))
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
        self._trained = [(each, each.shape) for each in model.parameters() if each.requires_grad]
        self._hollow_network = _without_weights(model) if stage == 3 else None

    def setup_environment(self) -> None:
        DDPStrategy.setup_environment(self)  # without Lightning's demand for CUDA

    def setup_distributed(self) -> None:
        if self.root_device.type == "cpu":  # or DeepSpeed builds a C++ operator that only inference uses
            self.deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        self.set_world_ranks()
        self._init_deepspeed_distributed()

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

    def gather_network(self, network: nn.Module) -> list[nn.Module]:
        """Under stage 3, return a whole copy: then ranks may run it unequally often, as tiling does."""
        if self._hollow_network is None:
            return []
        whole = copy.deepcopy(self._hollow_network).to(self.root_device)
        for target, source in zip(whole.parameters(), network.parameters(), strict=True):
            target.data = self._whole(source)
        for buffer, live in zip(whole.buffers(), network.buffers(), strict=True):
            buffer.copy_(live)
        return [whole.requires_grad_(False).eval()]

    def _fragment(self, parameter: Any, size: int) -> Fragment | None:
        zero: Any = self.optimizers[0]
        if self.stage == 3:
            group, offset, count = zero.grad_position[zero.get_param_id(parameter)]
            partition, start = zero.fp32_partitioned_groups_flat[group], count * self.global_rank
            count = min(count, size - start)  # the last ranks' slices are padded
        elif (mapping := parameter._hp_mapping) is not None:
            partition, offset = zero.single_partition_of_fp32_groups[0], mapping.hp_fragment_address.start
            start, count = mapping.lp_fragment_address.start, mapping.lp_fragment_address.numel
        else:
            return None
        return (
            Fragment(partition, slice(offset, offset + count), slice(start, start + count))
            if count > 0
            else None
        )

    def _partitions(self) -> list[Tensor]:
        zero: Any = self.optimizers[0]
        return list(
            zero.fp32_partitioned_groups_flat if self.stage == 3 else zero.single_partition_of_fp32_groups
        )

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        inner = optimizer.optimizer
        template = inner.state.get(self._partitions()[0], {})
        states = {}
        for index, (parameter, shape) in enumerate(self._trained if template else ()):
            fragment, state = self._fragment(parameter, shape.numel()), copy.copy(template)
            for key in [key for key, value in template.items() if is_elementwise(value)]:
                whole = template[key].new_zeros(shape.numel())
                if fragment:
                    whole[fragment.in_parameter] = inner.state[fragment.partition][key][fragment.in_partition]
                dist.all_reduce(whole)
                state[key] = whole.view(shape).cpu() if self.is_global_zero else None
            states[index] = state
        group = inner.param_groups[0] | {"params": list(range(len(self._trained)))}
        return {"state": states, "param_groups": [group]}

    def restore_optimizer(self, saved: Mapping[str, Any]) -> None:
        if not saved["state"]:
            return
        template = max(
            saved["state"].values(),
            key=lambda state: max(torch.as_tensor(each).ndim for each in state.values()),
        )
        keys = [key for key, value in template.items() if is_elementwise(value)]
        states = {
            partition: template | {key: torch.zeros_like(partition) for key in keys}
            for partition in self._partitions()
        }
        for index, (parameter, shape) in enumerate(self._trained):
            if (fragment := self._fragment(parameter, shape.numel())) and index in saved["state"]:
                for key in keys:
                    flat = saved["state"][index][key].flatten()
                    states[fragment.partition][key][fragment.in_partition] = flat[fragment.in_parameter]
        zero: Any = self.optimizers[0]
        group = zero.optimizer.param_groups[0]
        held, group["params"] = (
            group["params"],
            self._partitions(),
        )  # stage 3 keeps this list empty between steps
        load_state(zero.optimizer, states)
        zero.optimizer.param_groups[0]["params"] = held


def _without_weights(model: nn.Module) -> nn.Module:
    hollow = copy.deepcopy(model)
    for parameter in hollow.parameters():
        parameter.data = parameter.data.new_empty(0)
    return hollow
