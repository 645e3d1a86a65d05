"""The list from which a kernel fills its logits processor's table."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kogen.render import abi
from kogen.runtime.launcher import Order

_STATE = np.dtype(abi.TOKEN_STATE.native)


def token_states(order: Order, vocabulary: int) -> NDArray[Any]:
    """A `TokenState` for each token that is biased, suppressed or penalised. Most requests have none."""
    sampling = order.sampling
    if not (sampling.penalises or sampling.logit_bias or sampling.suppressed_below):
        return np.zeros(0, _STATE)  # The passes below would delay each launch by 0.1 ms.
    used = np.asarray(order.tokens if sampling.penalises else (), np.int64)
    biased, suppressed = (np.fromiter(ids, np.int64) for ids in (sampling.logit_bias, sampling.suppressed_below))
    ids = np.unique(np.concatenate([used, biased, suppressed]))
    states = np.zeros(len(ids), _STATE)
    states["id"] = ids
    states["bias"][ids.searchsorted(biased)] = list(sampling.logit_bias.values())
    states["suppressed_below"][ids.searchsorted(suppressed)] = list(sampling.suppressed_below.values())
    places = ids.searchsorted(used)
    states["uses"] = np.bincount(places[order.prompt_length :], minlength=len(ids))
    states["uses"][places[: order.prompt_length]] |= abi.IN_PROMPT
    return states[ids < vocabulary]  # A table of embeddings may have more rows than the head.
