"""Where curves and pictures go, as Lightning loggers."""
