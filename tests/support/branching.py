"""Random layers with independent branches, and random arrangements of their tasks."""

import random

import kogen.dsl as kg
from kogen.schedule import list_scheduling
from kogen.schedule.passes import arrangement

VOCABULARY = 24


def branching(seed, width=None):
    """An architecture whose layer is a random graph of projections, gathers, attention and at most one mixture."""
    width = width or 8 * random.Random(seed).randint(4, 9)

    def forward(tokens, w, c):
        def block(x, layer):
            draw, own = random.Random(seed), w[layer]
            found, unread = [kg.rms_norm(x, None, 1e-6)], []
            kinds = ["linear", *draw.sample(sorted(_BRANCHES), draw.randint(3, 4)), "linear"]
            for number, kind in enumerate(kinds):
                source = draw.choice(found)
                made = _BRANCHES[kind](source, own[number], draw, width)
                unread = [one for one in unread if one is not source] + [made]
                found.append(kg.rms_norm(made, None, 1e-3) if draw.random() < 0.3 else made)
                unread[-1] = found[-1]
            return x + kg.linear(kg.concat(*unread) if len(unread) > 1 else unread[0], own.join, width)

        x = kg.layers(block, kg.embedding(tokens, w.table, VOCABULARY, width), 3)
        return kg.linear(kg.rms_norm(x, None, 1e-6), w.head, VOCABULARY)

    return forward


def _linear(x, w, draw, width):
    return kg.tanh(kg.linear(x, w.matrix, draw.randint(1, 130)))


def _gated(x, w, draw, width):
    size = 16 * draw.randint(1, 5)
    return kg.linear(kg.sigmoid(kg.linear(x, w.gate, size)) * kg.linear(x, w.up, size), w.down, width)


def _sinkhorn(x, w, draw, width):
    return kg.sinkhorn(kg.linear(x, w.square, 16), 3, 1e-6)


def _pool(x, w, draw, width):
    size, every = 8 * draw.randint(1, 4), draw.randint(2, 3)
    pooled = kg.pool(kg.linear(x, w.values, size), kg.linear(x, w.gates, size), w.places, every)
    q, entry = (kg.heads(kg.linear(x, w[n], count * size), size) for n, count in enumerate((2, 1)))
    return kg.latent_attention(q, entry, window=3, summary=kg.heads(pooled, size), every=every)


def _attention(x, w, draw, width):
    return kg.attention(*(kg.heads(kg.linear(x, w[n], count * 8), 8) for n, count in enumerate((4, 2, 2))))


def _experts(x, w, draw, width):
    def expert(e):
        return kg.linear(kg.gelu(kg.linear(x, w.up[e], 32)), w.down[e], width)

    scores = kg.linear(x, w.router, 5)
    return kg.experts(expert, kg.top_k(scores, 2), kg.softmax(scores))


_BRANCHES = {one.__name__[1:]: one for one in (_linear, _gated, _sinkhorn, _pool, _attention, _experts)}


def arrange_at_random(monkeypatch, seed):
    """In place of the search: any order that the dependencies allow, and any range that a task can take."""

    def search(problem, reorders):
        draw, jobs, order = random.Random(seed), problem.jobs, []
        while ready := [n for n, job in enumerate(jobs) if n not in order and job.after.issubset(order)]:
            order.append(draw.choice(ready))
        return list_scheduling.Plan(tuple(order), tuple(draw.randrange(len(job.choices)) for job in jobs))

    monkeypatch.setattr(arrangement, "search", search)
