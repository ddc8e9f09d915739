import functools
import re
import time
from types import SimpleNamespace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdecode as jd
from jaxdecode._core.pytrees import replace
from jaxdecode.loops import adaptive, costs, speculation
from jaxdecode.loops.generate import choose_method
from jaxdecode.loops.method import take_steps
from jaxdecode.speculative.controller import Controller, Evidence, cost_table
from tests import decoders, eagles, toys
from tests.backends import ON_HOPPER
from tests.decoders import GREEDY, KEY, PROMPTS, VOCAB, WIDTH
from tests.marks import slow


def count(weights, token, position, cache):
    return 100 * jax.nn.one_hot((token + 1) % 9, 9), cache


COUNTER = jd.from_step(count)


def pretend_accelerator(monkeypatch, answer):
    for module in (adaptive, speculation):
        monkeypatch.setattr(module, "control", SimpleNamespace(on_accelerator=lambda: answer))


class Guesser(NamedTuple):
    """It is wrong until the output has so many tokens, and then right."""

    right_from: jax.Array

    def init(self, prompts, max_new_tokens):
        return None

    def propose(self, state, request):
        newest = jnp.take_along_axis(request.tokens, request.lengths[:, None] - 1, axis=1)
        error = (request.lengths[:, None] < self.right_from).astype(jnp.int32)
        return jd.Draft((newest + 1 + error + jnp.arange(request.max_drafts)[None]) % 9), None


def cost(output, extra):
    """What the pretended costs add up to, given that passes draft 0, 1, 3 or 7 tokens."""
    return int(output.target_calls.max()) + extra * np.asarray(output.drafted)[0, [0, 1, 3]].sum()


