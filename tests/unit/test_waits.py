"""The bounded wait is written once."""

import re

import pytest

from kogen.resources import TEMPLATES

# The forms that a wait takes: a loop with a condition, or with nothing, and no step of its own.
OPEN_LOOP = re.compile(r"\bwhile *\(|\bdo\b *\{|\bfor *\([^;\n]*;[^;\n]+; *\)|\bfor *\(;;\)|\bgoto\b")


def code_of(file):
    return re.sub(r"//.*|\{#[\s\S]*?#\}", "", file.read_text())


def test_only_the_core_spends_a_timeout():
    users = {str(file.relative_to(TEMPLATES)) for file in TEMPLATES.rglob("*.j2") if ".expired(" in code_of(file)}
    assert users == {"core/wait.j2"}


def test_no_operator_or_encoding_writes_a_wait():
    files = [file for folder in ("ops", "encodings") for file in (TEMPLATES / folder).rglob("*.j2")]
    assert any("wait_while(" in code_of(file) for file in files)
    assert not [str(file.relative_to(TEMPLATES)) for file in files if OPEN_LOOP.search(code_of(file))]


@pytest.mark.parametrize("loop", ["while (!ready()) {}", "do { x = poll(); }", "for (Timeout t; late(t);) {}"])
def test_a_wait_by_hand_would_be_found(loop):
    assert OPEN_LOOP.search(loop)
