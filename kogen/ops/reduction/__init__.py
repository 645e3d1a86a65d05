"""`row_sum` and `row_max`."""
