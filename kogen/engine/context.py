"""The length of the context that a model is loaded with."""

from __future__ import annotations

import logging
from contextlib import suppress

from pydantic import PositiveInt, TypeAdapter, ValidationError

from kogen.engine import options
from kogen.errors import RequestError
from kogen.models.source import Model

DEFAULT_CONTEXT = 8192  # Of a model that names none.
MAX_CONTEXT = 1 << 24  # Angles are products with the position in fp32.
_MOST_CACHE_TOKENS = 1 << 32
_log = logging.getLogger("kogen")


def choose_context(model: Model, context: int | None, draft: Model | None = None) -> int:
    """The one that was given, or else the model's own, whatever the memory."""
    owners = (("model", model), ("draft model", draft))
    tables = {name: rows for name, owner in owners if owner and (rows := owner.graph.table_rows("positions"))}
    nodes = (node for _, owner in owners if owner for node in owner.graph.nodes)
    short = {length for node in nodes if (length := node.op.short_context)}
    if context is None:
        own = DEFAULT_CONTEXT
        with suppress(ValidationError):  # An architecture of the user's own may mean anything by this key.
            own = TypeAdapter(PositiveInt).validate_python(model.config.get("max_position_embeddings"))
        return min(MAX_CONTEXT, *tables.values(), *short, own)
    context = options.integer(context, "context", 1, MAX_CONTEXT)
    for name, rows in tables.items():
        if context > rows:
            raise RequestError(f"context is {context:,}, but the {name} has learned {rows:,} positions; lower it")
    if context > (length := min(short, default=context)):
        _log.warning(
            f"the context is above {length:,} tokens, so RoPE takes its long factors for every request; transformers "
            "takes them only for those that are longer than that"
        )
    return context


def check_cache_tokens(tokens: int | None, context: int | None) -> int | None:
    """`context` is the one that was given, if any."""
    if tokens is None:
        return None
    tokens = options.integer(tokens, "cache_tokens", 1, _MOST_CACHE_TOKENS)
    if context and tokens < context:
        raise RequestError(
            f"cache_tokens is {tokens:,}, which cannot hold a context of {context:,}; raise it, or lower the context"
        )
    return tokens