@pytest.mark.parametrize("batch", [1, 8])
def test_a_wrong_drafter_costs_little_and_a_right_one_is_used(pretend_costs, batch):
    def run(right_from):
        output = jd.speculative_generate(
            KEY,
            COUNTER,
            Guesser(jnp.int32(right_from)),
            [[0]] * batch,
            max_new_tokens=600,
            drafts="auto",
        )
        assert output.tokens[-1].tolist() == [(1 + i) % 9 for i in range(600)]
        return output

    for extra in (0.05, 0.3, 2.0):
        pretend_costs(extra)
        assert cost(run(right_from=600), extra) < 1.03 * 599
    pretend_costs(0.3)
    assert run(right_from=0).target_calls[0] < 85
    assert run(right_from=30 // batch).target_calls[0] < 300
    pretend_costs(0.7)  # Too dear for a drafter of the usual rate, so it has to be tried.
    assert run(right_from=0).target_calls[0] < 100


class Counted(Guesser):
    """Its state is how often it was called."""

    def init(self, prompts, max_new_tokens):
        return jnp.int32(0)

    def propose(self, state, request):
        return super().propose(state, request)[0], state + 1


@pytest.mark.skipif(ON_HOPPER, reason="a GPU chooses less often in a pause")
def test_a_run_of_plain_steps_skips_the_drafter_and_changes_no_choice(pretend_costs):
    pretend_costs(0.1)
    drafter, steps = Counted(jnp.int32(150)), 190
    stepped, _ = jd.speculative_init(
        KEY, COUNTER, drafter, [[0], [3]], max_new_tokens=600, drafts="auto"
    )
    copy = jax.tree.map(jnp.copy, stepped)
    run = take_steps(choose_method(COUNTER, drafter), copy, jnp.int32(steps))
    for _ in range(steps):
        stepped, _ = jd.speculative_step(COUNTER, drafter, stepped)
    jax.tree.map(np.testing.assert_array_equal, run.output, stepped.output)
    np.testing.assert_allclose(run._controller.evidence, stepped._controller.evidence, rtol=1e-5)
    assert run.output.accepted.any() and not run.done.any()
    assert run._drafter < steps // 3 and stepped._drafter == steps


@pytest.mark.heavy
def test_eagle_reads_a_gpus_run_of_plain_steps_as_it_reads_single_ones(
    tmp_path, pretend_costs, monkeypatch
):
    weights = decoders.weights()
    model = jd.from_decoder(eagles.tapped, weights, head=decoders.head)
    eagles.write(tmp_path, *eagles.checkpoint(WIDTH, 3 * WIDTH, VOCAB, range(VOCAB)))
    drafter = jd.models.load_eagle(tmp_path, model, tree=2, embedding=weights["tokens"])
    pretend_costs(9.0)
    stepped, _ = jd.speculative_init(
        KEY, model, drafter, PROMPTS, max_new_tokens=30, budget=[30, 17], drafts="auto"
    )
    with monkeypatch.context() as patch:
        pretend_accelerator(patch, True)
        steps = jax.jit(lambda method, *given: method.run(*given))
        run = steps(choose_method(model, drafter), stepped, jnp.int32(23))
    for _ in range(23):
        stepped, _ = jd.speculative_step(model, drafter, stepped)
    assert run.output.lengths.tolist() == [24, 17]
    np.testing.assert_array_equal(run.output.tokens, stepped.output.tokens)
    close = functools.partial(np.testing.assert_allclose, atol=1e-4)
    jax.tree.map(close, *((each._drafter, each._controller) for each in (run, stepped)))


def test_a_draft_models_cost_includes_reading_its_last_accepted_draft(pretend_costs):
    pretend_costs(0.1)
    drafter = jd.ModelDrafter(
        jd.from_decoder(decoders.scanned, decoders.weights(), head=decoders.head)
    )
    state, _ = jd.speculative_init(
        KEY, drafter.model, drafter, PROMPTS, GREEDY, max_new_tokens=9, drafts="auto"
    )
    timed = costs._endless_copy(state, cost_table({1: 1}, 7))
    proposal = jd.speculative_propose(drafter, timed)
    assert (proposal.tokens[:, 1] >= 0).all()
    assert (proposal._drafter.count - timed._drafter.count == 2).all()


def test_lookup_takes_a_wide_pass_only_on_a_long_match(pretend_costs, monkeypatch):
    pretend_accelerator(monkeypatch, False)
    pretend_costs(0.3)
    output = jd.speculative_generate(
        KEY, COUNTER, jd.PromptLookup(), [[0]], max_new_tokens=60, drafts="auto"
    )
    assert output.tokens[0].tolist() == [(1 + i) % 9 for i in range(60)]
    assert output.accepted[0, 14] and (output.drafted == output.accepted).all()
    assert output.drafted[0, 14] < output.drafted[0, 0] < output.target_calls[0] - 8


class Slow(NamedTuple):
    """A model that takes 30 ms for each token that it reads."""

    def prefill(self, prompts, max_new_tokens):
        return COUNTER.prefill(prompts, max_new_tokens)

    def decode(self, tokens, cache):
        return COUNTER.decode(self._wait(tokens), cache)

    def extend(self, tokens, cache):
        return COUNTER.extend(self._wait(tokens), cache)

    def drop(self, cache, counts):
        return COUNTER.drop(cache, counts)

    def _wait(self, tokens):
        def wait(tokens):
            time.sleep(0.03 * tokens.size)
            return tokens

        return jax.pure_callback(wait, jax.ShapeDtypeStruct(tokens.shape, tokens.dtype), tokens)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_costs_are_measured_once_and_are_those_of_narrower_passes(monkeypatch, wrap):
    monkeypatch.setattr(costs, "_measured", {})
    monkeypatch.setattr("tests.guard.is_interpreting", True)  # The callback runs on the host.

    def start(prompts):
        return jd.speculative_init(
            KEY, Slow(), Guesser(jnp.int32(0)), prompts, max_new_tokens=9, drafts="auto"
        )

    state, _ = wrap(start)(jnp.array([[0]]))
    np.testing.assert_allclose(
        state._controller.policy.costs[0, [0, 1, 3, 7]], [1, 2, 4, 8], rtol=0.4
    )
    assert state.output.tokens.tolist() == [[1] + [-1] * 8]
    monkeypatch.setattr(costs, "_measure", None)
    wrap(start)(jnp.array([[5]]))


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        *[("eagle", 1), slow("medusa", 1), slow("fixed tree", 1), ("lookup", 1)],
        *[("eagle", 3), slow("medusa", 3), ("fixed tree", 3), slow("lookup", 3)],
    ],
)
def test_every_size_gives_the_tokens_of_generate_in_slots(
    tmp_path, pretend_costs, monkeypatch, name, steps
):
    weights, params = decoders.weights(), jd.SamplingParams(temperature=0.7)
    model = jd.from_decoder(eagles.tapped, weights, head=decoders.head)
    eagles.write(tmp_path, *eagles.checkpoint(WIDTH, 3 * WIDTH, VOCAB, range(VOCAB)))
    heads, fixed = toys.random_heads(WIDTH, VOCAB), jd.Tree.from_choices([[0], [1], [2], [0, 0]])
    keys = jax.random.split(jax.random.key(1))
    expected = jd.generate(keys, model, PROMPTS, params, max_new_tokens=30).tokens
    drafter = {
        "eagle": jd.models.load_eagle(tmp_path, model, tree=4, embedding=weights["tokens"]),
        "medusa": jd.MedusaDrafter(heads, jd.DynamicTree(6, depth=2)),
        "fixed tree": jd.MedusaDrafter(heads, fixed),
        "lookup": jd.PromptLookup(corpus=expected),
    }[name]
    pretend_costs(0.0)
    pretend_accelerator(monkeypatch, False)
    sizes = {"num_slots": 2, "max_prompt_length": 6, "max_new_tokens": 30}
    slots = jd.slots_init(model, params, drafter=drafter, drafts="auto", **sizes)
    slots, _ = jd.slots_admit(keys, model, slots, [0, 1], PROMPTS, drafter=drafter)
    controller, step = slots._state._controller, 0
    pretend_accelerator(monkeypatch, True)  # Several steps then take a loop for each size.
    while not slots.finished.all():
        only = {controller.sizes[step % len(controller.sizes)].depth: 1}
        table = jnp.asarray(cost_table(only, controller.max_drafts))
        slots = replace(slots, _state=costs._with_table(slots._state, table))
        slots, step = jd.slots_step(model, slots, drafter=drafter, steps=steps)[0], step + 1
    output = slots._state.output
    np.testing.assert_array_equal(output.tokens, expected)
    assert output.accepted.any() and (output.drafted[:, 1] < output.drafted[:, 0]).all()


