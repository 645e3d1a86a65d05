"""`take` and `concat`."""
