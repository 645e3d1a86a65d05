"""Moved to `kogen.io.terminal`."""

from kogen.io.terminal import *  # noqa: F403
