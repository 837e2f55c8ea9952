"""The data of `task.animals`: whole frames of several animals, and the crops that the two networks learn from."""
