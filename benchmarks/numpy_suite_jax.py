"""The programs of numpy_suite.py as a JAX user writes them."""

import jax
import jax.numpy as jnp


def jacobi_2d(u, source, h):
    neighbours = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
    return u.at[1:-1, 1:-1].set(0.25 * (neighbours - h**2 * source[1:-1, 1:-1]))


def heat_3d(u, alpha):
    centre = u[1:-1, 1:-1, 1:-1]
    laplacian = (
        (u[2:, 1:-1, 1:-1] - 2 * centre + u[:-2, 1:-1, 1:-1])
        + (u[1:-1, 2:, 1:-1] - 2 * centre + u[1:-1, :-2, 1:-1])
        + (u[1:-1, 1:-1, 2:] - 2 * centre + u[1:-1, 1:-1, :-2])
    )
    return u.at[1:-1, 1:-1, 1:-1].add(alpha * laplacian)


def game_of_life(board):
    neighbours = sum(
        jnp.roll(board, (i, j), axis=(0, 1))
        for i in (-1, 0, 1)
        for j in (-1, 0, 1)
        if (i, j) != (0, 0)
    )
    return ((neighbours == 3) | ((board == 1) & (neighbours == 2))).astype(jnp.uint8)


def nbody_forces(position, mass, softening):
    offset = position[None, :, :] - position[:, None, :]
    distance = jnp.sqrt((offset**2).sum(axis=-1) + softening**2)
    strength = mass[:, None] * mass[None, :] / distance**3
    return (strength[:, :, None] * offset).sum(axis=1)


def kmeans_step(points, centroids):
    distances = ((points[:, None, :] - centroids[None, :, :]) ** 2).sum(axis=2)
    labels = distances.argmin(axis=1)
    members = jax.nn.one_hot(labels, len(centroids), dtype=points.dtype)
    counts = jnp.maximum(members.sum(axis=0), 1)
    return members.T @ points / counts[:, None], labels


def softmax(logits):
    return jax.nn.softmax(logits, axis=1)


def covariance(samples):
    centred = samples - samples.mean(axis=0)
    return centred.T @ centred / (len(samples) - 1)


def haversine(lat1, lon1, lat2, lon2):
    lat1, lon1, lat2, lon2 = map(jnp.radians, (lat1, lon1, lat2, lon2))
    a = (
        jnp.sin((lat2 - lat1) / 2) ** 2
        + jnp.cos(lat1) * jnp.cos(lat2) * jnp.sin((lon2 - lon1) / 2) ** 2
    )
    return 2 * 6371.0 * jnp.arcsin(jnp.sqrt(a))


def logistic_gradient(weights, bias, features, labels):
    errors = jax.nn.sigmoid(features @ weights + bias) - labels
    return errors @ features / len(labels) + 0.01 * weights, errors.mean()


def perceptron(x, w1, b1, w2, b2):
    return jax.nn.relu(x @ w1 + b1) @ w2 + b2
