"""bf16 matrices that a window of exponents does not hold."""

import ml_dtypes
import numpy as np

FINITE_KINDS = ("ordinary", "dead rows", "dead column", "outliers", "subnormals", "a few zeros", "pruned")
KINDS = (*FINITE_KINDS, "not finite", "any bits")


def awkward(kind, rows, columns, seed=0):
    random = np.random.default_rng(seed)
    matrix, chance = random.normal(0, columns**-0.5, (rows, columns)), random.random((rows, columns))
    if kind == "dead rows":
        matrix[::3], matrix[1::5] = 0, 1e-30 * matrix[1::5]
    elif kind == "dead column":
        matrix[:, 5] = 0
    elif kind == "outliers":
        matrix[chance < 1e-3] *= 2.0**20
    elif kind == "subnormals":
        matrix[chance < 5e-3], matrix[-1] = -1e-39, 1e-38 * matrix[-1]
    elif kind in ("a few zeros", "pruned"):
        matrix[chance < (0.5 if kind == "pruned" else 0.012)] *= 0  # They keep their signs.
    elif kind == "not finite":
        matrix[chance < 3e-3] = np.resize([np.inf, -np.inf, np.nan, 3e38], np.count_nonzero(chance < 3e-3))
    elif kind == "any bits":
        return random.integers(1 << 16, size=(rows, columns), dtype=np.uint16).view(ml_dtypes.bfloat16)
    return matrix.astype(ml_dtypes.bfloat16)
