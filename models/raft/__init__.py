"""RAFT: Recurrent All-Pairs Field Transforms (Teed and Deng, ECCV 2020)."""

from taskzoo.models.raft.network import RAFT

__all__ = ["RAFT"]
