"""A mistake with lanes is reported at its author's line."""

import re

import pytest
from schedules import at_its_line

import kogen
import kogen.dsl as kg
from kogen.dsl.tracing import trace
from kogen.schedule.passes.sharding import shard


def shard_model(block=lambda x, w, lanes, old: x, head=lambda x, w, lanes: kg.linear(lanes.sum(x), w.head, 9)):
    """`block` is layer 1. `old` has tensors of layer 0."""

    def forward(tokens, w, c):
        lanes, old = kg.Lanes(2), {}

        def first(x):
            q = kg.heads(kg.linear(x, lanes.own(w.q), 12), 4)
            old.update(input=x, attention=kg.attention(q, q, q), unused=x * 2)
            old["output"] = kg.linear(old["attention"], lanes.own(w.o), 12)
            old["sum"] = lanes.sum(old["output"])
            old["result"] = x + old["sum"]
            return old["result"]

        x = kg.embedding(tokens, w.table, 9, 12)
        return head(kg.layers(lambda x, i: block(x, w, lanes, old) if i else first(x), x, 2), w, lanes)

    return shard(trace(forward, None), 2)


MISTAKES = [
    (lambda x, w, lanes, old: kg.Lanes(1), "from 2 to 8 lanes, not 1"),
    (lambda x, w, lanes, old: kg.Lanes(9), "from 2 to 8 lanes, not 9"),
    (lambda x, w, lanes, old: kg.Lanes(2.0), "positive integer"),
    (lambda x, w, lanes, old: kg.Lanes(4), "already has 2 lanes"),
    (lambda x, w, lanes, old: lanes.own(x), "expected a weight"),
    (lambda x, w, lanes, old: kg.tied(lanes.own(w.a), w.b), "tie the weights first"),
    (lambda x, w, lanes, old: lanes.sum(w.a), "takes a tensor"),
    (lambda x, w, lanes, old: lanes.sum(kg.row_sum(x)), r"one vector a token, not \[rows, 1\]"),
    (lambda x, w, lanes, old: lanes.concat(kg.heads(x, 4)), r"one vector a token, not \[rows, 3, 4\]"),
    (lambda x, w, lanes, old: x + lanes.sum(old["input"]), "layer 0 can be summed later only if"),
    (lambda x, w, lanes, old: x + lanes.sum(old["result"]), "layer 0 can be summed later only if"),
    (lambda x, w, lanes, old: x + lanes.sum(old["attention"]), "layer 0 can be summed later only if"),
    (lambda x, w, lanes, old: x + lanes.sum(old["unused"]), "layer 0 can be summed later only if"),
    (lambda x, w, lanes, old: x + lanes.sum(old["output"] + x), "layer 0 can be summed later only if"),
    (lambda x, w, lanes, old: x + lanes.sum_of_others(x * 2, delay=1), "layer 0 has no such sum with a delay"),
    (lambda x, w, lanes, old: x + lanes.sum_of_others(x * 2, delay=-1), "delay must be"),
    (lambda x, w, lanes, old: lanes.sum(old["output"]), "ignores the tensor"),
    (lambda x, w, lanes, old: x + kg.linear(lanes.concat(x), lanes.own(w.a), 12), "the result of `concat` may feed"),
    (lambda x, w, lanes, old: x * kg.row_max(lanes.concat(x)), "the result of `concat` may feed"),
    (lambda x, w, lanes, old: x + lanes.concat(kg.linear(x, w.a, 6)), "the result of `concat` may feed"),
]


@pytest.mark.parametrize(("block", "message"), MISTAKES, ids=[message for _, message in MISTAKES])
def test_the_error_points_at_the_line(block, message):
    with at_its_line(block, message, kogen.ModelError):
        shard_model(block)


def test_lanes_must_agree_on_the_logits():
    for head in (
        lambda x, w, lanes: kg.linear(x, w.head, 9),
        lambda x, w, lanes: kg.linear(lanes.sum_of_others(x), w.head, 9),
        lambda x, w, lanes: kg.linear(lanes.sum(x), lanes.own(w.head), 9),
    ):
        with at_its_line(head, "each lane has its own logits", kogen.ModelError):
            shard_model(head=head)


def test_only_a_sum_reaches_back_to_another_layer():
    graph = shard_model(lambda x, w, lanes, old: x + lanes.sum_of_others(old["output"]))
    [(port, sent)] = graph.layers[0].sent
    [late] = [node.message for node in graph.layers[1].nodes if node.message]
    assert (late.port, late.source, late.delay, graph.layers[1].sent) == (port, sent, 1, ())
    for name in ("output", "sum"):
        with pytest.raises(kogen.ModelError, match="value of another layer"):
            shard_model(lambda x, w, lanes, old, name=name: x + old[name])


def test_lanes_need_a_model():
    with pytest.raises(kogen.ModelError, match=f"^{re.escape(__file__)}:.*inside the model's forward"):
        kg.Lanes(2)
