"""A mistake in a model is reported at its author's line."""

import pytest
from schedules import at_its_line

import kogen
import kogen.dsl as kg
from kogen.dsl.tracing import trace
from kogen.ir.knobs import Knobs
from kogen.models.source import open_model
from kogen.schedule.planner import plan
from kogen.target.loading import load_target


def compile_block(block):
    """A Python exception is placed in the file of `forward`, so that must be this one."""

    def forward(tokens, w, c):
        return kg.linear(kg.layers(lambda x, i: block(x, w), kg.embedding(tokens, w.e, 9, 12), 2), w.head, 9)

    return plan(trace(forward, None), load_target("h200"), "bf16", Knobs())


def attend(q):
    return kg.attention(q, q, q)


MISTAKES = [
    (lambda x, w: x + kg.linear(x, w.a, 8), r"add of shapes \[rows, 12\] and \[rows, 8\]"),
    (lambda x, w: kg.heads(x, 5), "12 is not a whole number of heads of 5"),
    (lambda x, w: kg.rope(x, kg.Rope()), "call kg.heads first"),
    (lambda x, w: kg.rope(kg.heads(x, 3), kg.Rope()), "even head size"),
    (lambda x, w: kg.rope(kg.heads(x, 4), kg.Rope(scaling="yarn")), "original_context"),
    (lambda x, w: kg.attention(kg.heads(x, 4), kg.heads(x, 6), kg.heads(x, 6)), "head sizes must be equal"),
    (lambda x, w: kg.attention(*[kg.heads(x, 4)] * 3, window=0), "window must be a positive integer"),
    (lambda x, w: kg.linear(kg.heads(x, 4), w.a, 12), "kg.join_heads join heads"),
    (lambda x, w: kg.linear(x, "a.weight", 12), "expected a weight"),
    (lambda x, w: kg.linear(x, w.a, 12.0), "width must be a positive integer"),
    (lambda x, w: kg.split(x, 6, 6), "split takes the result of kg.linear"),
    (lambda x, w: x if x > 0 else -x, "kg.where"),
    (lambda x, w: x * float("inf"), "finite"),
    (lambda x, w: kg.row_sum(x) * w.a, "length is unknown"),
    (lambda x, w: [x for _ in w.layers], "no known count"),
    (lambda x, w: kg.layers(lambda y, i: y, x, 2), "exactly once"),
    (lambda x, w: x.softmax(), "AttributeError"),
    (lambda x, w: x * 2, "at least one kg.linear"),
    (lambda x, w: kg.embedding(kg.positions(), w.p, 5, 12), "ignores the tensor"),
    (lambda x, w: x + kg.linear(kg.embedding(kg.positions(), w.p, 5, 12), w.a, 12), "must depend on the layer's input"),
]


@pytest.mark.parametrize(("block", "message"), MISTAKES, ids=[message for _, message in MISTAKES])
def test_the_error_points_at_the_line(block, message):
    with at_its_line(block, message):
        compile_block(block)


def test_a_value_cannot_pass_between_layers_behind_the_residual():
    seen = []

    def block(x, w):
        seen.append(x)
        return kg.linear(x + seen[0], w.a, 12)

    with pytest.raises(kogen.ModelError, match="value of another layer"):
        compile_block(block)


def test_a_layer_may_end_in_attention():
    schedule = compile_block(lambda x, w: attend(kg.heads(kg.linear(x, w.a, 12), 4)))
    assert [task.name for task in schedule.routines[1].tasks] == ["a", "attention", "map"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = 1\n", "must define forward"),
        ("\ndef forward(:\n", r"arch.py:2: SyntaxError"),
        ("\n\nimport absent\n", r"arch.py:3: ModuleNotFoundError"),
        ("def forward(t, w, c):\n    return c.hiden_size\n", r"arch.py:2 reads this key.*did you mean hidden_size"),
        ("def forward(t, w, c):\n    return None\n", r"arch.py:1: forward must return the logits"),
    ],
)
def test_a_faulty_architecture_file(tmp_path, text, message):
    (tmp_path / "arch.py").write_text(text)
    with pytest.raises(kogen.KogenError, match=message):
        open_model("qwen3-0.6b", tmp_path / "arch.py", weights=False)
