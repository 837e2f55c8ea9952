"""Reads PWC-Net weights as WindFlow, NVlabs and sniklaus save them."""

import re
from collections.abc import Mapping

from torch import Tensor

from taskzoo.core.published import Imported, TypedArgs
from taskzoo.io.tensor_files import WeightsFile
from taskzoo.models.pwcnet.layers import LEVELS

STEM = "pyramid.0.0.weight"
#: sniklaus's words for 1 to 6.
NUMBERS = ("One", "Two", "Thr", "Fou", "Fiv", "Six")


def recognise(file: WeightsFile, args: TypedArgs) -> Imported | None:
    """Return the file's network if it is a PWC-Net."""
    state = file.tensors("model", "state_dict")
    if state.keys() >= {"conv1aa.0.weight", "dc_conv7.weight"}:
        # deconv2 is stored, but no code calls it.
        used = {key: tensor for key, tensor in state.items() if not key.startswith("deconv2.")}
        state = with_layer_names(used, _nvlabs_names())
        # WindFlow's files differ from NVlabs' only in reading grey frames.
        arithmetic = "windflow" if state[STEM].shape[1] == 1 else "nvlabs"
    elif state.keys() & {"moduleExtractor.moduleOne.0.weight", "netExtractor.netOne.0.weight"}:
        state = with_layer_names(
            {re.sub(r"\bmodule", "net", key): each for key, each in state.items()}, _sniklaus_names()
        )
        arithmetic = "sniklaus"
    else:
        return None
    state[STEM] = state[STEM].flip(1)  # the authors' frames are BGR
    return imported("pwcnet", {"channels": state[STEM].shape[1], "arithmetic": arithmetic}, state)


def imported(option: str, model_args: dict[str, object], state: dict[str, Tensor]) -> Imported:
    """Describe weights, which bring WindFlow's conversion of winds if they bring its arithmetic."""
    conversion = "windflow" if model_args["arithmetic"] == "windflow" else "spherical"
    return Imported(
        option, model_args, state, {"channels": model_args["channels"], "wind_conversion": conversion}
    )


def with_layer_names(state: Mapping[str, Tensor], layers: Mapping[str, str]) -> dict[str, Tensor]:
    """Give each layer its name in `layers`. Other tensors keep theirs, for the loader to report."""
    parts = {key: key.rpartition(".") for key in state}
    return {layers.get(layer, layer) + dot + kind: state[key] for key, (layer, dot, kind) in parts.items()}


def authors_names(pyramid_suffixes: tuple[str, ...], flow_layer: str) -> dict[str, str]:
    """Map the layers that the authors of PWC-Net and MaskFlowNet name alike to ours."""
    names = {f"dc_conv{index + 1}.0": f"context.dilated.{index}" for index in range(6)}
    names["dc_conv7"] = "context.flow"
    for level in range(1, 7):
        for index, suffix in enumerate(pyramid_suffixes):
            names[f"conv{level}{suffix}.0"] = f"pyramid.{level - 1}.{index}"
    for level in LEVELS:
        names |= {f"conv{level}_{index}.0": f"estimators.{level}.dense.{index}" for index in range(5)}
        names[f"{flow_layer}{level}"] = f"estimators.{level}.flow"
    return names


def _nvlabs_names() -> dict[str, str]:
    names = authors_names(("a", "aa", "b"), "predict_flow")
    names |= {"conv6aa.0": "pyramid.5.0", "conv6a.0": "pyramid.5.1"}  # here they run in the other order
    for level in LEVELS[1:]:
        names[f"deconv{level + 1}"] = f"flow_doublers.{level}"
        names[f"upfeat{level + 1}"] = f"feature_doublers.{level}"
    return names


def _sniklaus_names() -> dict[str, str]:
    names = {f"netRefiner.netMain.{2 * index}": f"context.dilated.{index}" for index in range(6)}
    names["netRefiner.netMain.12"] = "context.flow"
    for level, word in enumerate(NUMBERS, 1):
        names |= {f"netExtractor.net{word}.{2 * index}": f"pyramid.{level - 1}.{index}" for index in range(3)}
        for index, layer in enumerate(NUMBERS[:5]):
            names[f"net{word}.net{layer}.0"] = f"estimators.{level}.dense.{index}"
        names[f"net{word}.netSix.0"] = f"estimators.{level}.flow"
        names[f"net{word}.netUpflow"] = f"flow_doublers.{level}"
        names[f"net{word}.netUpfeat"] = f"feature_doublers.{level}"
    return names
