"""torchmetrics objects."""
