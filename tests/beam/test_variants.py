"""Groups of beams and sampled beams, against searches and enumerations in NumPy."""

import json

import jax
import numpy as np
import pytest
from scipy import stats
from scipy.special import log_softmax

import jaxdecode as jd
from jaxdecode.beam import stochastic
from tests import folders, toys
from tests.beam.oracle import assert_beams
from tests.marks import slow

KEY, PROMPT = jax.random.key(0), [1, 2]


def in_groups(table, prompt, groups, width, steps, penalty, eos):
    """Each group is Transformers' search, on log-probabilities less the earlier groups' tokens."""
    live, ended = [[(0.0, [])] for _ in range(groups)], [[] for _ in range(groups)]
    for length in range(1, steps + 1):
        taken = np.zeros(len(table))
        for group in range(groups):
            options = [
                (total + gain, [*tokens, token])
                for total, tokens in live[group]
                for token, gain in enumerate(
                    log_softmax(np.float64(table[*[*prompt, *tokens][-2:]])) - penalty * taken
                )
            ]
            options.sort(key=lambda pair: -pair[0])
            ending = [
                (t / length, s) for t, s in options[:width] if s[-1] == eos or length == steps
            ]
            ended[group] = sorted(ended[group] + ending, key=lambda pair: -pair[0])[:width]
            live[group] = [option for option in options if option[1][-1] != eos][:width]
            for _, tokens in live[group]:
                taken[tokens[-1]] += 1
            is_full = live[group] and len(ended[group]) == width
            if is_full and live[group][0][0] / length <= ended[group][-1][0]:
                live[group] = []
    return sorted((each for pool in ended for each in pool), key=lambda pair: -pair[0])


@pytest.mark.parametrize(("groups", "width"), [(3, 2), slow(4, 1)])
def test_groups_equal_a_search_in_numpy(groups, width):
    table, prompts = toys.random_table(9), [[a, b] for a in range(4) for b in range(4)]
    penalties = np.linspace(0.3, 4, len(prompts))
    beams = jd.beam_search(
        toys.trigram(table),
        prompts,
        jd.BeamParams(eos=0, group_penalty=penalties),
        num_beams=groups * width,
        num_groups=groups,
        max_new_tokens=8,
    )
    for row, (prompt, penalty) in enumerate(zip(prompts, penalties, strict=True)):
        assert_beams(beams, row, in_groups(table, prompt, groups, width, 8, penalty, eos=0))


def test_a_models_own_groups_are_honoured_and_must_divide_its_beams(tmp_path):
    settings = {"num_beams": 4, "num_beam_groups": 2, "diversity_penalty": 0.5}
    (folders.write(tmp_path) / "generation_config.json").write_text(json.dumps(settings))
    arguments = jd.models.load_generation_config(tmp_path).arguments([[1]])
    assert (arguments["num_groups"], arguments["params"].group_penalty) == (2, 0.5)
    with pytest.raises(ValueError, match="num_beam_groups=2 must divide"):
        jd.models.load_generation_config(tmp_path, num_beams=3)
    with pytest.raises(ValueError, match="num_groups=3 must divide"):
        jd.beam_init(1, 4, 2, num_groups=3)


def p_values(draws=30_000):
    """Of the first sequence, and of the first two together. Token 0 ends a sequence."""
    table, setting = toys.random_table(4, spread=0.8), {"temperature": 1.3, "top_k": 3}
    beams = jd.sample_beams(
        KEY,
        toys.trigram(table),
        [PROMPT] * draws,
        jd.SamplingParams(**setting),
        num_beams=3,
        max_new_tokens=3,
        eos=0,
    )
    whole = np.indices((4,) * 3).reshape(3, -1).T
    cut = toys.sequence_numbers(whole * (whole > 0).cumprod(1), 4)
    probs = np.bincount(cut, toys.sequence_probabilities(table, PROMPT, 3, **setting), 64)
    first, second = (toys.sequence_numbers(beams.tokens[:, i].clip(0), 4) for i in (0, 1))
    np.testing.assert_allclose(beams.scores[:, 1], np.log(probs[second]), atol=1e-4)
    pairs = (probs / (1 - probs))[:, None] * probs * (1 - np.eye(64))

    def p_value(numbers, expected):
        counts, expected = np.bincount(numbers, minlength=expected.size), draws * expected.ravel()
        assert not counts[expected == 0].any()
        bins = np.where(expected > 8, np.arange(len(counts)), expected.argmax())
        counts, expected = (np.bincount(bins, each)[np.unique(bins)] for each in (counts, expected))
        return stats.chisquare(counts, expected).pvalue

    return p_value(first, probs), p_value(second, pairs.sum(0)), p_value(64 * first + second, pairs)


def test_sampled_beams_are_drawn_without_replacement():
    assert min(p_values()) > 1e-4


def test_a_planted_bias_fails_that(monkeypatch):
    best = stochastic.best_children
    monkeypatch.setattr(stochastic, "best_children", lambda k, x, how: best(k, 1.1 * x, how))
    assert max(p_values(draws=30_001)) < 1e-4  # Another shape, so that it is traced anew.


def test_sampled_beams_run_out_of_sequences_and_a_bad_row_spoils_no_other():
    table, items = toys.random_table(5), [[0, 1], [2], [0, 3, 3]]
    table[4, 4] = np.nan
    catalogue = jd.Catalogue(items)
    beams = jd.sample_beams(
        KEY,
        toys.trigram(table),
        [PROMPT, [4, 4], PROMPT],
        num_beams=4,
        max_new_tokens=5,
        budget=[5, 5, 1],
        processors=[catalogue],
    )
    assert sorted(catalogue.index(beams.tokens[0]).tolist()) == [-1, 0, 1, 2]
    np.testing.assert_allclose(np.exp(beams.scores[0]).sum(), 1, rtol=1e-5)
    stop, length, invalid = (jd.FinishReason[name] for name in ("STOP", "LENGTH", "INVALID"))
    assert beams.finish_reason[:2].tolist() == [[stop] * 3 + [invalid], [invalid] * 4]
    assert sorted(beams.finish_reason[2].tolist()) == [length, invalid, invalid, stop]
