"""Chat templates that misbehave."""

from contextlib import closing

import pytest

from kogen.serve.refusals import ApiError
from kogen.serve.sandbox import Sandbox


@pytest.fixture(scope="module")
def sandbox():
    with closing(Sandbox(time_s=1.0)) as sandbox:
        yield sandbox


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ n.__class__.__mro__ }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("\n{% if %}", "line 2"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ 'a' * n * 10000 }}", "512 MiB"),
        ("{% for _ in range(n) %}{{ 'a' * n }}{% endfor %}", "8,388,608 characters"),
        ("{% for _ in range(n) %}{% for _ in range(n) %}{% endfor %}{% endfor %}", "limit of 1 s"),
    ],
)
def test_a_template_is_stopped_and_the_next_one_runs(sandbox, template, message):
    with pytest.raises(ApiError, match=message):
        sandbox.render(template, {"n": 100_000})
    assert sandbox.render("{{ text | tojson }}\n\n", {"text": "東"}) == '"東"\n'
