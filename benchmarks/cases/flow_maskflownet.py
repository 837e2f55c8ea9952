"""MaskFlowNet beside a plain loop of the same network."""

from functools import partial

from benchmarks import flow_cases
from benchmarks.case import Case
from benchmarks.plain_flow import PlainMaskFlowNet
from taskzoo.models.maskflownet import MaskFlowNet


def make_case(tiny: bool) -> Case:
    return flow_cases.make_case(
        "MaskFlowNet", MaskFlowNet, partial(flow_cases.pyramid_peer, PlainMaskFlowNet), tiny
    )