def test_a_step_that_may_be_plain_does_not_copy_eagles_cache(tmp_path, pretend_costs):
    weights, room = decoders.weights(), 1000
    model = jd.from_decoder(eagles.tapped, weights, head=decoders.head)
    eagles.write(tmp_path, *eagles.checkpoint(WIDTH, 3 * WIDTH, VOCAB, range(VOCAB)))
    drafter = jd.models.load_eagle(tmp_path, model, tree=2, embedding=weights["tokens"])
    pretend_costs(0.0)
    state, _ = jd.speculative_init(
        KEY, model, drafter, PROMPTS, GREEDY, max_new_tokens=room, drafts="auto"
    )
    steps = jax.jit(take_steps, donate_argnames="state")
    compiled = steps.lower(choose_method(model, drafter), state, jnp.int32(3)).compile()
    cache_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(state._drafter.cache))
    assert compiled.memory_analysis().temp_size_in_bytes < cache_bytes / 2


def test_a_step_that_may_be_plain_does_not_summarize_draft_logits(pretend_costs):
    config = {"model_type": "gpt2", "vocab_size": 37 * 128, "n_embd": 8, "n_layer": 1, "n_head": 1}
    model = jd.models.random_model(KEY, config)
    drafter = jd.ModelDrafter(model)
    pretend_costs(0.0)
    state, _ = jd.speculative_init(
        KEY, model, drafter, PROMPTS, GREEDY, max_new_tokens=9, drafts="auto", implementation="xla"
    )
    program = jax.jit(jd.speculative_step).lower(model, drafter, state).compile().as_text()
    branches, always_run = program.split("\nENTRY")
    blocks_of_logits = re.compile(r"f32\[\d+,37,128\]")
    assert blocks_of_logits.search(branches) and not blocks_of_logits.search(always_run)


def test_a_stream_measures_its_own_program_and_keeps_to_the_models_room():
    weights = decoders.weights()
    model = jd.from_decoder(decoders.scanned, weights, head=decoders.head, max_length=18)
    after = decoders.next_logits(decoders.full_pass(weights))
    options = {"max_new_tokens": 12, "drafts": "auto", "drafter": jd.ModelDrafter(model)}
    tokens = np.hstack([i.tokens for i in jd.stream(KEY, model, PROMPTS[:1], GREEDY, **options)])
    assert tokens[tokens >= 0].tolist() == decoders.greedy(after, PROMPTS[0], 12)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="drafts must be a number, 'auto' or a policy"):
        jd.speculative_generate(
            KEY, COUNTER, Guesser(jnp.int32(0)), [[0]], max_new_tokens=2, drafts="fast"
        )
    with pytest.raises(TypeError, match="DynamicTree is for EAGLE and Medusa"):
        jd.ModelDrafter(COUNTER, jd.DynamicTree(4))
    for sizes, name in [((1,), "num_nodes"), ((4, 4), "depth"), ((4, 2, 0), "width")]:
        with pytest.raises(ValueError, match=f"{name} must be"):
            jd.DynamicTree(*sizes)


