"""Training an EAGLE-3 layer (Li et al., 2025).

Deeper in a draft the layer reads its own output, so training unrolls it in the same way, which the
paper calls training-time test. The rest is there to learn much from little text: the layer starts
as a linear fit, it also learns to predict the model's last hidden state as the first EAGLE did,
and its head is the model's own behind a trained square matrix, which is folded in at the end.
"""

import dataclasses
import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Float32, Int32, PRNGKeyArray

from jaxdecode._core.arguments import check_count
from jaxdecode._core.indexing import get_in_rows
from jaxdecode._core.prompts import Prompts
from jaxdecode._core.tuning import quickly_compiled
from jaxdecode.drafters.eagle import EagleDrafter
from jaxdecode.models.architectures.eagle import Eagle
from jaxdecode.models.architectures.layers import Dense
from jaxdecode.models.io.config import Config
from jaxdecode.models.io.drafter_files import Target
from jaxdecode.models.io.eagle_files import save_eagle
from jaxdecode.speculative.candidates import head_top_k
from jaxdecode.training import fit
from jaxdecode.training.eagle_start import Start
from jaxdecode.training.fit import Labels, Rivals
from jaxdecode.training.job import Job, Trained
from jaxdecode.training.passages import Passages, labels_at, last_hidden_at
from jaxdecode.training.scale import scale
from jaxdecode.trees.choices import MAX_NODES
from jaxdecode.trees.dynamic import DynamicTree

_WEIGHT_DECAY = 0.3
_MOST_ROOTS = 256  # How many drafts a step starts in each passage, at most.
_HEAD_SIZE, _MEASURED_DEPTH = 64, 4
# Each unrolled step goes on from this share of the drafts before it, as few drafts get that far.
_GOING_ON = 0.5
_HIDDEN_WEIGHT = 2.0  # Of the squared error of the last hidden state, beside the cross-entropy.


