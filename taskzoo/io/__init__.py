"""File plumbing: images, text, tensor files, folders, the cache, downloads and their limits."""
