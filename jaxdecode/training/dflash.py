"""Training a block drafter: DFlash's layers, with DSpark's bias from the token before.

One pass learns from many blocks of each passage, at random anchors. To learn from little text, the
head and the bias are the model's own matrices behind small trained ones, and what the layers read
and write is whitened. All of that is folded into the weights. The drafter also learns to predict
the model's last hidden state, which tells it more than a token does.
"""

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Float32, Int32, PRNGKeyArray

from jaxdecode._core.arguments import check_count
from jaxdecode._core.indexing import get_in_rows
from jaxdecode._core.prompts import Prompts
from jaxdecode._core.tuning import quickly_compiled
from jaxdecode.attention import Heads
from jaxdecode.drafters.block import BlockDrafter
from jaxdecode.models.architectures.dflash import DFlash, Layer, Markov, Masking
from jaxdecode.models.architectures.layers import Dense, Norm
from jaxdecode.models.architectures.rotary import Rope
from jaxdecode.models.io.config import Config
from jaxdecode.models.io.dflash_files import layer_shapes, save_dflash, usual_tree
from jaxdecode.models.io.drafter_files import Target
from jaxdecode.speculative.candidates import head_top_k
from jaxdecode.training import fit
from jaxdecode.training.fit import Labels, Rivals
from jaxdecode.training.job import Job, Trained
from jaxdecode.training.passages import Passages, labels_at, last_hidden_at
from jaxdecode.training.scale import scale
from jaxdecode.training.whitening import (
    check_finite,
    on_host,
    sample_places,
    whitening,
    whitening_of_outputs,
    whitening_of_taps,
)
from jaxdecode.trees.choices import MAX_NODES

_WEIGHT_DECAY = 0.1
_HEAD_SIZE, _RANK, _SAMPLES = 64, 256, 16_384
_TOKENS_PER_ANCHOR = 3
_GAMMA = 4.0  # Place `k` of a block counts by `exp(-k / gamma)`, as few drafts get far.


