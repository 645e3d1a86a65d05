"""`elementwise_op`, `row_op` and `table`, with which a model's own file defines operators."""
