"""`rope` and `Rope`."""
