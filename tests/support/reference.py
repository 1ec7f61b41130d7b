"""The merge and the outer step in float64 NumPy, written from their definitions. Shares no code with diloco."""

import numpy as np


def merged_row(rows, weights, radial):
    if not radial:
        return np.average(rows, axis=0, weights=weights)
    lengths = [np.linalg.norm(row) for row in rows]
    direction = sum(
        (w * row / n for w, row, n in zip(weights, rows, lengths, strict=True) if n), np.zeros_like(rows[0])
    )
    if not direction.any():
        return direction
    return np.average(lengths, weights=weights) * direction / np.linalg.norm(direction)


class OuterReference:
    """Works on whole tensors: it knows nothing of fragments, row groups or tiles."""

    def __init__(self, params, rate, momentum, radial_names):
        self.params = {name: np.array(value, np.float64) for name, value in params.items()}
        self.velocity = {name: np.zeros_like(value) for name, value in self.params.items()}
        self.rate, self.momentum, self.radial_names = rate, momentum, radial_names

    def step(self, island_params, weights):
        for name, value in self.params.items():
            width = value.shape[-1] if value.shape else 1
            deltas = np.stack([(value - island[name]).reshape(-1, width) for island in island_params], axis=1)
            gradient = np.reshape(
                [merged_row(rows, weights, name in self.radial_names) for rows in deltas], value.shape
            )
            self.velocity[name] = self.momentum * self.velocity[name] + gradient
            self.params[name] = value - self.rate * (gradient + self.momentum * self.velocity[name])
