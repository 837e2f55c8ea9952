"""Reads SEA-RAFT weights as their authors save and share them, and starts its encoders from ImageNet."""

from collections.abc import Mapping

from torch import Tensor, nn

from taskzoo.core.published import Imported, TypedArgs
from taskzoo.io.tensor_files import WeightsFile, read_weights
from taskzoo.io.tensor_names import renamed
from taskzoo.models.adapters.timm_backbone import pretrained_state
from taskzoo.models.raft.pretrained import CONTEXT_STEM, FEATURE_STEM, absorb_biases, to_torchvision_names
from taskzoo.models.stems import adapt_stems

HUB_FILE = "model.safetensors"
RESNET_WIDTHS = (64, 64, 128, 256)
#: timm's copies of torchvision's weights, which the authors start from, by the encoders' depths.
RESNETS: dict[tuple[int, ...], str] = {(2, 2, 2): "resnet18.tv_in1k", (3, 4, 6): "resnet34.tv_in1k"}

#: From the authors' names to those that Princeton's RAFT has for the same layers, and to ours for the others.
_RENAMES = (
    (r"\.bn3\.", ".downsample.1."),  # one norm, which a file stores under either name or both
    (r"\.bn(\d)\.", r".norm\1."),
    (r"\.final_conv\.", ".conv2."),
    (r"^flow_head\.0\.", "flow_head.conv1."),
    (r"^flow_head\.2\.", "flow_head.conv2."),
    (r"^upsample_weight\.0\.", "upsampler.mask_predictor.convrelu.0."),
    (r"^upsample_weight\.2\.", "upsampler.mask_predictor.conv."),
)


def recognise(file: WeightsFile, args: TypedArgs) -> Imported | None:
    """Return the network of a file, or of a folder from the Hub, if it is a SEA-RAFT."""
    if (file.path / HUB_FILE).is_file():
        file = read_weights(file.path / HUB_FILE)
    state = file.tensors("model", "state_dict")
    if not state.keys() >= {"fnet.conv1.weight", "update_block.refine.0.gamma"}:
        return None
    state = _to_our_names(state)
    absorb_biases(state, instance_normed=())
    channels = state[FEATURE_STEM].shape[1]
    option = (
        "sea_raft_m" if any(key.startswith("feature_encoder.layer1.2.") for key in state) else "sea_raft_s"
    )
    model_args = {"channels": channels, "pretrained": False}
    return Imported(option, model_args, state, {"channels": channels, "wind_conversion": "spherical"})


def adapt(state: Mapping[str, Tensor], channels: int) -> dict[str, Tensor]:
    """Fit the weights to frames of `channels` channels."""
    return adapt_stems(adapt_stems(state, [FEATURE_STEM], channels), [CONTEXT_STEM], channels, frames=2)


def load_imagenet(model: nn.Module, resnet: str, channels: int) -> None:
    """Give both encoders the stem and the first three layers of `resnet`."""
    trunk = pretrained_state(resnet, "model.pretrained")
    used = [key for key in trunk if not key.startswith(("layer4.", "fc."))]
    state = _to_our_names({f"{encoder}.{key}": trunk[key] for encoder in ("fnet", "cnet") for key in used})
    # The context reads two frames. As in the authors' code, the kernels are repeated and not halved.
    state[CONTEXT_STEM] = state[CONTEXT_STEM].repeat(1, 2, 1, 1)
    model.load_state_dict(model.state_dict() | adapt(state, channels))


def _to_our_names(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return to_torchvision_names(renamed(state, _RENAMES))
