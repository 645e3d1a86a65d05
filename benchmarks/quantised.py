"""`python -m benchmarks.quantised`: what each choice of `--weights` does to a real model's predictions."""

from __future__ import annotations

import platform
from collections.abc import Sequence
from functools import partial
from pydoc_data.topics import topics

import click
import numpy as np

import kogen
from benchmarks.turns import end_turn, loaded_together
from kogen.bench.accuracy import Array, relative_error, transformers_logits
from kogen.cli import options
from kogen.encodings import QUANTISERS
from kogen.extras import require_extra
from kogen.ir.geometry import MAX_ROWS
from kogen.models.source import open_model
from kogen.runtime.cards import choose_card
from kogen.text.tokenizer import Tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPIC = "objects"  # Of the language reference, as `help()` has it. It is prose throughout.


def _log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))


def compare(found: Array, reference: Array, following: Sequence[int]) -> dict[str, float]:
    """`following` has the text's next token for each row of logits. The divergence is from the reference, in nats."""
    own, true = _log_softmax(found), _log_softmax(reference)
    return {
        "relative_error": relative_error(found, reference),
        "top_1_agreement": float(np.mean(found.argmax(axis=1) == reference.argmax(axis=1))),
        "mean_kl": float((np.exp(true) * (true - own)).sum(axis=1, dtype=np.float64).mean()),
        "perplexity": float(np.exp(-own[np.arange(len(following)), following].mean(dtype=np.float64))),
    }


@click.command()
@click.argument("model", default=MODEL)
@click.option("--tokens", type=click.IntRange(min=1), default=768, show_default=True, help="The most to predict.")
@options.device
def main(model: str, tokens: int, device: str) -> None:
    """Predict a part of Python's language reference with each choice of weights, and print the figures as JSON.

    MODEL needs 16-bit weights and a tokenizer. The reference is transformers in fp32.
    """
    try:
        require_extra("reference", "this comparison")
        folder = open_model(model, None, weights=True).folder
        if folder is None:
            raise click.ClickException(f"{model} has no checkpoint; give a hub id or a folder")
        text = Tokenizer(folder).encode(" ".join(topics[TOPIC].split()))[: tokens + 1]
        ids, following = text[:-1], text[1:]
        fp32, bf16 = transformers_logits(folder, ids)
        logits, choices = {"transformers_fp32": fp32, "transformers_bf16": bf16}, (None, *QUANTISERS)
        knobs = {} if choose_card(device) else {"rows": MAX_ROWS}  # The same bits, in fewer simulated steps.
        load = partial(kogen.load, model, device=device, context=len(ids), knobs=knobs, prefill=False)
        with loaded_together(*(partial(load, weights=weights) for weights in choices)) as engines:
            for weights, engine in zip(choices, engines, strict=True):
                logits[f"kogen_{weights or 'as_stored'}"] = engine.logits(ids)
        end_turn()
        figures = {name: compare(found, fp32, following) for name, found in logits.items()}
    except kogen.KogenError as error:
        raise click.ClickException(str(error)) from None
    about = {"model": model, "device": engine.device, "python": platform.python_version(), "tokens": len(ids)}
    options.print_json({**about, **figures})


if __name__ == "__main__":
    main()
