"""Tools for contributors. They are not part of the package."""
