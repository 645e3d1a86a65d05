"""A model with far more tokens than a block has threads. The tests of sampling share its kernels."""

from checkpoints import save_checkpoint

import kogen

VOCABULARY = 1500


def save_model(folder):
    return save_checkpoint(folder, "llama", hidden_size=16, num_hidden_layers=1, vocab_size=VOCABULARY)


def load(folder, device, knobs=(), **options):
    knobs = {"blocks": 3, "warps": 4, **dict(knobs)}
    return kogen.load(folder, device=device, knobs=knobs, context=64, simulation=kogen.Simulation(seed=2), **options)
