"""What the task does under `task.animals`: finds each centre, then the pose around it, and scores whole frames."""
