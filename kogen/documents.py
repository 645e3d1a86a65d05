"""Moved to `kogen.io.documents`."""

from kogen.io.documents import *  # noqa: F403
