"""Moved to `kogen.io.text_files`."""

from kogen.io.text_files import *  # noqa: F403
