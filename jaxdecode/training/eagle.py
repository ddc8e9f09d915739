"""Training an EAGLE-3 layer (Li et al., 2025).

Deeper in a draft the layer reads its own output, so training unrolls it in the same way, which the
paper calls training-time test. The rest is there to learn much from little text. The head is the
model's own, frozen, behind a trained square matrix, and the inputs are whitened. Both are folded
into the weights, so the result is a plain EAGLE-3 layer.
"""

import dataclasses
import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Float32, Int32, PRNGKeyArray

from jaxdecode._core.arguments import check_count
from jaxdecode._core.prompts import Prompts
from jaxdecode.drafters.eagle import EagleDrafter
from jaxdecode.models.architectures.eagle import Eagle
from jaxdecode.models.architectures.layers import Dense, Norm
from jaxdecode.models.architectures.llama import rotary_frequencies
from jaxdecode.models.io.config import Config
from jaxdecode.models.io.drafter_files import Target
from jaxdecode.models.io.eagle_files import save_eagle
from jaxdecode.speculative.candidates import head_top_k
from jaxdecode.training import fit
from jaxdecode.training.fit import Labels, Rivals
from jaxdecode.training.job import DRAFT_VOCAB, TOKENS, Job, Trained
from jaxdecode.training.passages import Passages
from jaxdecode.trees.choices import MAX_NODES
from jaxdecode.trees.dynamic import DynamicTree

_PASSAGES, _LEARNING_RATE, _WEIGHT_DECAY = 4, 1e-3, 0.3
_HEAD_SIZE, _MEASURED_DEPTH = 64, 4
# Each unrolled step goes on from this share of the drafts before it, as few drafts get that far.
_GOING_ON = 0.5
_DAMPING = 0.3  # Whitening adds this share of the mean variance to each, lest it magnify noise.