def train_dflash(
    key: PRNGKeyArray,
    model: Any,
    *,
    prompts: Prompts | None = None,
    texts: Sequence[Sequence[int]] | None = None,
    eos: Any = None,
    tokens: int | None = None,
    epochs: int | None = None,
    block_size: int = 7,
    layers: int = 2,
    nodes: int = 16,
    draft_vocab: int | None = None,
    output_matrix: ArrayLike | None = None,
    embedding: ArrayLike | None = None,
    checkpoints: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Trained:
    """Trains a block drafter on a frozen model. `trained.drafter` drafts a dynamic tree.

    Args:
      key: as in `train_eagle`, and so are all the arguments that are not listed here.
      block_size: how many tokens one pass guesses.
      layers: the drafter's.
    """
    target = Target.of(model, output_matrix=output_matrix, embedding=embedding)
    check_count("layers", layers, 1)
    check_count("block_size", block_size, 1, 64)
    check_count("nodes", nodes, 2, MAX_NODES)
    data: dict[str, Any] = {"prompts": prompts, "texts": texts, "eos": eos, "tokens": tokens}
    data |= {"epochs": epochs, "draft_vocab": draft_vocab}
    job = Job.start(
        key, model, target, taps=None, **data, checkpoints=checkpoints, progress=progress
    )
    token_ids, rng = np.sort(job.draft_tokens), np.random.default_rng(job.seed)
    config = _config(target, len(token_ids), block_size, layers, mask_token=int(job.ranking[-1]))
    frozen = _Frozen.of(job.read(0), target)
    anchors = -(-job.held_out.labels.shape[1] // _TOKENS_PER_ANCHOR)
    trained = fit.fit(
        job,
        _random(rng, config, frozen),
        _loss,
        frozen=frozen,
        examples_of=functools.partial(fit.Examples.whole, places=anchors),
        count=lambda shard: len(shard.answers),
        batch_size=scale().passages,
        learning_rate=fit.muon_rate(target.embedding.shape[1]),
        optimizer_for=functools.partial(fit.muon, weight_decay=_WEIGHT_DECAY),
        settings=("dflash", block_size, layers),
    )
    network = _finished(trained, frozen, jax.device_put(token_ids))
    network = dataclasses.replace(network, embedding=Dense(target.embedding))
    accuracies = fit.accuracies(_guess(network, each) for each in job.each_held_out())
    return Trained(
        drafter=BlockDrafter(network, usual_tree(network, nodes)),
        accuracies=accuracies,
        held_out=job.held_out.size,
        _save=lambda path: save_dflash(path, network, config, accuracies, target),
    )


def _config(target: Target, draft_vocab: int, block_size: int, layers: int, mask_token: int) -> Any:
    """The settings, as speculators has them. With no layers named, the taps are EAGLE-3's."""
    width = target.embedding.shape[1]
    size = min(_HEAD_SIZE, width + width % 2)
    body = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": layers}
    body |= {"num_attention_heads": -(-width // size), "head_dim": size, "rope_theta": 100_000}
    return {
        "speculators_model_type": "dspark",
        "transformer_layer_config": body | {"vocab_size": target.vocab_size},
        "draft_vocab_size": draft_vocab,
        "block_size": block_size,
        "mask_token_id": mask_token,
        "markov_rank": min(_RANK, width),
        "enable_confidence_head": False,
        "has_shortcut": True,
    }


class _Frozen(NamedTuple):
    """The model's matrices, and those that whiten what the drafter reads and predicts."""

    embedding: Float[Array, "vocab width"]
    output_matrix: Float[Array, "vocab output_width"]
    for_taps: Float32[Array, "taps tap_width tap_width"]
    for_embedding: Float32[Array, "width width"]
    for_output: Float32[Array, "output_width output_width"]
    for_hidden: Float32[Array, "output_width output_width"]
    embedding_size: Float32[Array, ""]
    usual_hidden: Float32[Array, " output_width"]

    @classmethod
    def of(cls, passages: Passages, target: Target) -> "_Frozen":
        rows, columns, labels = sample_places(passages, target, _SAMPLES)
        hidden, last = on_host(passages.hidden, rows, columns), target.output_matrix.shape[1]
        taps = hidden[:, : hidden.shape[1] - last or None]
        embedded, outputs = on_host(target.embedding, labels), on_host(target.output_matrix, labels)
        check_finite(taps, embedded, outputs)
        found = (
            whitening_of_taps(taps, last),
            whitening(embedded),
            whitening_of_outputs(outputs),
            whitening(hidden[:, -last:]),
            np.sqrt(np.square(embedded).mean()),
            hidden[:, -last:].mean(0),
        )
        return cls(target.embedding, target.output_matrix, *jax.device_put(found))

    def fold(self, trained: DFlash) -> DFlash:
        """A drafter whose head, and whose bias from an embedding, give a last hidden state."""
        assert trained.markov is not None and trained.shortcut is not None
        by_tap = trained.fc.weight.reshape(len(trained.fc.weight), len(self.for_taps), -1)
        fc = jnp.einsum("oti,tij->otj", by_tap, self.for_taps).reshape(len(by_tap), -1)

        def to_output(small: Dense) -> Dense:  # A logit should not grow with the width.
            return Dense(self.for_output.T @ small.weight * (2 * len(self.for_output) ** -0.5))

        def scaled(layer: Layer) -> Layer:  # The residual stream starts as large as an embedding.
            down, output = (
                Dense(x.weight * self.embedding_size) for x in (layer.down, layer.output)
            )
            return dataclasses.replace(layer, down=down, output=output)

        # The bias's first factor is always 1 and adds the mean hidden state, whose logits say how
        # common each token is. If the layers had to supply that, it would drown out their input.
        first = jnp.eye(1, len(trained.markov.embedding.weight), dtype=jnp.float32)[0]
        latent = (1 - first[:, None]) * trained.markov.embedding.weight @ self.for_embedding
        bias_head = to_output(trained.markov.head).weight + jnp.outer(self.usual_hidden, first)
        return dataclasses.replace(
            trained,
            embedding=Dense(self.embedding),
            fc=Dense(fc),
            shortcut=Dense(trained.shortcut.weight * self.embedding_size),
            layers=tuple(map(scaled, trained.layers)),
            head=to_output(trained.head),
            markov=Markov(Dense(latent, first), Dense(bias_head)),
        )


def _random(rng: np.random.Generator, settings: dict[str, Any], frozen: _Frozen) -> DFlash:
    """What training starts from, which guesses the commonest tokens."""
    config = Config(settings | settings["transformer_layer_config"])
    width, rank, last = (
        config.size("hidden_size"),
        config.size("markov_rank"),
        len(frozen.for_output),
    )

    def part(*shape: int, size: float = 1.0) -> Any:
        if len(shape) == 1:
            return Norm(1e-6, np.ones(shape, np.float32))  # type: ignore[arg-type]
        return Dense(np.float32(rng.normal(0, size * shape[1] ** -0.5, shape)))  # type: ignore[arg-type]

    def layer() -> Layer:
        shapes = layer_shapes(config)
        shapes |= {name: (2 * shapes[name][0], width) for name in ("key_and_value", "gate_and_up")}
        return Layer(
            **{name: part(*shape, size=name != "down") for name, shape in shapes.items()},
            masking=Masking(from_anchor=True),
        )

    return DFlash(
        embedding=None,  # type: ignore[arg-type]
        fc=part(width, len(frozen.for_taps) * frozen.for_taps.shape[1]),
        feature_norm=part(width),
        layers=tuple(layer() for _ in range(config.size("num_hidden_layers"))),
        norm=part(width),
        head=part(last, width, size=0),
        markov=Markov(part(rank, width), part(last, rank, size=0)),
        token_ids=None,
        rope=Rope.of(config),
        taps=None,
        block_size=config.size("block_size"),
        mask_token=settings["mask_token_id"],
        guesses_next=True,
        shortcut=Dense(np.tile(np.eye(width, dtype=np.float32), (config.size("block_size"), 1))),  # type: ignore[arg-type]
    )


def in_blocks(
    network: DFlash, passages: Any, anchors: Int32[Array, "batch blocks"]
) -> tuple[Float[Array, "batch blocks depth width"], Int32[Array, "batch blocks depth"]]:
    """The outputs for a block at each of these places of the answers, and the token before each."""
    tokens, columns = passages.tokens, passages.prompt_length + anchors
    positions = jnp.indices(tokens.shape, jnp.int32)[1]
    features = network.features(passages.hidden[..., : network.fc.weight.shape[1]])
    context = network.keys_and_values(features, positions)
    sees = (positions[:, None] < columns[..., None]) & (tokens[:, None] >= 0)

    def attend(layer: int, *block: Heads) -> Heads:
        query, key, value = (x.reshape(*anchors.shape, -1, *x.shape[2:]) for x in block)
        (keys, values), query = context[layer], query * query.shape[4] ** -0.5
        earlier = jnp.where(
            sees[:, :, None, None], jnp.einsum("baqhd,bkhd->baqhk", query, keys), -1e4
        )
        own = jnp.einsum("baqhd,bakhd->baqhk", query, key)
        weights = jax.nn.softmax(jnp.concatenate([own, earlier], axis=4))
        seen = jnp.einsum("baqhk,bakhd->baqhd", weights[..., : own.shape[4]], value)
        seen += jnp.einsum("baqhk,bkhd->baqhd", weights[..., own.shape[4] :], values)
        return seen.reshape(block[0].shape)

    blocks = get_in_rows(tokens, columns), columns, get_in_rows(features, columns - 1, 0)
    return network.outputs(*blocks, attend), get_in_rows(tokens, _places(network, columns))


def _places(
    network: DFlash, anchors: Int32[Array, "batch blocks"]
) -> Int32[Array, "batch blocks depth"]:
    return anchors[..., None] + jnp.arange(network.depth, dtype=jnp.int32)[None, None]


def _loss(trained: DFlash, frozen: _Frozen, batch: Any, rivals: Rivals) -> Float32[Array, ""]:
    network, (passages, anchors) = frozen.fold(trained), batch
    assert network.markov is not None
    outputs, before = in_blocks(network, passages, anchors)
    embedded = network.embedding.embed(jnp.maximum(before, 0)).astype(jnp.float32)
    features = network.head(outputs) + network.markov.head(network.markov.embedding(embedded))
    labels, weights = labels_at(passages, places := _places(network, anchors))
    weights *= np.exp(-np.arange(network.depth, dtype=np.float32) / _GAMMA)[None, None, :, None]
    total = fit.cross_entropy(features, frozen.output_matrix, Labels(labels, weights), rivals)
    errors = (features - last_hidden_at(passages, places, features.shape[3])) @ frozen.for_hidden.T
    total += (jnp.square(errors).mean(3) * weights.sum(3)).sum()
    return total / jnp.maximum(weights.sum(), 1)


@quickly_compiled
def _finished(trained: DFlash, frozen: _Frozen, token_ids: Int32[Array, " draft_vocab"]) -> DFlash:
    """In the model's dtype, with a head and a bias that give logits, and no embedding."""
    network: Any = dataclasses.replace(frozen.fold(trained), embedding=None)  # type: ignore[arg-type]
    rows = frozen.output_matrix[token_ids].astype(jnp.float32)
    table = network.markov.embedding(frozen.embedding.astype(jnp.float32))
    markov = Markov(Dense(table), Dense(rows @ network.markov.head.weight))
    network = dataclasses.replace(network, head=Dense(rows @ network.head.weight), markov=markov)
    network = jax.tree.map(lambda weight: weight.astype(frozen.embedding.dtype), network)
    return dataclasses.replace(network, token_ids=token_ids)


@quickly_compiled
def _guess(network: Any, passages: Passages) -> tuple[Array, Array]:
    """The best tokens at each depth, given the right ones before it, and the model's best."""
    anchors = jnp.indices(passages.labels.shape[:2], jnp.int32)[1]
    outputs, before = (each[0] for each in in_blocks(network, passages, anchors))
    best = head_top_k(network.logits(outputs) + network.markov(None, before, outputs)[1], fit.RANKS)
    right = labels_at(passages, _places(network, anchors))[0][0, ..., 0]
    return jnp.where(best >= 0, network.token_ids[best], -1), right
