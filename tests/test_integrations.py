"""`LLM` in tunix and in lm-evaluation-harness. CI installs them in an environment of their own."""

import dataclasses
import json

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from scipy import special

import jaxdecode as jd
from tests import folders

lm_eval = pytest.importorskip("lm_eval")
rl_cluster = pytest.importorskip("tunix.rl.rl_cluster")


@pytest.fixture(autouse=True)
def their_settings():
    with (
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.debug_key_reuse(False),
    ):
        yield


def test_a_tunix_cluster_gets_its_own_samplers_tokens_and_its_trainers_logprobs():
    from tunix.models.qwen3 import model as qwen3
    from tunix.rl.rollout.base_rollout import RolloutConfig
    from tunix.tests.test_common import MockVocab

    from jaxdecode.integrations.tunix import Rollout

    sizes = {"num_layers": 2, "vocab_size": 22, "embed_dim": 16, "hidden_dim": 16, "head_dim": 8}
    config = qwen3.ModelConfig(**sizes, num_heads=2, num_kv_heads=1, rope_theta=100, norm_eps=1e-6)
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]).reshape(1, 1), ("fsdp", "tp"))
    greedy = RolloutConfig(
        max_tokens_to_generate=9, max_prompt_length=8, kv_cache_size=32, top_p=None, eos_tokens=[7]
    )

    def randomise(actor, seed):
        rng = np.random.default_rng(seed)
        draw = lambda old: jax.numpy.asarray(rng.normal(0, 0.5, old.shape), old.dtype)  # noqa: E731
        nnx.update(actor, jax.tree.map(draw, nnx.state(actor, nnx.Param)))

    def cluster_of(engine):
        with jax.set_mesh(mesh):
            actor = qwen3.Qwen3(config, rngs=nnx.Rngs(0))
        randomise(actor, seed=0)
        settings = rl_cluster.ClusterConfig(
            role_to_mesh=dict.fromkeys(rl_cluster.Role, mesh),
            rollout_engine=engine,
            training_config=rl_cluster.RLTrainingConfig(
                actor_optimizer=optax.sgd(0.1), eval_every_n_steps=1, max_steps=1
            ),
            rollout_config=greedy,
        )
        return rl_cluster.RLCluster(actor=actor, tokenizer=MockVocab(), cluster_config=settings)

    ours, theirs = cluster_of(Rollout), cluster_of("vanilla")
    prompts = ["hello world My name is", "Tunix", "input string", "there", "My library"]
    seen = []
    for seed in (1, 2):
        for cluster in (ours, theirs):
            randomise(cluster.actor_trainer.model, seed)
            cluster.sync_weights()
        found, expected = ours.generate(prompts), theirs.generate(prompts)
        seen.append([row.tolist() for row in found.tokens])
        # Its plain sampler drops the EOS, which its vLLM engine keeps.
        wanted = [[*row, 7][:9] for row in expected.tokens]
        assert seen[-1] == wanted and found.text == list(map(MockVocab().DecodeIds, wanted))
        assert (found.left_padded_prompt_tokens == expected.left_padded_prompt_tokens).all()
    assert seen[0] != seen[1] and len(set(map(len, seen[0] + seen[1]))) > 1

    sampling = dataclasses.replace(greedy, top_p=0.9, temperature=1.0, return_logprobs=True)
    drawn = ours.rollout.generate(prompts, sampling)
    tokens = np.array([np.pad(row, (0, 9 - len(row))) for row in drawn.tokens])
    scored = ours.rollout.get_per_token_logps(drawn.left_padded_prompt_tokens, tokens)
    for row, logprobs, wanted in zip(drawn.tokens, drawn.logprobs, scored, strict=True):
        count = [*row, 0].index(0)  # tunix masks a token 0 as padding.
        np.testing.assert_allclose(logprobs[:count], wanted[:count], atol=1e-4)
    assert drawn.text != ours.rollout.generate(prompts, sampling).text


def test_the_harness_scores_and_generates_as_plain_passes_do(tmp_path):
    from lm_eval.tasks import TaskManager

    import jaxdecode.integrations.lm_eval  # noqa: F401

    model = jd.models.load_model(folders.write(tmp_path))
    tokenizer = jd.models.load_tokenizer(tmp_path)

    def after(tokens):
        padded = np.array([tokens + [-1] * (64 - len(tokens))])
        return special.log_softmax(np.float64(model.prefill(padded, 1)[0][0]))

    def logprob(context, tokens):
        return sum(after(context + tokens[:i])[token] for i, token in enumerate(tokens))

    best = folders.WORDS[after([7, 8]).argmax()]
    rows = [{"q": "w1 w2", "choices": [best, "w9 w3"], "long": "w1 w5 w7 " * 23}]
    (data := tmp_path / "data.json").write_text(json.dumps(rows))
    shared = {"dataset_path": "json", "test_split": "train", "doc_to_text": "q"}
    shared["dataset_kwargs"] = {"data_files": str(data), "cache_dir": str(tmp_path / "cache")}
    kinds = {
        "multiple_choice": {"doc_to_choice": "choices", "doc_to_target": 0},
        "loglikelihood_rolling": {"doc_to_target": "long"},
        "generate_until": {
            "doc_to_target": "q",
            "generation_kwargs": {"until": ["never"], "max_gen_toks": 3},
        },
    }
    results = lm_eval.simple_evaluate(
        model="jaxdecode",
        model_args=f"pretrained={tmp_path}",
        tasks=[shared | {"task": kind, "output_type": kind} | own for kind, own in kinds.items()],
        task_manager=TaskManager(include_defaults=False),
        bootstrap_iters=0,
    )
    found = {kind: results["samples"][kind][0]["filtered_resps"] for kind in kinds}
    sums, are_greedy = zip(*found["multiple_choice"], strict=True)
    wanted = [logprob([7, 8], tokenizer.encode(choice)) for choice in rows[0]["choices"]]
    assert sums == pytest.approx(wanted, abs=1e-3) and are_greedy == (True, False)

    long = tokenizer.encode(rows[0]["long"])
    wanted = logprob([0], long[:64]) + logprob(long[4:64], long[64:])
    assert found["loglikelihood_rolling"] == pytest.approx([wanted], abs=1e-2)

    tokens = [7, 8]
    for _ in range(3):
        tokens.append(int(after(tokens).argmax()))
    assert found["generate_until"] == [tokenizer.decode(tokens[2:], after=[7, 8])]