def train_eagle(
    key: PRNGKeyArray,
    model: Any,
    *,
    prompts: Prompts | None = None,
    texts: Sequence[Sequence[int]] | None = None,
    eos: Any = None,
    tokens: int = TOKENS,
    epochs: int = 4,
    unroll: int = 7,
    nodes: int = 16,
    draft_vocab: int = DRAFT_VOCAB,
    output_matrix: ArrayLike | None = None,
    embedding: ArrayLike | None = None,
    checkpoints: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Trained:
    """Trains an EAGLE-3 layer to predict what a frozen model would. It cannot run under `jit`.

    Args:
      key: for the model's answers and the order of training.
      model: any that gives hidden states.
      prompts: token lists that the model answers at temperature 0.5, over and over if need be.
      texts: token lists to learn from instead, which are cut into passages of 128 tokens.
      eos: an id or a list of ids that end an answer.
      tokens: how many to learn from, at most. Their hidden states are held in memory, in bfloat16.
      epochs: passes over them.
      unroll: how many tokens ahead the layer learns to draft.
      nodes: the size of the drafter's tree, with its root.
      draft_vocab: the drafter guesses among so many of the commonest tokens.
      output_matrix: the model's map from its last hidden state to its logits, `[vocab, width]`,
        unless it comes from `load_model`.
      embedding: the same for its embedding, if that differs.
      checkpoints: a folder for the work so far. The same call goes on from there, and gives what
        an unbroken run gives. Delete it once the result is saved.
      progress: shows bars on standard error.
    """
    target = Target.of(model, output_matrix=output_matrix, embedding=embedding)
    for name, count in {"epochs": epochs, "unroll": unroll, "draft_vocab": draft_vocab}.items():
        check_count(name, count, 1)
    tree = DynamicTree(check_count("nodes", nodes, 2, MAX_NODES))
    data: dict[str, Any] = {"prompts": prompts, "texts": texts, "eos": eos, "tokens": tokens}
    job = Job.start(
        key, model, target, taps=None, **data, checkpoints=checkpoints, progress=progress
    )
    token_ids = np.sort(job.ranking[:draft_vocab])
    config = _config(target, len(token_ids))
    frozen, length = _Frozen.of(job.training, target), job.training.labels.shape[1]
    parameters = fit.fit(
        job,
        _initial(np.random.default_rng(job.seed), Config(config), frozen),
        functools.partial(_loss, config=Config(config), unroll=unroll),
        frozen=frozen,
        batch_of=lambda rng, rows: (job.training.take(rows), rng.permutation(length).astype("i4")),
        examples=len(job.training.tokens),
        batch_size=_PASSAGES,
        epochs=epochs,
        learning_rate=_LEARNING_RATE,
        weight_decay=_WEIGHT_DECAY,
        settings=("eagle", unroll),
    )

    @jax.jit
    def folded(parameters: dict[str, Array], frozen: _Frozen, token_ids: Array) -> Eagle:
        layer = _layer(parameters, frozen, Config(config))
        head = frozen.output_matrix[token_ids].astype(jnp.float32) @ layer.head.weight
        layer = dataclasses.replace(layer, embedding=None, head=Dense(head), token_ids=None)  # type: ignore[arg-type]
        return jax.tree.map(lambda weight: weight.astype(frozen.embedding.dtype), layer)

    ids = jax.device_put(token_ids)
    layer = folded(parameters, frozen, ids)
    layer = dataclasses.replace(layer, embedding=Dense(target.embedding), token_ids=ids)
    held_out = (job.held_out.take([row]) for row in range(len(job.held_out.tokens)))
    return Trained(
        drafter=EagleDrafter(layer, tree),
        accuracies=fit.accuracies(_guess(layer, jax.device_put(each)) for each in held_out),
        held_out=job.held_out.size,
        _save=lambda path: save_eagle(path, layer, config, target),
    )


def _config(target: Target, draft_vocab: int) -> dict[str, Any]:
    """The layer's settings, as a published `config.json` has them."""
    width = target.embedding.shape[1]
    size = min(_HEAD_SIZE, width + width % 2)
    return {
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_hidden_layers": 1,
        "num_attention_heads": -(-width // size),
        "head_dim": size,
        "rms_norm_eps": 1e-6,
        "rope_theta": 100_000.0,
        "vocab_size": target.vocab_size,
        "draft_vocab_size": draft_vocab,
    }


class _Frozen(NamedTuple):
    """The model's matrices, and those that whiten each tap, the normed embedding and the head."""

    embedding: Float[Array, "vocab width"]
    output_matrix: Float[Array, "vocab output_width"]
    for_taps: Float32[Array, "taps tap_width tap_width"]
    for_embedding: Float32[Array, "width width"]
    for_output: Float32[Array, "output_width output_width"]

    @classmethod
    def of(cls, passages: Passages, target: Target) -> "_Frozen":
        places = np.argwhere(passages.labels[..., 0] >= 0)
        rows, columns = places[:: len(places) // 16384 + 1].T
        hidden = passages.hidden[rows, passages.prompt_length + columns].astype(np.float32)
        tokens, width = passages.labels[rows, columns, 0], target.output_matrix.shape[1]
        embedded = jax.device_get(target.embedding[tokens]).astype(np.float32)
        output = jax.device_get(target.output_matrix[tokens]).astype(np.float32)
        embedded = embedded / np.sqrt(np.square(embedded).mean(1, keepdims=True) + 1e-6)
        taps = np.split(hidden, 1 if hidden.shape[1] % width else hidden.shape[1] // width, axis=1)
        # A softmax ignores what all rows of the head share, so those are centred.
        matrices = (
            np.stack([*map(_whitening, taps)]),
            _whitening(embedded),
            _whitening(output - output.mean(0)),
        )
        return cls(target.embedding, target.output_matrix, *jax.device_put(matrices))


def _whitening(samples: Float32[np.ndarray, "samples width"]) -> Float32[np.ndarray, "width width"]:
    """A matrix `m` such that `m @ sample` has nearly uncorrelated numbers of about size 1."""
    if not np.isfinite(samples).all():
        raise ValueError("The model's hidden states or matrices are not finite on these tokens.")
    scales = np.sqrt(np.square(samples).mean(0))
    scales = np.maximum(scales, 0.1 * scales.mean() + 1e-12)
    moments = (samples / scales).T @ (samples / scales) / len(samples)
    variances, directions = np.linalg.eigh(moments.astype(np.float64))
    matrix = directions * (variances + _DAMPING) ** -0.5 @ directions.T
    return (matrix / scales).astype(np.float32)


def _initial(rng: np.random.Generator, config: Config, frozen: _Frozen) -> dict[str, Any]:
    """A token reaches the layer's output only through attention, so each starts by seeing itself.

    Keys equal queries, which gives a pair its highest score with itself, and values are embeddings.
    """
    width, inner = config.size("hidden_size"), config.size("intermediate_size")
    heads = config.size("num_attention_heads") * config.size("head_dim")

    def normal(outputs: int, inputs: int, scale: float = 1.0) -> np.ndarray:
        return rng.normal(0, scale * inputs**-0.5, (outputs, inputs))

    query, value = normal(heads, 2 * width), np.pad(np.eye(heads, width), ((0, 0), (0, width)))
    parameters = {
        "fc": normal(width, int(np.prod(frozen.for_taps.shape[:2])), scale=0.5),
        "query": query,
        "key_and_value": np.concatenate([query, value]),
        "output": np.eye(width, heads),
        "gate_and_up": normal(2 * inner, width),
        "down": np.zeros((width, inner)),
        "mix": np.zeros((frozen.output_matrix.shape[1], width)),
    }
    return {name: jax.device_put(each.astype(np.float32)) for name, each in parameters.items()}


def _layer(parameters: dict[str, Array], frozen: _Frozen, config: Config) -> Eagle:
    """The layer, whose head still lacks the model's output matrix."""
    width = config.size("hidden_size")
    norm = Norm(config.number("rms_norm_eps"), jnp.ones(width, jnp.float32))

    def on_inputs(weight: Array) -> Dense:
        return Dense(jnp.hstack([weight[:, :width] @ frozen.for_embedding, weight[:, width:]]))

    by_tap = parameters["fc"].reshape(width, len(frozen.for_taps), -1)
    return Eagle(
        embedding=Dense(frozen.embedding),
        fc=Dense(jnp.einsum("oti,tij->otj", by_tap, frozen.for_taps).reshape(width, -1)),
        embedding_norm=norm,
        feature_norm=norm,
        query=on_inputs(parameters["query"]),
        key_and_value=on_inputs(parameters["key_and_value"]),
        output=Dense(parameters["output"]),
        mlp_norm=norm,
        gate_and_up=Dense(parameters["gate_and_up"]),
        down=Dense(parameters["down"]),
        norm=norm,
        # Logits are sums over the width, and this keeps a step's change to them the same size.
        head=Dense(frozen.for_output.T @ parameters["mix"] * (4 * width**-0.5)),
        token_ids=jnp.zeros(0, jnp.int32),
        frequencies=rotary_frequencies(config),
    )


def unrolled(
    layer: Eagle, passages: Any, roots: Int32[Array, " length"], counts: Sequence[int]
) -> Iterator[tuple[Float[Array, "batch count _"], Labels]]:
    """The layer's logits at each depth of a draft, and their labels.

    A draft starts at each of `roots`, which are places in the answers, and is fed the passage's own
    tokens. It sees the pairs up to its root, and its own steps. `counts` says how many of the
    drafts go on to each depth.
    """
    tokens, start, batch = passages.tokens, passages.prompt_length, len(passages.tokens)
    features = layer.features(passages.hidden[:, :-1])
    positions = jnp.indices(features.shape[:2], jnp.int32)[1]
    keys, values = layer.keys_and_values(layer.inputs(tokens[:, 1:], features), positions)
    pairs = roots + start - 1
    sees = (positions[:, None] <= pairs[None, :, None]) & (tokens[:, None, :-1] >= 0)
    features, own = features[:, pairs], []
    for depth, count in enumerate(counts):
        features, at = features[:, :count], pairs[:count] + depth
        inputs = layer.inputs(tokens.at[:, at + 1].get(mode="clip"), features)
        query = layer.queries(inputs, jnp.tile(at, (batch, 1))) * layer.scale
        if depth:
            own.append(layer.keys_and_values(inputs, jnp.tile(at, (batch, 1))))
        scores = jnp.einsum("bqhd,bkhd->bqhk", query, keys)
        scores = jnp.where(sees[:, :count, None], scores, -1e4)
        among_own = [(query * key[:, :count]).sum(3, keepdims=True) for key, _ in own]
        weights = jax.nn.softmax(jnp.concatenate([*among_own, scores], axis=3))
        attended = jnp.einsum("bqhk,bkhd->bqhd", weights[..., len(own) :], values)
        for i, (_, value) in enumerate(own):
            attended += weights[..., i, None] * value[:, :count]
        features, places = layer.outputs(features, attended), roots[:count] + depth
        labels = passages.labels.at[:, places].get(mode="fill", fill_value=-1)
        yield (
            layer.logits(features),
            Labels(labels, passages.weights.at[:, places].get(mode="fill", fill_value=0)),
        )


def _loss(
    parameters: dict[str, Array],
    frozen: _Frozen,
    batch: tuple[Passages, Int32[Array, " length"]],
    rivals: Rivals,
    config: Config,
    unroll: int,
) -> Float32[Array, ""]:
    passages, roots = batch
    counts = [max(int(len(roots) * _GOING_ON**depth), 1) for depth in range(unroll)]
    steps = unrolled(_layer(parameters, frozen, config), passages, roots, counts)
    outputs, labels = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), *steps)
    return fit.cross_entropy(outputs, frozen.output_matrix, labels, rivals) / labels.weights.sum()


@jax.jit
def _guess(layer: Eagle, passages: Passages) -> tuple[Array, Array]:
    """The layer's best tokens at each depth after each token, and the model's best."""
    roots = jnp.arange(passages.labels.shape[1], dtype=jnp.int32)
    steps = unrolled(layer, passages, roots, [len(roots)] * _MEASURED_DEPTH)
    logits, labels = jax.tree.map(lambda *parts: jnp.stack(parts, axis=2)[0], *steps)
    best = head_top_k(logits, fit.RANKS)
    return jnp.where(best >= 0, layer.token_ids[best], -1), labels.tokens[..., 0]
