"""Plain networks: no Lightning, no Hydra."""
