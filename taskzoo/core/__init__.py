"""What every task and DataModule builds on."""
