"""The workloads of kernel_suite.py as a JAX user writes them."""

import jax
import jax.numpy as jnp


def _normalize(x, axes, eps=1e-5):
    return (x - x.mean(axes, keepdims=True)) * jax.lax.rsqrt(x.var(axes, keepdims=True) + eps)


def masked_softmax(x, mask):
    return jax.nn.softmax(x * 0.125 + mask, -1)


def add_layer_norm(x, residual, bias, gamma, beta):
    return _normalize(x + bias + residual, -1) * gamma + beta


def rms_norm(x, gamma):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * gamma


def bias_gelu(x, bias):
    return jax.nn.gelu(x + bias, approximate=False)


def split_swiglu(x):
    gate, up = jnp.split(x, 2, -1)
    return jax.nn.silu(gate) * up


def rotary(x, cos, sin):
    x = x.swapaxes(1, 2)
    lo, hi = jnp.split(x, 2, -1)
    return x * cos + jnp.concatenate((-hi, lo), -1) * sin


def cross_entropy(logits, target):
    picked = jnp.take_along_axis(logits, target[:, None], -1)[:, 0]
    return (jax.nn.logsumexp(logits, -1) - picked).mean()


def layer_norm_backward(dy, x, mean, rstd, gamma):
    xhat, g = (x - mean) * rstd, dy * gamma
    dx = (g - g.mean(-1, keepdims=True) - xhat * (g * xhat).mean(-1, keepdims=True)) * rstd
    return dx, (dy * xhat).sum(0), dy.sum(0)


def group_norm_silu(x, gamma, beta):
    y = _normalize(x.reshape(x.shape[0], 32, -1), -1).reshape(x.shape)
    return jax.nn.silu(y * gamma[:, None, None] + beta[:, None, None])


def column_standardize(x):
    return (x - x.mean(0)) / (x.std(0, ddof=1) + 1e-6)


def adam_updates(*flat):
    out = []
    for p, g, m, v in zip(*(flat[i::4] for i in range(4))):
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        out += [p - 1e-3 * m / (jnp.sqrt(v) + 1e-8), m, v]
    return tuple(out)


def transpose_add(x, y):
    return jax.nn.relu(x + y.T)


def nearest_centroid(x, centroids):
    return ((x[:, None] - centroids) ** 2).sum(-1).argmin(-1)


def two_stage_blur(x):
    rows = (x[:, :-2] + x[:, 1:-1] + x[:, 2:]) / 3
    return (rows[:-2] + rows[1:-1] + rows[2:]) / 3


def black_scholes(spot, strike, years):
    vol = 0.3 * jnp.sqrt(years)
    d1 = (jnp.log(spot / strike) + 0.065 * years) / vol
    n1, n2 = (0.5 + 0.5 * jax.lax.erf(d * 0.70710678) for d in (d1, d1 - vol))
    return spot * n1 - strike * jnp.exp(-0.02 * years) * n2


def lstm_gates(gates, cell):
    i, forget, g, o = jnp.split(gates, 4, -1)
    cell = jax.nn.sigmoid(forget) * cell + jax.nn.sigmoid(i) * jnp.tanh(g)
    return jax.nn.sigmoid(o) * jnp.tanh(cell), cell
