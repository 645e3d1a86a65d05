"""The accuracy rule, and the reference that it uses: transformers in fp32 and in bf16."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kogen.bench.choices import Agreement, Follower, Taken, agreement, following
from kogen.errors import CheckpointError

ALLOWED_RATIO = 1.5
Array = NDArray[np.float32]


@dataclass(frozen=True)
class Accuracy:
    """Relative L2 errors against the fp32 reference: kogen's, and that of the reference itself in bf16."""

    error: float
    bf16_error: float

    @property
    def passed(self) -> bool:
        return self.error <= ALLOWED_RATIO * self.bf16_error  # False for NaN.


def relative_error(found: Array, expected: Array) -> float:
    with np.errstate(all="ignore"):
        difference = np.linalg.norm((found - expected).astype(np.float64))
        return float(difference and difference / np.linalg.norm(expected.astype(np.float64)))


def judge(found: Array, fp32: Array, bf16: Array) -> Accuracy:
    return Accuracy(relative_error(found, fp32), relative_error(bf16, fp32))


@dataclass(frozen=True)
class Reference:
    fp32: Array
    bf16: Array
    agreement: Agreement


def transformers_logits(folder: Path, token_ids: Sequence[int]) -> tuple[Array, Array]:
    """In fp32 and in bf16, each with its own choices."""
    found = transformers_reference(folder, token_ids)
    return found.fp32, found.bf16


def _mend(model: Any) -> None:
    """Makes transformers 5.17 compute what 5.27 does, for which this changes nothing."""
    for module in model.modules():
        if type(module).__name__ == "GptOssExperts":  # It ignores these two settings.
            module.limit = getattr(model.config, "swiglu_limit", module.limit)
            module.alpha = getattr(model.config, "swiglu_alpha", module.alpha)
        elif type(module).__name__ == "DeepseekV4RMSNorm":  # It hands fp32 to projections in bf16, which raise.
            module.forward = lambda x, norm=module.forward: norm(x.float()).to(x.dtype)


def transformers_reference(folder: Path, token_ids: Sequence[int], choices: Sequence[Taken] = ()) -> Reference:
    """On the CPU, with a kernel's `choices`."""
    import torch
    import transformers

    def run(dtype: Any) -> tuple[Array, Follower]:
        try:
            model = transformers.AutoModelForCausalLM.from_pretrained(
                folder, dtype=dtype, use_safetensors=True, trust_remote_code=False
            )
        except Exception as cause:  # Its checks of a configuration raise errors of many types.
            raise CheckpointError(f"transformers cannot load {folder}: {str(cause).partition(chr(10))[0]}") from None
        _mend(model)
        if choices:
            model.set_experts_implementation("eager")  # The others restrict the experts' sizes.
        with torch.no_grad(), following(choices) as follower:
            return np.asarray(model(torch.tensor([list(token_ids)]), use_cache=False).logits[0].float()), follower

    (fp32, exact), (bf16, rounded) = run(torch.float32), run(torch.bfloat16)
    return Reference(fp32, bf16, agreement(exact, rounded))
