"""Operators of both kinds, and a model that has them wherever a formula can be."""

import math

import numpy as np

import kogen.dsl as kg


@kg.elementwise_op("return negate ? -x : x * gain / (1.0f + expf(-slope * x));")
def swish(x, gain, *, slope=1.0, negate=False):
    return -x if negate else x * gain / (1 + np.exp(-slope * x))


@kg.elementwise_op(
    """
    // Every function that the guide promises.
    const float a = fabsf(x);
    const float smooth = logf(1 + a) + log2f(2 + a) + exp2f(-a) + sqrtf(1 + a) * rsqrtf(2 + a) + tanhf(x) + erff(x);
    return 0.2f * (smooth + log1pf(a) + expm1f(-a)) + fminf(fmaxf(x, -2.0f), 2.0f);
    """
)
def assorted(x):
    a, erf = abs(x), np.vectorize(math.erf)
    smooth = np.log(1 + a) + np.log2(2 + a) + 2**-a + np.sqrt((1 + a) / (2 + a)) + np.tanh(x) + erf(x)
    return 0.2 * (smooth + np.log1p(a) + np.expm1(-a)) + np.clip(x, -2, 2)


@kg.row_op("return (x[x.size - 1 - 2 * column] + y[column % y.size]) * (1.0f + scales[position % scales.size]);")
def fold(x, y, scales, *, width):
    columns = np.arange(width)
    return (x[:, ::-1][:, 2 * columns] + y[:, columns % y.shape[1]]) * (
        1 + scales[np.arange(len(x)) % len(scales), None]
    )


@kg.row_op("return x[column] - 0.5f * x.earlier(lag);", earlier="x")
def difference(x, *, lag):
    return x - 0.5 * np.pad(x, ((lag, 0), (0, 0)))[: len(x)]


def mixed(tokens, w, c):
    def block(x, i):
        h = assorted(kg.rms_norm(x, None, 1e-6)) * kg.scalar(w[i].gain)
        q, k, v = (kg.heads(kg.linear(h, w[i].qkv[n], 32), 16) for n in range(3))
        x = x + kg.linear(kg.attention(swish(q, w[i].gain), k, v), w[i].o, 44)
        wide = swish(kg.linear(x, w[i].up, 70), 2.0, slope=1.5)
        folded = fold(wide, kg.linear(x, w[i].few, 3), kg.table(w[i].scales, 5), width=30)
        return difference(x + kg.linear(swish(folded, 1, negate=True), w[i].down, 44), lag=2)

    return kg.linear(kg.layers(block, kg.embedding(tokens, w.table, 19, 44), 2), w.head, 19)


def at_the_ends(tokens, w, c):
    """Row operators before and after the layers, and an element-wise one in a router and in its experts."""

    def block(x, i):
        x = x + kg.linear(kg.attention(*[kg.heads(kg.linear(x, w[i].qkv, 16), 16)] * 3), w[i].o, 24)
        scores = swish(kg.linear(x, w[i].router, 4), 1.0)

        def expert(e):
            return kg.linear(swish(kg.linear(x, w[i].up[e], 32), w[i].gain[e]), w[i].down[e], 24)

        return x + kg.experts(expert, kg.top_k(scores, 2), scores)

    x = kg.embedding(tokens, w.table, 19, 48)
    x = kg.layers(block, fold(x, x, kg.table(w.first, 3), width=24), 2)
    return fold(kg.linear(x, w.head, 38), x, kg.table(w.last, 2), width=19)
