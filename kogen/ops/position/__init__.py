"""`position`."""
