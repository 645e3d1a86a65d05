"""The comparison of machine code passes over names and comments, and sees all else."""

import pytest

from tools.digests.machine_code import same_machine_code
from tools.digests.outputs import render_all


@pytest.mark.parametrize("name", ["support-h200", "support-mi300x"])
def test_only_names_and_comments_may_differ(name):
    output = render_all(name)[0]
    source, architecture = output.parts["source"], output.architecture
    assert "scramble" in source and "launch.rows" in source
    assert same_machine_code(source, "// A comment.\n" + source.replace("scramble", "mix_bits"), architecture)
    assert not same_machine_code(source, source.replace("launch.rows", "launch.columns"), architecture)
