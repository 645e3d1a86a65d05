"""`kogen targets --probe` on the card that is present."""

import numpy as np
import pytest
from builds import invoke

import kogen
from kogen.runtime.cards import find_card
from kogen.target.loading import load_target

pytestmark = [pytest.mark.gpu, pytest.mark.alone]


def test_a_probed_descriptor_runs_a_model(tiny, gpu, tmp_path):
    path, card = tmp_path / "card.yaml", find_card()
    result = invoke("targets", "--probe", "-o", path)
    assert (result.exit_code, result.stdout) == (0, ""), result.stderr
    print(path.read_text())
    target = load_target(path)
    assert (target.compute.sms, target.card_names) == (card.sms, (card.name,))
    assert "[derived] the read rate" not in path.read_text()

    ids = list(range(1, 13))
    with kogen.load(tiny("llama"), path, device=gpu) as engine:
        logits = engine.logits(ids)
        assert engine.generate(ids, max_tokens=1).token_ids == [logits[-1].argmax()]
    with kogen.load(tiny("llama"), device="sim") as engine:
        simulated = engine.logits(ids)
    assert np.linalg.norm(logits - simulated) < 0.02 * np.linalg.norm(simulated)
