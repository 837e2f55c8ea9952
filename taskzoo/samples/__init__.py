"""Sample folders for the guides, laid out as a user's own data would be.

Each module here is one sample. Its docstring says what it holds, and `write(folder)` fills an empty folder.
"""
