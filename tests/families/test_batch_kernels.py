"""The compiled batch kernels against SciPy's logistic functions."""

import numpy as np
import pytest
from scipy import special

import glmkit as gk
from glmkit.families import Binomial

GENERATOR = np.random.default_rng(0)
ETA = np.array([GENERATOR.normal(0, scale, 203) for scale in (0.01, 2, 30, 1e4)])
WEIGHTS = [None, GENERATOR.uniform(0, 5, 203)]


def sum_weighted(terms, weight):
    return terms.sum(1) if weight is None else terms @ weight


@pytest.mark.parametrize("weight", WEIGHTS)
def test_logit_matches_scipy(weight):
    kernel = Binomial().compiled_batch_kernel
    y = GENERATOR.integers(3, size=203) / 2
    terms = y * special.log_expit(ETA) + (1 - y) * special.log_expit(-ETA)
    actual = kernel.sum_rows(y, [ETA.copy()], weight)
    np.testing.assert_allclose(actual, sum_weighted(terms, weight), 1e-13)
    scores = kernel.compute_scores(y, [ETA.copy()])
    np.testing.assert_allclose(scores[0], y - special.expit(ETA), 0, 1e-14)


@pytest.mark.parametrize("weight", WEIGHTS)
def test_cumulative_logit_matches_differences_of_probabilities(weight):
    y, eta = GENERATOR.integers(4, size=203), ETA[:2]
    family = gk.glm("y ~ 1", {"y": y}, "ordinal").model.family
    thresholds = np.array([[-1.0, 0.2, 0.3], [-3.0, 0.0, 2.5]])

    def compute_terms(eta, thresholds):
        table = np.pad(thresholds, ((0, 0), (1, 1)), constant_values=(-np.inf, np.inf))
        return np.log(special.expit(table[:, y + 1] - eta) - special.expit(table[:, y] - eta))

    kernel, parameters = family.compiled_batch_kernel, [eta, *thresholds.T[..., None]]
    expected = sum_weighted(compute_terms(eta, thresholds), weight)
    np.testing.assert_allclose(kernel.sum_rows(1.0 * y, parameters, weight), expected, 1e-12)
    scores = kernel.compute_scores(1.0 * y, parameters)
    for index, step in enumerate(1e-6 * np.eye(4)):
        high, low = (compute_terms(eta + x[0], thresholds + x[1:]) for x in (step, -step))
        np.testing.assert_allclose(scores[index], (high - low) / 2e-6, atol=1e-6)
