"""`recalled`."""