@pytest.mark.parametrize(("batch", "depths"), [(1, [0, 15]), (8, [0, 3, 7, 15]), (200, [0, 1])])
def test_an_accelerator_skips_passes_that_cost_as_much_as_a_wider_one(monkeypatch, batch, depths):
    pretend_accelerator(monkeypatch, True)
    monkeypatch.setattr(costs, "_measured", {})
    timed = []
    monkeypatch.setattr(costs, "_measure", lambda *x: timed.append(x[2]) or np.ones(len(x[2])))
    prompts, options = [[*range(9)] * 3] * batch, {"max_new_tokens": 40, "drafts": "auto"}
    output = jd.speculative_generate(KEY, COUNTER, jd.PromptLookup(), prompts, **options)
    assert timed == [depths] and output.tokens[-1].tolist() == [i % 9 for i in range(40)]
    assert int(output.target_calls.max()) <= 40 / (1 + min(depths[-1], 8)) + 1


def test_a_few_slots_do_not_draft_for_what_only_the_average_row_gains():
    policy = jd.ThroughputPolicy([1, 1.3])
    facts = {"catches_up": False, "in_slots": True, "skips_narrow": False}
    controller = Controller.of(policy, None, (1,), 99, **facts)
    controller = replace(controller, evidence=Evidence(*jnp.float32([400, 1000, 0, 0])))
    for rows, running, length in [(16, 1, 1), (16, 16, 0), (64, 64, 1)]:
        assert controller.length(jnp.ones(rows, jnp.int32), jnp.arange(rows) < running) == length


def test_a_gpu_pauses_for_longer_after_many_failed_tries(pretend_costs, monkeypatch):
    pretend_accelerator(monkeypatch, True)
    pretend_costs(0.3)
    drafter, options = Guesser(jnp.int32(0)), {"max_new_tokens": 600, "drafts": "auto"}
    state, _ = jd.speculative_init(KEY, COUNTER, drafter, [[0]], **options)
    run = jax.jit(lambda state: choose_method(COUNTER, drafter).run(state, jnp.int32(65)))
    for misses, drafting_steps in [(2, 49), (3, 33), (5, 1)]:
        # This is just enough to pause, and 16 plain steps wear it down to less.
        evidence = Evidence(*jnp.float32([0, 4.2, 0, misses]))
        after = run(replace(state, _controller=replace(state._controller, evidence=evidence)))
        assert after.output.drafted[0, 0] == drafting_steps


def test_an_llm_remembers_failed_tries_until_it_gets_another_drafter(monkeypatch):
    monkeypatch.setattr(costs, "_measured", {})
    monkeypatch.setattr(costs, "_measure", lambda *x: 1 + 0.3 * np.arange(len(x[2])))
    llm = jd.LLM(COUNTER, drafter=Guesser(jnp.int32(99)))

    def misses_after_a_job():
        llm.generate(KEY, [[0]], max_new_tokens=20, drafts="auto")
        [evidence] = jax.device_get(list(llm._kept.evidence.values()))
        return evidence.misses

    first = misses_after_a_job()
    left = llm.stream(KEY, [[0]], max_new_tokens=20, drafts="auto")
    assert next(left).tokens and next(left).tokens  # Its steps donate their evidence.
    left.close()
    assert 2 < first <= misses_after_a_job() <= first + 1
    llm.model = COUNTER
    assert first < misses_after_a_job() <= first + 2
    llm.drafter = llm.drafter
    assert misses_after_a_job() == first


def test_one_early_miss_does_not_pause_a_drafter(pretend_costs):
    pretend_costs(0.5)
    drafter, options = Guesser(jnp.int32(2)), {"max_new_tokens": 60, "drafts": "auto"}
    output = jd.speculative_generate(KEY, COUNTER, drafter, [[0]], **options)
    assert output.drafted[0, 0] == output.target_calls[0]
