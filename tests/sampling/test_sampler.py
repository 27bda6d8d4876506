"""The samplers against a float64 version that sorts."""

import numpy as np
import pytest
import torch

from hpu_runtime import SamplingParams
from hpu_runtime.core.step import NewRequest
from hpu_runtime.platforms.kernels import Kernels
from hpu_runtime.sampling import sampler
from hpu_runtime.sampling.inputs import Field, SamplingTable, uniforms
from tests.support.sampling import NEUTRAL, distribution


def sample(platform, kernels, logits, options, draws):
    table = SamplingTable(len(options) + 1, logits.shape[1])
    for row, each in enumerate(options, 1):
        table.add(NewRequest(row, np.array([0]), 1, SamplingParams(**NEUTRAL | each)))
    inputs = table.inputs(np.arange(1, len(options) + 1), np.ones(len(options), int), len(options))
    inputs[Field.UNIFORM] = draws
    truncate = Kernels(platform, torch.float32, kernels).choose(sampler.TRUNCATE)
    weights = []

    def recorded(*arguments):
        weights.append(truncate(*arguments))
        return weights[0]

    tokens = sampler.sample(logits.to(platform.device), torch.from_numpy(inputs).to(platform.device), recorded)
    return tokens.tolist(), weights[0].cpu().double().numpy()


OPTIONS = [
    {},
    {"temperature": 0.3},
    {"top_k": 1},
    {"top_k": 40, "temperature": 50.0},
    {"top_k": 10**9},
    {"top_p": 0.8},
    {"top_p": 1e-9},
    {"min_p": 0.1, "temperature": 2.0},
    {"min_p": 1.0},
    {"top_k": 30, "top_p": 0.7, "min_p": 0.01, "temperature": 1.7},
]


@pytest.mark.parametrize("vocab", [7, 700, 5000])
def test_the_kept_tokens_and_the_draw_match_sorting(platform, kernels, vocab):
    random = np.random.default_rng(vocab)
    logits = torch.from_numpy(random.normal(0, 1.2, (len(OPTIONS), vocab))).float()
    draws = random.random(len(OPTIONS))
    tokens, weights = sample(platform, kernels, logits, OPTIONS, draws)
    for row, options in enumerate(OPTIONS):
        expected = distribution(logits[row].double().numpy(), **options)
        np.testing.assert_allclose(
            weights[row] / weights[row].sum(), expected, atol=1e-12, rtol=1e-4, err_msg=str(options)
        )
        assert tokens[row] == np.searchsorted(expected.cumsum(), draws[row], "right")


@pytest.mark.parametrize("draw", [0.0, 1 - 2**-24])
def test_extreme_draws_never_pick_a_dropped_token(platform, kernels, draw):
    logits = torch.zeros(1, 1000).index_fill(1, torch.tensor([300, 301, 700]), 5.0)
    assert sample(platform, kernels, logits, [{"top_k": 3}], [draw])[0] == [700 if draw else 300]


def test_ties_at_the_cut_all_stay(platform, kernels):
    _, weights = sample(platform, kernels, torch.tensor([[1.0, 3.0, 2.0, 2.0]]), [{"top_k": 2}], [0.5])
    assert (weights[0] > 0).tolist() == [False, True, True, True]


def test_draws_are_uniform_and_independent_across_seeds_and_positions():
    seeds, positions = np.mgrid[:200, :200].reshape(2, -1)
    draws = uniforms(seeds.astype(np.uint64), positions).reshape(200, 200)
    assert draws.min() >= 0 and draws.max() < 1
    assert abs(np.histogram(draws, 10, (0, 1))[0] - 4000).max() < 4 * 60  # four standard deviations
    for first, second in ((draws[1:], draws[:-1]), (draws[:, 1:], draws[:, :-1]), (draws[1:, :-1], draws[:-1, 1:])):
        assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 4 / 200
