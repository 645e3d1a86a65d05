"""These tests use no compiler and no torch, and this file fails those that try."""

import sys
from pathlib import Path

import pytest

from kogen.toolchain import hiprtc, host, nvrtc


def pytest_configure(config):
    """Other folders need torch, so it is hidden only when this folder runs alone, as it does in `make test`."""
    here = Path(__file__).resolve().parent
    if all(Path(argument).resolve().is_relative_to(here) for argument in config.args):
        sys.modules.update(torch=None, transformers=None)


@pytest.fixture(scope="module", autouse=True)
def _no_compiler():
    with pytest.MonkeyPatch.context() as patch:
        for compiler in (hiprtc, host, nvrtc):
            patch.setattr(compiler, "cached", lambda *_: pytest.fail("a test that compiles belongs in tests/kernel"))
        yield
