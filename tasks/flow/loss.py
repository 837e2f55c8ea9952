"""What flow is trained on: the distance from the truth or, without labels, how well it explains the frames."""

from dataclasses import dataclass

import torch
from torch import Tensor

from taskzoo.datamodules.flow.batch import UNSUPERVISED, FlowBatch
from taskzoo.errors import UserError
from taskzoo.losses.flow import (
    DISTANCES,
    Distance,
    decayed_sum,
    l1,
    mixture_loss,
    multiscale_loss,
    sequence_loss,
)
from taskzoo.losses.unsupervised_flow import VISIBILITIES, Census, smoothness
from taskzoo.models.flow_output import FlowOutput

#: The losses that train a model's mixtures, if it has any.
WITH_MIXTURES = ("auto", "mixture")
#: The names of the terms, which a user's own losses may not have.
TERMS = frozenset({"sequence", "multiscale", "mixture", "final", "census", "smoothness"})
UNSUPERVISED_FIELDS = ("smoothness", "smoothness_order", "visibility", "visibility_from")


@dataclass(frozen=True)
class FlowLoss:
    """Turns a model's output into named terms. The fields are the arguments of `OpticalFlow`."""

    loss: str
    gamma: float
    max_flow: float | None
    smoothness: float
    smoothness_order: int
    visibility: str
    visibility_from: int

    @property
    def is_unsupervised(self) -> bool:
        return self.loss == UNSUPERVISED

    @property
    def distance(self) -> Distance:
        return DISTANCES.get(self.loss, l1)

    def idle_arguments(self, has_stages: bool) -> dict[str, str]:
        """Return the fields that this loss does not read, each with the cause and the fix."""
        idle = {} if has_stages else {"gamma": "The model has no full-size stages to weigh. Leave it out."}
        if not self.is_unsupervised:
            cause = "It is for task.loss=unsupervised. Set that, or leave it out."
            return idle | dict.fromkeys(UNSUPERVISED_FIELDS, cause)
        idle["max_flow"] = "task.loss=unsupervised reads no true flow. Leave it out."
        if self.visibility == "all":
            idle["visibility_from"] = "task.visibility=all counts every pixel at every step. Leave it out."
        if not self.smoothness:
            idle["smoothness_order"] = "task.smoothness is 0. Raise that, or leave it out."
        return idle

    def supervised(self, output: FlowOutput, batch: FlowBatch) -> dict[str, Tensor]:
        truth = (batch.flow, batch.valid)
        if output.mixtures and self.loss in WITH_MIXTURES:
            return {
                "mixture": mixture_loss(output.stages, output.mixtures, *truth, self.gamma, self.max_flow)
            }
        if self.loss == "mixture":
            raise UserError(
                "task.loss=mixture needs a model that predicts its own error, such as model=sea_raft_s. "
                "Choose one, or another loss."
            )
        if output.pyramid_stride is None:
            return {
                "sequence": sequence_loss(output.stages, *truth, self.distance, self.gamma, self.max_flow)
            }
        finest_first = output.stages[::-1]
        return {"multiscale": multiscale_loss(finest_first, *truth, self.distance, output.pyramid_stride)}

    def unsupervised(self, output: FlowOutput, batch: FlowBatch, finds_hidden: bool) -> dict[str, Tensor]:
        """`output` is for the frames of `both_ways`. Of a pyramid, only the final flow is read."""
        first, second = both_ways(*plain_frames(batch))
        observed = observed_pixels(batch).repeat(2, 1, 1)[:, None]
        visibility = VISIBILITIES[self.visibility if finds_hidden else "all"]
        census = Census(first, second)
        mismatches = []
        roughnesses = []
        for stage in output.stages if output.pyramid_stride is None else [output.flow]:
            flow = stage.float()
            visible = visibility(flow.detach(), flow.detach().roll(len(batch.first), 0))
            mismatches.append(census(flow, visible * observed))
            roughnesses.append(smoothness(flow, first, self.smoothness_order))
        return {
            "census": decayed_sum(mismatches, self.gamma),
            "smoothness": self.smoothness * decayed_sum(roughnesses, self.gamma),
        }

    def of_final_flow(self, flow: Tensor, batch: FlowBatch) -> dict[str, Tensor]:
        """The terms for validation. Stages or a backward flow would take further passes."""
        if not self.is_unsupervised:
            return {
                "final": sequence_loss([flow], batch.flow, batch.valid, self.distance, max_flow=self.max_flow)
            }
        return {
            "census": Census(batch.first, batch.second)(flow, observed_pixels(batch)[:, None]),
            "smoothness": self.smoothness * smoothness(flow, batch.first, self.smoothness_order),
        }


def both_ways(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Return a batch of twice the size, whose second half runs backwards in time."""
    return torch.cat([first, second]), torch.cat([second, first])


def plain_frames(batch: FlowBatch) -> tuple[Tensor, ...]:
    return (batch.first, batch.second) if batch.plain is None else batch.plain.unbind(1)


def observed_pixels(batch: FlowBatch) -> Tensor:
    return torch.ones_like(batch.valid) if batch.observed is None else batch.observed
