"""Packs are files that hold many samples: WebDataset shards, parquet and LMDB. Their members read like files."""

from taskzoo.io.packs.fields import caption_of, class_of
from taskzoo.io.packs.listing import list_members
from taskzoo.io.packs.member import Member

__all__ = ["Member", "caption_of", "class_of", "list_members"]
