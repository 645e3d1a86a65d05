"""The indexer's choice of compressed KV, when several blocks share the scoring."""

import json

import numpy as np
from combinations import on_machines

import kogen
import kogen.dsl as kg
from kogen.bench.trace import trace
from kogen.bench.verify import verify

WIDTH, CHOSEN = 32, 70


def selecting(tokens, w, c):
    def block(x, index):
        q, key = (kg.heads(kg.linear(x, w[name], width), 8) for name, width in (("q", 24), ("key", 8)))
        chosen = kg.select(q, kg.linear(x, w.weights, 3) * c.gain, key, 1, CHOSEN)
        return x + kg.linear(kg.latent_attention(q, key, window=2, summary=key, every=1, chosen=chosen), w.out, WIDTH)

    return kg.linear(kg.layers(block, kg.embedding(tokens, w.table, c.tokens, WIDTH), c.layers), w.head, c.tokens)


def load(tmp_path, machine, knobs, prefill=None, **config):
    (tmp_path / "selecting.json").write_text(json.dumps({"gain": 1.0, "tokens": 400, "layers": 1} | config))
    options = {"knobs": {"warps": 4, **knobs}, "context": 800, "prefill": prefill}
    return kogen.load(tmp_path / "selecting.json", arch=selecting, **options, **machine)


def lists(engine, ids):
    return trace(engine._model.graph, engine._runner, ids).taken[0].numbers


@on_machines(["knobs"], [({"rows": 8, "blocks": 4},), ({"rows": 7, "blocks": 2},), ({"rows": 16, "blocks": 4},)])
def test_scorers_together_choose_the_best(tmp_path, machine, knobs):
    with load(tmp_path, machine, knobs) as engine:
        verdict = verify(engine._model, engine._runner, 540)
    assert verdict.passed, verdict


@on_machines(["config"], [({"gain": 0.0},), ({"tokens": 5},)], quick=[("h200", {"tokens": 5})])
def test_among_equal_scores_the_first_are_chosen(tmp_path, machine, config):
    """A score depends on the token's id alone. So of each id, the list must have the earliest places."""
    ids = np.random.default_rng(1).integers(5, size=150 if machine.get("target") == "h200" else 280)
    with load(tmp_path, machine, {"rows": 8, "blocks": 4}, **config) as engine:
        found = lists(engine, ids.tolist())
    for position, own in enumerate(found):
        count = min(CHOSEN, position + 1)
        assert (
            (own[count:] == -1).all() and (np.diff(own[:count]) > 0).all() and 0 <= own[0] <= own[count - 1] <= position
        )
        for kind in range(5) if "tokens" in config else [ids]:
            places = np.flatnonzero(ids == kind)
            taken = np.intersect1d(own, places)
            assert taken.tolist() == places[: len(taken)].tolist()


@on_machines(["config"], [({"gain": 0.0},), ({"tokens": 5},), ({},)])
def test_prefill_chooses_what_decode_does(tmp_path, machine, config):
    """The candidates are thinned out several times. A score depends on the token's id alone."""
    ids = np.random.default_rng(1).integers(config.get("tokens", 400), size=420).tolist()
    with load(tmp_path, machine, {"rows": 8}, prefill=True, layers=2, **config) as engine:
        decoded, read = (trace(engine._model.graph, engine._runner, ids, n).taken[0].numbers for n in (0, 419))
    assert (np.diff(read[CHOSEN:]) > 0).all() and (read <= np.arange(420)[:, None]).all()
    # The two round their scores otherwise, so they may settle a near-tie otherwise.
    differing = [len(set(ours) - set(theirs)) for ours, theirs in zip(read, decoded, strict=True)]
    assert max(differing) == 0 if config else max(differing) <= 3 and np.mean(differing) < 0.1
