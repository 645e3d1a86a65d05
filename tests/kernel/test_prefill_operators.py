"""Prefill of operators in combinations that no family has, against their NumPy meaning."""

from builds import save_config
from combinations import on_machines
from engines import sharded

import kogen
import kogen.dsl as kg
from kogen.bench.verify import verify

WIDTH = 24


def attend(h, w, size=16):
    q = kg.heads(kg.linear(h, w.q, 2 * size), size)
    return kg.linear(kg.attention(q, q, q), w.o, WIDTH)


def rotations(h, w, layer):
    q = kg.heads(kg.linear(h, w.q, 32), 16)
    turned = [kg.rope(q, kg.Rope(pairs="adjacent", **more)) for more in ({"last": 4}, {"lag": 1})]
    return kg.linear(kg.attention(*turned, q), w.o, WIDTH)


def groups(h, w, layer):
    """Groups that end amid a tile, with two matrices and a norm's factor, and groups of whole tiles."""
    x = kg.linear(h, w.up, 3 * 40)
    gate, up = (kg.grouped_linear(x, matrix, 3 * 72, 3) for matrix in (w.gate, w.value))
    x = kg.linear(kg.silu(gate) * up * kg.rsqrt(kg.row_sum(h * h)), w.across, 2 * 64)
    return attend(kg.grouped_linear(kg.grouped_linear(x, w.wide, 2 * 128, 2), w.last, 2 * 128, 2), w)


def gathers(h, w, layer):
    x = kg.linear(h, w.up, 37)
    square = kg.sinkhorn(kg.take(x, 25, 3), 3, 1e-6)
    pooled = kg.pool(kg.take(x, 22, 1, span=5, repeat=2), kg.take(x, 22, 15), w.bias, 3, overlap=True)
    wide = kg.take(h, 2200, 8, span=8) * kg.take(x, 2200, repeat=64)  # Warps share its columns.
    return attend(kg.concat(square, pooled, h, kg.linear(wide, w.down, 16)), w)


def sharing(h, w, layer):
    """Two layers read the second of two shared caches, and the last has its own."""
    q = kg.heads(kg.linear(h, w.q, 32), 16)
    if layer in (2, 3):
        return kg.linear(kg.shared_attention(q, "kv"), w.o, WIDTH)
    return kg.linear(kg.attention(q, q, q, shared_as="kv" if layer < 2 else None), w.o, WIDTH)


def no_attention(h, w, layer):
    return kg.linear(kg.silu(kg.linear(h, w.up, 40)), w.down, WIDTH)


@on_machines(["mix", "tp"], [(rotations, 1), (groups, 1), (groups, 2), (gathers, 1), (sharing, 1), (no_attention, 1)])
def test_prefill_gives_their_meaning(tmp_path, machine, mix, tp):
    def forward(tokens, w, c):
        x = kg.embedding(tokens, w.table, 50, WIDTH)
        x = kg.layers(lambda x, n: x + mix(kg.rms_norm(x, None, 1e-6), w[n], n), x, 5 if mix is sharing else 2)
        return kg.linear(x, w.head, 50)

    options = sharded(machine, tp) if tp > 1 else machine
    with kogen.load(save_config(tmp_path / "config.json"), arch=forward, context=64, prefill=True, **options) as engine:
        verdict = verify(engine._model, engine._runner, 40)
    assert verdict.prefill and verdict.passed, verdict
