"""Digests of what the compiler makes, which show the builds that a change touches."""
