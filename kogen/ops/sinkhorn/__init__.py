"""`sinkhorn`."""
