"""SEA-RAFT S beside a plain loop of the same network."""

from benchmarks import flow_cases
from benchmarks.case import Case
from taskzoo.models.sea_raft import SEARAFT


def make_case(tiny: bool) -> Case:
    return flow_cases.make_case("SEA-RAFT S", SEARAFT, flow_cases.sea_raft_peer, tiny)
