"""SEA-RAFT (Wang, Lipson and Deng, ECCV 2024)."""

from taskzoo.models.sea_raft.network import SEARAFT

__all__ = ["SEARAFT"]
