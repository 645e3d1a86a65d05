"""`python -m benchmarks.prompt_baseline`: a prompt's products in cuBLAS and its attention in PyTorch, and no more."""

from __future__ import annotations

import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import click
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.decoder import Layer, Weights, dense_settings
from benchmarks.turns import await_turn
from kogen.cli import options
from kogen.errors import DeviceError, KogenError
from kogen.models.source import Model, open_model

_BACK_ENDS = (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)


def _median_s(work: Callable[[], object], layers: int, repeats: int, device: str) -> float:
    """Of `work` for each layer in a row, so that the card is as hot as a prompt makes it. One run is not timed."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        for _ in range(layers):
            work()
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def _attention_s(layer: Layer, tokens: int, timed: Callable[[Callable[[], object]], float]) -> dict[str, float]:
    """For each back end that takes this shape."""
    counts = (layer.heads, layer.kv_heads, layer.kv_heads)
    q, k, v = (layer.qkv.new_empty(1, tokens, heads, layer.head_dim).normal_().transpose(1, 2) for heads in counts)

    def attend() -> Tensor:
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    seconds = {}
    for back_end in _BACK_ENDS:
        with sdpa_kernel(back_end), warnings.catch_warnings(action="ignore"):
            try:
                attend()
            except RuntimeError:
                continue
            seconds[back_end.name.lower()] = timed(attend)
    if not seconds:
        raise DeviceError(f"PyTorch has no fused attention for heads of {layer.head_dim} here; try another shape")
    return seconds


def measure(model: Model, tokens: int, repeats: int, device: str) -> dict[str, Any]:
    """Every layer is timed with the first one's matrices, in bf16. QKV is one product, and so are gate and up."""
    settings = dense_settings(model, "choose a dense shape")
    layer = Layer(Weights(model, torch.bfloat16, device), "model.layers.0", settings, context=1)
    layers, matrices = settings.num_hidden_layers, (layer.qkv, layer.out, layer.gate_up, layer.down)
    inputs = [matrix.new_empty(tokens, matrix.shape[1]).normal_() for matrix in matrices]

    def multiply() -> None:
        for x, matrix in zip(inputs, matrices, strict=True):
            functional.linear(x, matrix)

    products_s = _median_s(multiply, layers, repeats, device)
    by_back_end = _attention_s(layer, tokens, lambda work: _median_s(work, layers, repeats, device))
    back_end, attention_s = min(by_back_end.items(), key=lambda pair: pair[1])
    return {
        "tokens": tokens,
        "tokens_per_s": tokens / (products_s + attention_s),
        "products_s": products_s,
        "products_tflop_s": 2 * tokens * layers * sum(matrix.numel() for matrix in matrices) / products_s / 1e12,
        "attention_s": attention_s,
        "attention_tflop_s": 2 * tokens * (tokens + 1) * layers * layer.heads * layer.head_dim / attention_s / 1e12,
        "back_end": back_end,
    }


@click.command()
@click.argument("model", default="llama-3.1-8b")
@click.option("--prompt", "prompts", type=click.IntRange(min=1), multiple=True, help="Repeatable. [2048 and 32768]")
@click.option("--repeats", type=click.IntRange(min=1), default=3, show_default=True, help="To take the median of.")
def main(model: str, prompts: tuple[int, ...], repeats: int) -> None:
    """Time the products and the attention of a dense model's prompts, and print the figures as JSON."""
    try:
        opened = open_model(model, None, weights=True)
        if not torch.cuda.is_available():
            raise DeviceError(f"PyTorch {torch.__version__} finds no GPU; install a build for yours")
        await_turn()
        rows = [measure(opened, tokens, repeats, "cuda") for tokens in prompts or (2048, 32768)]
    except torch.OutOfMemoryError:
        raise click.ClickException("the card has too little memory for these prompts; lower --prompt") from None
    except KogenError as error:
        raise click.ClickException(str(error)) from None
    about = {"model": opened.name, "card": torch.cuda.get_device_name(), "torch": torch.__version__}
    options.print_json({**about, "prompts": rows})


if __name__ == "__main__":
    main()
