"""Where an EAGLE-3 layer's training starts: the best linear drafter, found by least squares.

From random weights, descent would spend most of a short run on getting this far. The feature
starts as the model's last hidden state, whitened. The output starts as the best linear guess at the
next one, from the feature and the next token. A token reaches the output only through attention,
so keys start equal to queries, which makes each pair attend to itself.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32

from jaxdecode.models.architectures.eagle import Eagle
from jaxdecode.models.architectures.layers import Dense, Norm
from jaxdecode.models.architectures.rotary import Rope
from jaxdecode.models.io.config import Config
from jaxdecode.models.io.drafter_files import Target
from jaxdecode.training.passages import Passages
from jaxdecode.training.whitening import (
    Matrix,
    check_finite,
    on_host,
    sample_places,
    scaled_moments,
    whitening,
    whitening_of_outputs,
    whitening_of_taps,
)

TRAINED = ("fc", "query", "key_and_value", "output", "gate_and_up", "down", "head")
_MOST_SAMPLES = 65_536
_RIDGE = 0.03  # Added to each variance, as a share of the mean one, so as not to fit noise.
_SHARPNESS = 1.5  # Of queries and keys. It gives a pair nearly all of its own attention.


class Start(NamedTuple):
    """A layer whose head gives a last hidden state, and matrices that whiten what it reads.

    Training finds changes to the layer in whitened terms, where one learning rate suits all.

    Attributes:
      layer: the linear drafter.
      for_taps: whitens each tap.
      for_embedding: whitens the normed embedding.
      for_output: whitens the rows of the model's output matrix.
      for_hidden: turns a last hidden state into what the layer's normed output should be.
    """

    layer: Eagle
    for_taps: Float32[Array, "taps tap_width tap_width"]
    for_embedding: Float32[Array, "width width"]
    for_output: Float32[Array, "output_width output_width"]
    for_hidden: Float32[Array, "width output_width"]

    @classmethod
    def fit(
        cls, rng: np.random.Generator, passages: Passages, target: Target, config: Config
    ) -> "Start":
        """From passages whose hidden states are the taps, if any, and then the last one."""
        rows, columns, labels = sample_places(passages, target, _MOST_SAMPLES)
        before, last = on_host(passages.hidden, rows, columns - 1), target.output_matrix.shape[1]
        taps = before[:, : before.shape[1] - last or None]
        following = on_host(passages.hidden, rows, columns)[:, -last:]
        embedded = _normed(
            on_host(target.embedding, jax.device_get(passages.tokens)[rows, columns])
        )
        outputs = on_host(target.output_matrix, labels)
        check_finite(before, following, embedded, outputs)

        width, inner = config.size("hidden_size"), config.size("intermediate_size")
        basis = np.eye(width, last, dtype=np.float32) @ whitening(following)
        fc = _least_squares(taps, before[:, -last:] @ basis.T)
        inputs = np.hstack([embedded, _normed(taps @ fc.T)])
        linear = _least_squares(inputs, following @ basis.T)
        size = np.sqrt(np.square(inputs @ linear.T).mean()) + 1e-12
        # The layer adds the normed feature to attention's output. Subtracting it in the value
        # matrix cancels that, so the untrained layer gives just the least-squares prediction.
        value = linear / size - np.eye(width, 2 * width, k=width)

        heads = config.size("num_attention_heads") * config.size("head_dim")
        for_embedding = whitening(embedded)
        query = rng.normal(0, _SHARPNESS * (2 * width) ** -0.5, (heads, 2 * width))
        query[:, :width] = query[:, :width] @ for_embedding
        weights = {
            "fc": fc,
            "query": query,
            "key_and_value": np.vstack([query, np.eye(heads, width) @ value]),
            "output": np.eye(width, heads),
            "gate_and_up": rng.normal(0, width**-0.5, (2 * inner, width)),
            "down": np.zeros((width, inner)),
            "head": np.linalg.pinv(basis) * size,
        }
        norm = Norm(config.number("rms_norm_eps"), _on_device(np.ones(width)))
        layer = Eagle(
            embedding=Dense(target.embedding),
            **dict.fromkeys(["embedding_norm", "feature_norm", "mlp_norm", "norm"], norm),  # type: ignore[arg-type]
            **{name: Dense(_on_device(weight)) for name, weight in weights.items()},  # type: ignore[arg-type]
            token_ids=jnp.zeros(0, jnp.int32),
            frequencies=Rope.of(config).frequencies,
            norm_before_residual=config.get("norm_before_residual"),
        )
        return cls(
            layer=layer,
            for_taps=_on_device(whitening_of_taps(taps, last)),
            for_embedding=_on_device(for_embedding),
            for_output=_on_device(whitening_of_outputs(outputs)),
            for_hidden=_on_device(basis / size),
        )

    def no_changes(self) -> dict[str, Array]:
        """What training starts from, and what weight decay pulls back to."""
        return {name: jnp.zeros_like(getattr(self.layer, name).weight) for name in TRAINED}

    def changed(self, changes: dict[str, Array]) -> Eagle:
        """The layer after these changes."""
        width, changes = len(self.for_embedding), dict(changes)
        by_tap = changes["fc"].reshape(width, len(self.for_taps), -1)
        changes["fc"] = jnp.einsum("oti,tij->otj", by_tap, self.for_taps).reshape(width, -1)
        for name in ("query", "key_and_value"):
            on_embedding, on_feature = jnp.split(changes[name], 2, axis=1)
            changes[name] = jnp.hstack([on_embedding @ self.for_embedding, on_feature])
        # A logit is a sum over the width, whose change should not grow with it.
        changes["head"] = self.for_output.T @ changes["head"] * (2 * width**-0.5)
        weights = {n: Dense(getattr(self.layer, n).weight + each) for n, each in changes.items()}
        return dataclasses.replace(self.layer, **weights)  # type: ignore[arg-type]


def _on_device(matrix: np.ndarray) -> Array:
    return jax.device_put(matrix.astype(np.float32))


def _normed(samples: Matrix) -> Matrix:
    return samples / np.sqrt(np.square(samples).mean(1, keepdims=True) + 1e-6)


def _least_squares(inputs: Matrix, outputs: Matrix) -> Matrix:
    """The matrix `m` for which `m @ input` is nearest to each output, with a ridge penalty."""
    sizes, moments = scaled_moments(inputs)
    products = inputs.T @ outputs / len(inputs) / sizes[:, None]
    solved = np.linalg.solve(moments + _RIDGE * np.eye(len(moments)), products)
    return (solved.T / sizes).astype(np.float32)
