"""Maps that say where a predicted flow can be trusted. Each is N x 1 x H x W."""

from torch import Tensor

from taskzoo.errors import UserError
from taskzoo.losses.unsupervised_flow import is_consistent
from taskzoo.models.flow_output import FlowOutput
from taskzoo.models.warping import share_inside
from taskzoo.tasks.flow.loss import WITH_MIXTURES


def occlusion(forward: Tensor, backward: Tensor) -> Tensor:
    """Return where a pixel of the first frame leaves the second, or the backward flow does not lead back to it."""
    return ~is_consistent(forward.float(), backward.float()) | (share_inside(forward) < 0.5)


def uncertainty(model: object, output: FlowOutput, loss: str) -> Tensor:
    """Return the model's own map, unless it has none or `loss` has not trained it."""
    name = type(model).__name__
    if "uncertainty" not in output.extras:
        raise UserError(
            f"task.confidence: {name} does not predict its uncertainty, as SEA-RAFT does. "
            "Any model gives task.confidence=[occlusion]."
        )
    if output.mixtures and loss not in WITH_MIXTURES:
        raise UserError(
            f"task.confidence: task.loss={loss} does not train {name}'s uncertainty, so it would mean nothing. "
            "Train with task.loss=mixture, or use task.confidence=[occlusion]."
        )
    return output.extras["uncertainty"]
