"""An operator's definition and its uses are checked where they are written, and show in the schedule."""

import numpy as np
import pytest
from builds import invoke
from custom_operators import difference, fold, mixed, swish

import kogen
import kogen.dsl as kg
from kogen.dsl.tracing import trace
from kogen.ir.knobs import Knobs
from kogen.ir.meaning import Interpreter
from kogen.render.kernel import render_kernel
from kogen.schedule.planner import plan
from kogen.target.loading import load_target


def graph_of(body, last=lambda x: x):
    def forward(tokens, w, c):
        x = kg.layers(lambda x, _: x + body(kg.linear(x, w.a, 16), w), kg.embedding(tokens, w.e, 9, 16), 2)
        return kg.linear(last(x), w.head, 9)

    return trace(forward, None)


def schedule_of(graph):
    return plan(graph, load_target("h200"), "bf16", Knobs())


def named(function):
    function.__name__ = "mine"
    return function


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x, w: kg.elementwise_op("x * x")(named(lambda x: x)), "body of a C[+][+] function that returns"),
        (lambda x, w: kg.elementwise_op(lambda x: x)(x), "meaning is a Python function"),
        (lambda x, w: kg.elementwise_op("return x;")(lambda x: x), "'<lambda>' must be a name in C"),
        (lambda x, w: kg.elementwise_op("return x;")(named(lambda *x: x)), r"cannot have `\*x`"),
        (lambda x, w: kg.elementwise_op("return 1;")(named(lambda: 1)), "at least one input"),
        (lambda x, w: kg.row_op("return 1;")(named(lambda x, column: x)), "already has `column`"),
        (lambda x, w: kg.row_op("return 1;", ["y"])(named(lambda x: x)), "earlier names 'y', but the inputs are x"),
        (lambda x, w: swish(x), "swish: missing a required argument: 'gain'"),
        (lambda x, w: swish(x, 1, slope="steep"), "the setting slope must be a bool"),
        (lambda x, w: swish(x, 1, slope=float("nan")), "finite 32-bit float, not nan"),
        (lambda x, w: swish(x, kg.linear(x, w.b, 8)), r"swish of shapes \[rows, 16\] and \[rows, 8\]"),
        (lambda x, w: fold(x, x, w.scales, width=4), r"pass kg.table\(weight"),
        (lambda x, w: fold(x, x, kg.table(w.scales), width=4), "a table needs its shape"),
        (lambda x, w: fold(x, x, kg.table(w.scales, 3), width=0), "width must be a positive integer"),
        (lambda x, w: difference(kg.heads(x, 8), lag=1), "takes one vector a token"),
        (lambda x, w: difference(kg.table(w.t, 16), lag=1), "at least one tensor"),
    ],
)
def test_a_mistake_is_refused_with_its_line(body, message):
    with pytest.raises(kogen.ModelError, match=rf"test_custom_definitions.py:\d+: .*{message}"):
        graph_of(body)


def test_earlier_tokens_are_kept_only_inside_the_layers():
    with pytest.raises(kogen.ModelError, match="reads earlier tokens, so it belongs inside kg"):
        graph_of(lambda x, w: x, lambda x: difference(x, lag=1))


def test_a_layer_that_never_reads_its_whole_input_is_refused_with_a_way_out():
    def forward(tokens, w, c):
        x = kg.layers(lambda x, _: kg.linear(difference(x, lag=1), w.a, 16), kg.embedding(tokens, w.e, 9, 16), 2)
        return kg.linear(x, w.head, 9)

    with pytest.raises(kogen.ScheduleError, match=r"definitions.py:\d+: .*a norm or a kg.linear of the layer's input"):
        schedule_of(trace(forward, None))


@pytest.mark.parametrize(
    ("meaning", "message"),
    [(lambda x: x[:, :3], r"must return an array of \[4, 16\], not \[4, 3\]"), (lambda x: x.cube(), "AttributeError")],
)
def test_a_faulty_meaning_is_named(meaning, message):
    graph = graph_of(lambda x, w: kg.row_op("return x[column];")(named(meaning))(x))
    with pytest.raises(kogen.ModelError, match=rf"test_custom_definitions.py:\d+: .*mine.*{message}"):
        Interpreter([1, 2, 3, 4], lambda weight: np.ones((weight.rows, weight.columns))).logits(graph)


def test_settings_and_code_are_in_the_schedule():
    def text(code, **settings):
        own = kg.elementwise_op(code)(named(lambda x, *, gain=1.0: x * gain))
        return str(schedule_of(graph_of(lambda x, w: own(x, **settings))))

    assert " gain=1.5" in text("return x * gain;", gain=1.5)
    assert text("return x * gain;") == text("return x * gain;") != text("return x / gain;")


def test_two_operators_of_one_name_keep_their_own_code():
    first, second = (kg.elementwise_op(f"return x * {n}.0f;")(named(lambda x: x)) for n in (17, 19))
    source = render_kernel(schedule_of(graph_of(lambda x, w: first(x) + second(x))), "cuda", "")
    assert source.count("x * 17.0f") == source.count("x * 19.0f") == 1


def test_what_is_kept_counts_in_the_cache_and_in_the_plan(tmp_path):
    assert "state rows append every=1 owner=block_of_column" in str(schedule_of(trace(mixed, None)))
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "arch.py").write_text("from custom_operators import mixed as forward\n")
    result = invoke("plan", tmp_path / "config.json", "--arch", tmp_path / "arch.py", "--target", "mi300x")
    assert result.exit_code == 0 and "difference" in result.stdout


def test_the_lowest_float_can_mask_a_value():
    graph = graph_of(lambda x, w: kg.exp(kg.where(x > 0, x, np.finfo(np.float32).min)))
    assert "-3.4028235e+38f" in render_kernel(schedule_of(graph), "cuda", "")
