"""What a run shows and leaves behind: its folder, its numbers and its messages."""
