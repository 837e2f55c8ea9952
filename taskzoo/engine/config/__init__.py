"""From a command line to a checked, plain config."""
