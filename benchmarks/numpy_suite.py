"""Programs in ordinary NumPy: science in float64, machine learning in float32.

Each builder returns ``(function, arguments)``; its keyword arguments are the sizes.
"""

import numpy as np


def jacobi_2d(n=1500):
    def step(u, source, h):
        new = u.copy()
        neighbours = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        new[1:-1, 1:-1] = 0.25 * (neighbours - h**2 * source[1:-1, 1:-1])
        return new

    rng = np.random.default_rng(0)
    return step, (rng.random((n, n)), rng.random((n, n)), 1 / n)


def heat_3d(n=128):
    def step(u, alpha):
        centre = u[1:-1, 1:-1, 1:-1]
        laplacian = (
            (u[2:, 1:-1, 1:-1] - 2 * centre + u[:-2, 1:-1, 1:-1])
            + (u[1:-1, 2:, 1:-1] - 2 * centre + u[1:-1, :-2, 1:-1])
            + (u[1:-1, 1:-1, 2:] - 2 * centre + u[1:-1, 1:-1, :-2])
        )
        new = u.copy()
        new[1:-1, 1:-1, 1:-1] += alpha * laplacian
        return new

    return step, (np.random.default_rng(0).random((n, n, n)), 0.125)


def game_of_life(n=2048):
    def step(board):
        neighbours = sum(
            np.roll(board, (i, j), axis=(0, 1))
            for i in (-1, 0, 1)
            for j in (-1, 0, 1)
            if (i, j) != (0, 0)
        )
        return ((neighbours == 3) | ((board == 1) & (neighbours == 2))).astype(np.uint8)

    return step, (np.random.default_rng(0).integers(2, size=(n, n), dtype=np.uint8),)


def nbody_forces(n=1000):
    def forces(position, mass, softening):
        offset = position[None, :, :] - position[:, None, :]
        distance = np.sqrt((offset**2).sum(axis=-1) + softening**2)
        strength = mass[:, None] * mass[None, :] / distance**3
        return (strength[:, :, None] * offset).sum(axis=1)

    rng = np.random.default_rng(0)
    return forces, (rng.standard_normal((n, 3)), rng.random(n) + 0.5, 0.1)


def kmeans_step(n=20000, k=32, d=16):
    def step(points, centroids):
        distances = ((points[:, None, :] - centroids[None, :, :]) ** 2).sum(axis=2)
        labels = distances.argmin(axis=1)
        members = (labels[:, None] == np.arange(len(centroids))).astype(points.dtype)
        counts = np.maximum(members.sum(axis=0), 1)
        return members.T @ points / counts[:, None], labels

    rng = np.random.default_rng(0)
    centres = 3 * rng.standard_normal((k, d), np.float32)
    points = centres[rng.integers(k, size=n)] + rng.standard_normal((n, d), np.float32)
    return step, (points, centres + rng.standard_normal((k, d), np.float32))


def softmax(n=4096, d=1000):
    def probabilities(logits):
        exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
        return exponentials / exponentials.sum(axis=1, keepdims=True)

    return probabilities, (np.random.default_rng(0).standard_normal((n, d), np.float32),)


def covariance(n=20000, d=128):
    def matrix(samples):
        centred = samples - samples.mean(axis=0)
        return centred.T @ centred / (len(samples) - 1)

    return matrix, (np.random.default_rng(0).normal(5, 2, (n, d)),)


def haversine(n=500_000):
    def kilometres(lat1, lon1, lat2, lon2):
        lat1, lon1, lat2, lon2 = map(np.radians, (lat1, lon1, lat2, lon2))
        a = (
            np.sin((lat2 - lat1) / 2) ** 2
            + np.cos(lat1) * np.cos(lat2) * np.sin((lon2 - lon1) / 2) ** 2
        )
        return 2 * 6371.0 * np.arcsin(np.sqrt(a))

    rng = np.random.default_rng(0)
    return kilometres, tuple(rng.uniform(-most, most, n) for most in (90, 180, 90, 180))


def logistic_gradient(n=200_000, d=100):
    def gradient(weights, bias, features, labels):
        predictions = 1 / (1 + np.exp(-(features @ weights + bias)))
        errors = predictions - labels
        return features.T @ errors / len(labels) + 0.01 * weights, errors.mean()

    rng = np.random.default_rng(0)
    weights, features = (rng.standard_normal(shape, np.float32) for shape in (d, (n, d)))
    return gradient, (weights / d**0.5, 0.1, features, (rng.random(n) < 0.3).astype(np.float32))


def perceptron(n=2048, inputs=784, hidden=256, classes=10):
    def logits(x, w1, b1, w2, b2):
        return np.maximum(x @ w1 + b1, 0) @ w2 + b2

    rng = np.random.default_rng(0)
    shapes = (n, inputs), (inputs, hidden), hidden, (hidden, classes), classes
    x, *parameters = (rng.standard_normal(shape, np.float32) for shape in shapes)
    return logits, (x, *(0.05 * parameter for parameter in parameters))


PROGRAMS = {
    build.__name__: build
    for build in (
        jacobi_2d, heat_3d, game_of_life, nbody_forces, kmeans_step, softmax, covariance,
        haversine, logistic_gradient, perceptron,
    )
}  # fmt: skip
