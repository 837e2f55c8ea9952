"""What the tasks that learn from image pairs share: finding, reading and cropping them, and making damage."""
