"""Finds the inner loops of a compiled kernel and counts their cycles. docs/design/costs.md has the method."""
