"""Whatever the scheduler does, an answer is that of the whole loop for its request alone."""

import functools
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxdecode as jd
from jaxdecode.llm import device, pages, scheduler
from tests import toys
from tests.marks import slow

KEY, PARAMS, LONGEST, NEW = jax.random.key(0), jd.SamplingParams(temperature=0.9, top_k=20), 90, 40
CONFIG = toys.TINY_LLAMA | {"max_position_embeddings": 256}
MODEL = jd.models.random_model(KEY, CONFIG)
MEDUSA = jd.MedusaDrafter(toys.random_heads(32, 50), jd.Tree.from_choices([[0], [1], [0, 0]]))


def alone(prompt, key, model=MODEL, params=PARAMS, budget=NEW, eos=-1):
    """From `generate`, at one shape for all."""
    padded = np.array([prompt + [-1] * (LONGEST - len(prompt))], np.int32)
    output = jd.generate(key, model, padded, params, max_new_tokens=NEW, budget=budget, eos=eos)
    return [
        np.asarray(x[0, : output.lengths[0]]).tolist() for x in (output.tokens, output.logprobs)
    ]


def random_requests(seed, count):
    """Their prompts share starts of all lengths, and some are the same."""
    rng = np.random.default_rng(seed)
    texts = rng.integers(0, rng.choice([3, 50]), size=(3, 70)).tolist()
    for _ in range(count):
        shared = texts[rng.integers(3)][: rng.choice([1, 16, 32, rng.integers(1, 70)])]
        own = rng.integers(0, 50, rng.choice([0, rng.integers(20)])).tolist()
        params = jd.SamplingParams(temperature=rng.choice([0, 0.7, 1.5]), top_k=rng.choice([0, 5]))
        options = {
            "params": params,
            "eos": int(rng.integers(50)),
            "budget": int(rng.integers(1, NEW)),
        }
        yield shared + own, {"key": jax.random.key(rng.integers(2**31)), **options}


def assert_no_page_is_held(llm):
    cache = llm._kept.cache
    assert cache.pages.free == cache.pages.count and not any(cache.pages._users)


@pytest.mark.parametrize(
    "drafter", [None, jd.PromptLookup(), MEDUSA], ids=["plain", "chain", "tree"]
)
def test_random_requests_in_a_cache_that_is_far_too_small(drafter, monkeypatch):
    pauses, release = [], scheduler.Scheduler._release_pages

    def spy(self, row):
        pauses.append(not row.is_done)
        release(self, row)

    monkeypatch.setattr(scheduler.Scheduler, "_release_pages", spy)
    llm, cached = jd.LLM(MODEL, drafter=drafter, cache_tokens=144), 0
    for seed in range(4):
        cases = list(random_requests(seed, 30))
        requests = [jd.Request(prompt, max_new_tokens=NEW, **own) for prompt, own in cases]
        for answer, (prompt, own) in zip(llm.generate(KEY, requests), cases, strict=True):
            tokens, logprobs = alone(prompt, **own)
            assert answer.tokens == tokens
            np.testing.assert_allclose(answer.logprobs, logprobs, atol=1e-4)
            cached += answer.cached_tokens
        assert_no_page_is_held(llm)
    assert sum(pauses) > 5 and cached > 500


def test_a_request_that_fills_the_cache_with_nan_spoils_no_other():
    decoder = MODEL.decoder  # It has no check of a token's id, and reads one that it lacks as NaN.
    llm, good = jd.LLM(decoder, cache_tokens=144), [[5] * 20, [7, 8]]
    for _ in range(2):
        prompts = [[99] * 60, good[0], [5] * 16 + [99] * 40, good[1], [99] * 3]
        answers = llm.generate(
            KEY, [jd.Request(p, key=KEY) for p in prompts], PARAMS, max_new_tokens=NEW
        )
        assert [each.tokens for each in answers[1::2]] == [alone(p, KEY)[0] for p in good]
        assert all(
            x.finish_reason == jd.FinishReason.INVALID and "NaN" in x.error for x in answers[::2]
        )


@pytest.mark.parametrize("samples", [None, 3])
def test_a_list_gives_what_generate_gives_for_it_and_shares_its_prefixes(samples):
    system = list(range(36)) * 2  # Long enough to be read once for all rows.
    prompts, llm = [[*system, i] for i in range(5)], jd.LLM(MODEL)
    options = {"max_new_tokens": 9, "num_samples": samples}
    answers = np.ravel(llm.generate(KEY, prompts, PARAMS, **options))
    expected = jd.generate(KEY, MODEL, prompts, PARAMS, **options).tokens.reshape(-1, 9)
    assert [each.tokens for each in answers] == expected.tolist()
    assert [each.cached_tokens for each in answers] == [0] + [64] * (len(answers) - 1)

    # The next turn of a chat finds the last answer too.
    turn = prompts[0] + answers[0].tokens + [1, 2]
    [again] = llm.generate(KEY, [turn], PARAMS, max_new_tokens=NEW)
    assert (again.cached_tokens, again.tokens) == (80, alone(turn, KEY)[0])


