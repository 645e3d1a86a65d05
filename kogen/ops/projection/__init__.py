"""The task of a matrix-vector product and of all that is fused with it. Without matrices it is a map."""
