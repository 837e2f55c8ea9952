"""One LightningModule per workload."""
