"""A reader for each format of labels, and what they share. `label_files.py` recognises the format."""
