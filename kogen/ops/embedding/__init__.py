"""`embedding` and `positions`."""
