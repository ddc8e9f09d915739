"""Statistics of a sample of the passages, which condition a drafter's training.

Descent is quickest on inputs whose numbers are uncorrelated and of one size, which is what
whitening makes them.
"""

from typing import TypeAlias

import jax
import numpy as np
from jaxtyping import Array, Float32, Int

from jaxdecode.models.io.drafter_files import Target
from jaxdecode.training.passages import Passages

Matrix: TypeAlias = Float32[np.ndarray, "rows columns"]
Indices: TypeAlias = Int[np.ndarray, " samples"]

_DAMPING = 0.3  # Added to each variance, as a share of the mean one, so as not to magnify noise.


def sample_places(
    passages: Passages, target: Target, most: int
) -> tuple[Indices, Indices, Indices]:
    """The rows and columns of some labelled tokens from all over, and each one's best label."""
    if passages.hidden.shape[2] < target.output_matrix.shape[1]:
        raise ValueError(
            f"output_matrix must be [vocab, the width of the last hidden state], got "
            f"{target.output_matrix.shape}."
        )
    labelled = np.argwhere(passages.is_labelled)
    rows, places = labelled[:: len(labelled) // most + 1].T
    return rows, passages.prompt_length + places, jax.device_get(passages.labels)[rows, places, 0]


def on_host(array: Array, *indices: Indices) -> Matrix:
    """Some of its rows."""
    return jax.device_get(array[jax.device_put(indices)]).astype(np.float32)


def check_finite(*samples: Matrix) -> None:
    """One NaN would spread to every weight."""
    if not all(np.isfinite(each).all() for each in samples):
        raise ValueError("The model's hidden states or matrices are not finite on these tokens.")


def scaled_moments(samples: Matrix) -> tuple[np.ndarray, np.ndarray]:
    """Each column's size, and the second moments of the columns at size 1."""
    moments = (samples.T @ samples).astype(np.float64) / len(samples)
    sizes = np.sqrt(np.diag(moments))
    sizes = np.maximum(sizes, 0.01 * sizes.mean() + 1e-12)
    return sizes, moments / np.outer(sizes, sizes)


def whitening(samples: Matrix) -> Matrix:
    """A matrix `m` such that `m @ sample` has nearly uncorrelated numbers of about size 1."""
    sizes, moments = scaled_moments(samples)
    variances, directions = np.linalg.eigh(moments)
    return (directions * (variances + _DAMPING) ** -0.5 @ directions.T / sizes).astype(np.float32)


def whitening_of_taps(taps: Matrix, width: int) -> Float32[np.ndarray, "taps width width"]:
    """One for each of the joined hidden states, or one for all if they are not of this width."""
    each_tap = np.split(taps, 1 if taps.shape[1] % width else taps.shape[1] // width, axis=1)
    return np.stack([whitening(tap) for tap in each_tap])


def whitening_of_outputs(rows: Matrix) -> Matrix:
    """For rows of the output matrix. A softmax ignores what they all share, so they are centred."""
    return whitening(rows - rows.mean(0))