def train_eagle(
    key: PRNGKeyArray,
    model: Any,
    *,
    prompts: Prompts | None = None,
    texts: Sequence[Sequence[int]] | None = None,
    eos: Any = None,
    tokens: int | None = None,
    epochs: int | None = None,
    unroll: int = 7,
    nodes: int = 16,
    draft_vocab: int | None = None,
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
      texts: token lists to learn from instead, which are cut as long as answers can be: 128
        tokens on a CPU, and 512 on an accelerator.
      eos: an id or a list of ids that end an answer, if not the model's own.
      tokens: how many to learn from, at most. By default it is 150,000 on a CPU, and otherwise 6
        million. Their hidden states are held on the device 2 GiB at a time.
      epochs: passes over them, by default 3.
      unroll: how many tokens ahead the layer learns to draft.
      nodes: the size of the drafter's tree, with its root.
      draft_vocab: the drafter guesses among so many of the commonest tokens: by default 8,192 on
        a CPU, and otherwise 16,384.
      output_matrix: the model's map from its last hidden state to its logits, `[vocab, width]`,
        unless it comes from `load_model`.
      embedding: the same for its embedding, if that differs.
      checkpoints: a folder for the work so far. The same call goes on from there, and gives what
        an unbroken run gives. Delete it once the result is saved.
      progress: shows bars on standard error.
    """
    target = Target.of(model, output_matrix=output_matrix, embedding=embedding)
    check_count("unroll", unroll, 1)
    tree = DynamicTree(check_count("nodes", nodes, 2, MAX_NODES))
    data: dict[str, Any] = {"prompts": prompts, "texts": texts, "eos": eos, "tokens": tokens}
    data |= {"epochs": epochs, "draft_vocab": draft_vocab}
    job = Job.start(
        key, model, target, taps=None, **data, checkpoints=checkpoints, progress=progress
    )
    token_ids = np.sort(job.draft_tokens)
    config = _config(target, len(token_ids))
    start = Start.fit(np.random.default_rng(job.seed), job.read(0), target, Config(config))
    changes = fit.fit(
        job,
        start.no_changes(),
        functools.partial(_loss, unroll=unroll),
        frozen=(start, target.output_matrix),
        examples_of=functools.partial(fit.Examples.whole, places=_MOST_ROOTS),
        count=lambda shard: len(shard.answers),
        batch_size=scale().passages,
        learning_rate=fit.muon_rate(target.embedding.shape[1]),
        optimizer_for=functools.partial(fit.muon, weight_decay=_WEIGHT_DECAY),
        settings=("eagle", unroll),
    )
    ids = jax.device_put(token_ids)
    layer = _finished(start, changes, target.output_matrix[ids])
    layer = dataclasses.replace(layer, embedding=Dense(target.embedding), token_ids=ids)
    accuracies = fit.accuracies(_guess(layer, each) for each in job.each_held_out())
    return Trained(
        drafter=EagleDrafter(layer, tree),
        accuracies=accuracies,
        held_out=job.held_out.size,
        _save=lambda path: save_eagle(path, layer, config, accuracies, target),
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
        "norm_before_residual": True,
        "rope_theta": 100_000.0,
        "vocab_size": target.vocab_size,
        "draft_vocab_size": draft_vocab,
    }


def unrolled(
    layer: Eagle, passages: Any, roots: Int32[Array, "batch roots"], counts: Sequence[int]
) -> Iterator[tuple[Float[Array, "batch count width"], Int32[Array, "batch count"]]]:
    """The layer's outputs at each depth of a draft, and the places of their labels.

    A draft starts at each of `roots`, which are places in the answers, and is fed the passage's own
    tokens. It sees the pairs up to its root, and its own steps. `counts` says how many of the
    drafts go on to each depth.
    """
    tokens, start = passages.tokens, passages.prompt_length
    features = layer.features(passages.hidden[:, :-1, : layer.fc.weight.shape[1]])
    positions = jnp.indices(features.shape[:2], jnp.int32)[1]

    def keys_and_values(inputs: Array, positions: Array) -> list[Array]:
        sharing = 2 * len(layer.query.weight) // len(layer.key_and_value.weight)
        return [jnp.repeat(x, sharing, axis=2) for x in layer.keys_and_values(inputs, positions)]

    keys, values = keys_and_values(layer.inputs(tokens[:, 1:], features), positions)
    pairs = roots + start - 1
    sees = (positions[:, None] <= pairs[..., None]) & (tokens[:, None, :-1] >= 0)
    features, own = get_in_rows(features, pairs, 0), []
    for depth, count in enumerate(counts):
        features, at = features[:, :count], pairs[:, :count] + depth
        inputs = layer.inputs(get_in_rows(tokens, at + 1), features)
        query = layer.queries(inputs, at) * layer.scale
        if depth:
            own.append(keys_and_values(inputs, at))
        scores = jnp.einsum("bqhd,bkhd->bqhk", query, keys)
        scores = jnp.where(sees[:, :count, None], scores, -1e4)
        among_own = [(query * key[:, :count]).sum(3, keepdims=True) for key, _ in own]
        weights = jax.nn.softmax(jnp.concatenate([*among_own, scores], axis=3))
        attended = jnp.einsum("bqhk,bkhd->bqhd", weights[..., len(own) :], values)
        for i, (_, value) in enumerate(own):
            attended += weights[..., i, None] * value[:, :count]
        features = layer.outputs(inputs, features, attended)
        yield features, roots[:, :count] + depth


def _loss(
    changes: dict[str, Array],
    frozen: tuple[Start, Float[Array, "vocab output_width"]],
    batch: tuple[Any, Int32[Array, "batch roots"]],
    rivals: Rivals,
    unroll: int,
) -> Float32[Array, ""]:
    (start, output_matrix), (passages, roots) = frozen, batch
    counts = [max(int(roots.shape[1] * _GOING_ON**depth), 1) for depth in range(unroll)]
    layer = start.changed(changes)
    outputs, places = zip(*unrolled(layer, passages, roots, counts), strict=True)
    normed, at = layer.norm(jnp.concatenate(outputs, axis=1)), jnp.hstack(places)
    labels = Labels(*labels_at(passages, at))
    tokens_loss = fit.cross_entropy(layer.head(normed), output_matrix, labels, rivals)
    wanted = last_hidden_at(passages, at, output_matrix.shape[1]) @ start.for_hidden.T
    hidden_loss = (jnp.square(normed - wanted).mean(2) * labels.weights.sum(2)).sum()
    return (tokens_loss + _HIDDEN_WEIGHT * hidden_loss) / jnp.maximum(labels.weights.sum(), 1)


@quickly_compiled
def _finished(
    start: Start, changes: dict[str, Array], output_rows: Float[Array, "draft_vocab output_width"]
) -> Eagle:
    """The weights in the model's dtype, with a head that gives logits, and no embedding."""
    layer = start.changed(changes)
    head = Dense(output_rows.astype(jnp.float32) @ layer.head.weight)
    layer = dataclasses.replace(layer, embedding=None, head=head, token_ids=None)  # type: ignore[arg-type]
    return jax.tree.map(lambda weight: weight.astype(start.layer.embedding.weight.dtype), layer)


@quickly_compiled
def _guess(layer: Eagle, passages: Passages) -> tuple[Array, Array]:
    """The layer's best tokens at each depth after each token, and the model's best."""
    roots = jnp.indices(passages.labels.shape[:2], jnp.int32)[1]
    steps = unrolled(layer, passages, roots, [roots.shape[1]] * _MEASURED_DEPTH)
    outputs, places = zip(*steps, strict=True)
    best = head_top_k(layer.logits(jnp.stack(outputs, axis=2)[0]), fit.RANKS)
    right = labels_at(passages, jnp.stack(places, axis=2))[0][0, ..., 0]
    return jnp.where(best >= 0, layer.token_ids[best], -1), right