def test_new_weights_drop_the_cache_and_a_second_job_compiles_nothing(compilations):
    model = jd.models.random_model(jax.random.key(1), CONFIG | {"intermediate_size": 40})
    other = jd.models.random_model(jax.random.key(2), CONFIG | {"intermediate_size": 40})
    llm, prompts = jd.LLM(model), [prompt for prompt, _ in random_requests(0, 40)]
    compilations.clear()
    llm.generate(KEY, prompts, PARAMS, max_new_tokens=list(range(1, 41)))
    assert 5 < len(compilations) <= 12

    long = list(range(45))
    expected = alone(long, KEY, other)[0]
    compilations.clear()
    llm.generate(KEY, [long, [3]], jd.SamplingParams(top_p=0.5), max_new_tokens=100, eos=4)
    llm.model = other
    [answer] = llm.generate(KEY, [long], PARAMS, max_new_tokens=NEW)
    assert (answer.cached_tokens, answer.tokens, compilations) == (0, expected, [])

    other.weights.embedding[...] *= 2  # An optimizer changes an NNX module in place.
    [answer] = llm.generate(KEY, [long], PARAMS, max_new_tokens=NEW)
    assert (answer.cached_tokens, answer.tokens) == (0, alone(long, KEY, other)[0])


def test_a_later_job_takes_earlier_programs_only_for_the_same_model_and_settings(monkeypatch):
    def always(token):
        def step(weights, _, position, cache):
            is_set = jax.config.jax_default_matmul_precision == "bfloat16"
            return weights.at[token + is_set].set(99), cache

        return jd.from_step(step, jnp.zeros(5), init_cache=lambda *_: jnp.zeros(1))

    def answer():
        return llm.generate(KEY, [[0]], max_new_tokens=2)[0].tokens

    llm = jd.LLM(always(1))
    assert answer() == [1, 1]
    with monkeypatch.context() as patch:
        patch.delattr(device.Device, "_compile")
        assert answer() == [1, 1]
    with jax.default_matmul_precision("bfloat16"):
        assert answer() == [2, 2]
    llm.model = always(3)
    assert answer() == [3, 3]


def test_the_cache_keeps_its_pages_when_it_grows():
    llm, long = jd.LLM(MODEL), list(range(45))
    llm.generate(KEY, [long], PARAMS, max_new_tokens=2)
    before = llm._kept.cache.pages.count
    first = llm.generate(KEY, [long] + [[1]] * 9, PARAMS, max_new_tokens=NEW)[0]
    assert llm._kept.cache.pages.count > before
    assert (first.cached_tokens, first.tokens) == (32, alone(long, KEY)[0])


def test_streams_join_to_their_answers_and_can_be_left_or_interleaved():
    llm, prompts = jd.LLM(MODEL), [list(range(20 + i)) for i in range(6)]
    run = functools.partial(llm.stream, KEY, prompts, PARAMS, max_new_tokens=NEW)
    answers = llm.generate(KEY, prompts, PARAMS, max_new_tokens=NEW)
    for events in zip(*zip(run(), run(), strict=True), strict=True):
        for index, answer in enumerate(answers):
            *earlier, last = own = [event for event in events if event.index == index]
            assert [token for event in own for token in event.tokens] == answer.tokens
            assert last.answer.tokens == answer.tokens and last.text is None
            assert earlier and not any(event.answer for event in earlier)
    events = run()
    next(events)
    events.close()
    assert_no_page_is_held(llm)
    again = llm.generate(KEY, prompts, PARAMS, max_new_tokens=NEW)
    assert [each.tokens for each in again] == [each.tokens for each in answers]


