"""PWC-Net beside a plain loop of the same network."""

from functools import partial

from benchmarks import flow_cases
from benchmarks.case import Case
from benchmarks.plain_flow import PlainPWCNet
from taskzoo.models.pwcnet import PWCNet


def make_case(tiny: bool) -> Case:
    return flow_cases.make_case("PWC-Net", PWCNet, partial(flow_cases.pyramid_peer, PlainPWCNet), tiny)
