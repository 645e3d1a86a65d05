"""`linear`, `grouped_linear` and `split`."""
