"""What happens around each step and validation."""