def test_a_job_that_is_interrupted_leaves_no_unwritten_page(monkeypatch):
    llm, long = jd.LLM(MODEL), list(range(45))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(scheduler.Engine, "read", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        llm.generate(KEY, [long], PARAMS, max_new_tokens=NEW)
    assert llm.generate(KEY, [long], PARAMS, max_new_tokens=NEW)[0].tokens == alone(long, KEY)[0]


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        ([], "empty"),
        ([1] * 200, "too long: it has 200 tokens, and within cache_tokens=144"),
        (jd.Request([1] * 100, max_new_tokens=46), "room for 45"),
        ([1, -2], "-2"),
        ([1, 50], "50"),
        ([1.5], "token ids"),
        (None, "token ids"),
        ("text", "tokenizer"),
        (jd.Request([1], stop="a"), "tokenizer"),
        (jd.Request([1], top_n=51), "top_n"),
        (jd.Request([1], max_new_tokens=0), "max_new_tokens"),
        (jd.Request([1], key=3), "key"),
        (jd.Request([1], drafts=2), "nothing drafts"),
        (jd.Request([1], vocab_size=99), "vocab_size"),
    ],
)
def test_a_request_that_cannot_run_is_refused_and_the_others_go_on(request_, cause):
    llm = jd.LLM(MODEL, cache_tokens=144)
    good, bad = llm.generate(KEY, [[1, 2], request_], PARAMS, max_new_tokens=5)
    assert good.tokens == alone([1, 2], KEY, budget=5)[0] and good.error is None
    assert (bad.finish_reason, bad.tokens) == (jd.FinishReason.INVALID, []) and cause in bad.error


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"prompts": "text"}, "Wrap it"),
        ({"prompts": [1, 2]}, "Wrap it"),
        ({"key": 0}, "key"),
        ({"params": jd.SamplingParams(temperature=[1, 1, 1])}, "params.temperature"),
        ({"max_tokens": 3}, "max_tokens is not an option"),
        ({"max_new_tokens": 1.5}, "max_new_tokens"),
        ({"grammar": "a+"}, "tokenizer"),
        ({"vocab_size": 99}, "vocab_size"),
    ],
)
def test_a_bad_call_raises(arguments, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        jd.LLM(MODEL).generate(**{"key": KEY, "prompts": [[1], [2]]} | arguments)


def test_with_no_limit_an_answer_takes_the_room_that_is_left():
    for llm, total in [(jd.LLM(MODEL, cache_tokens=144), 145), (jd.LLM(MODEL), 257)]:
        [answer] = llm.generate(KEY, [[1] * 100], PARAMS)
        assert (len(answer.tokens), answer.finish_reason) == (total - 100, jd.FinishReason.LENGTH)
    assert llm.generate(KEY, []) == []


@pytest.mark.heavy
@pytest.mark.parametrize("kind", [AxisType.Explicit, slow(AxisType.Auto)])
def test_on_a_mesh(kind):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind,) * 2, devices=jax.devices("cpu")[:4])
    llm = jd.LLM(jd.models.random_model(KEY, CONFIG, mesh=mesh), cache_tokens=144)
    cases = list(random_requests(0, 4))
    answers = llm.generate(KEY, [jd.Request(prompt, **own) for prompt, own in cases])
    assert [each.tokens for each in answers] == [alone(prompt, **own)[0] for prompt, own in cases]
    for array in jax.tree.leaves(llm._kept.cache.arrays):
        assert array.addressable_shards[0].data.shape[2] == 1  # Of two heads.


def test_the_least_recently_used_pages_go_first_and_a_texts_last_before_its_first():
    allocator, texts = pages.Allocator(2), [[1, 2, 3, 4], [5, 6, 7, 8]]
    allocator.grow(5)
    for text in texts:
        allocator.release(allocator.take(text, 4, spare=0)[0])
    assert allocator.take([9] * 4, 4, spare=4) is None
    allocator.release(allocator.take([9] * 4, 4, spare=0)[0])
    assert [allocator.take(text, 4, spare=0)[1] for text in texts[::-1]] == [4, 2]


def test_a_page_that_outlasted_the_one_before_it_is_not_shared():
    allocator = pages.Allocator(2)
    allocator.grow(3)
    first = allocator.take([1, 2], 0, spare=0).pages
    allocator.take([1, 2, 3, 4], 0, spare=0)  # It has its own copy of that page, and a second.
    allocator.release(first)
    allocator.take([9, 9], 0, spare=0)  # This evicts the first page.
    allocator.grow(9)
    assert allocator.take([1, 2], 2, spare=0).cached == 0
    assert allocator.take([1, 2, 3, 4], 4, spare=0).cached == 2


def test_ten_times_the_requests_take_ten_times_the_calls_and_memory(monkeypatch):
    def model(weights, tokens, positions, attention):
        x = weights[tokens][:, :, None]
        return attention(x, x, x)[:, :, 0]

    calls, call = [], scheduler.Engine.step
    monkeypatch.setattr(scheduler.Engine, "step", lambda *given: calls.append(0) or call(*given))
    llm, found = jd.LLM(jd.from_decoder(model, jnp.eye(4)), max_length=16), []
    for count in (50, 50, 500):
        calls.clear()
        tracemalloc.start()
        llm.generate(KEY, [[i % 4] for i in range(count)], max_new_tokens=3)
        found.append([len(calls), tracemalloc.get_traced_memory()[1]])
        tracemalloc.stop()
    assert (np.divide(found[2], found[1]) < 11).all()
