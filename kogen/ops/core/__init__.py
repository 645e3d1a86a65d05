"""`Tensor`, and the operators that its own arithmetic makes. Every other operator's DSL function builds on these."""
