"""Measures `kogen serve` from outside, with a client that needs only the standard library."""
