"""Split HMC and the symmetrization, on densities with known moments."""

from dataclasses import dataclass

import numpy as np
import pytest
from scipy import special, stats

from glmkit.bayes.chains import WhitenedTarget
from glmkit.bayes.convergence import compute_convergence_statistics, compute_monte_carlo_error
from glmkit.bayes.hmc import iter_hmc_runs
from glmkit.bayes.symmetrization import remove_symmetrization, symmetrize_target


@dataclass
class LogGammaDensity:
    """The logarithms of independent gamma variables, which are truncated at ``upper``."""

    shapes: np.ndarray
    upper: float = np.inf
    row_count = 1

    def compute_values(self, positions):
        values = (self.shapes * positions - np.exp(positions)).sum(1)
        return np.where(positions.max(1) < self.upper, values, -np.inf)

    def compute_gradients(self, positions):
        return self.shapes - np.exp(positions)


def build_target(shapes, diagonal_count=0, upper=np.inf):
    deviations = shapes**-0.5
    return WhitenedTarget(
        density=LogGammaDensity(shapes, upper),
        center=np.log(shapes),
        scales=deviations[:diagonal_count],
        root=np.diag(deviations[diagonal_count:]),
        generator=np.random.default_rng(1),
        has_boundary=upper < np.inf,
    )


def sample_target(target, draw_count=1000):
    options = {"warmup_count": 200, "target_accept": 0.8, "report_fraction": lambda _: None}
    with np.errstate(all="ignore"):
        return next(iter_hmc_runs(target, chain_count=4, draw_count=draw_count, **options))


def assert_means_match(draws, expected):
    assert np.all(np.abs(draws.mean((0, 1)) - expected) < 4 * compute_monte_carlo_error(draws))


def test_skewed_target_has_exact_moments():
    shapes = np.linspace(2, 30, 30)
    draws = sample_target(build_target(shapes, 25))
    deviations = draws.points - special.digamma(shapes)
    assert_means_match(deviations, 0.0)
    assert_means_match(np.square(deviations), special.polygamma(1, shapes))
    assert compute_convergence_statistics(draws.points).min_ess > 600
    assert not draws.traces["diverging"].any()


@pytest.mark.parametrize("draw_count", [10, 11])
def test_traces_belong_to_their_draws(draw_count):
    target = build_target(np.array([5.0, 9.0]))
    draws = sample_target(target, draw_count)
    assert draws.points.shape == (4, draw_count, 2)
    expected = target.density.compute_values(draws.points.reshape(-1, 2))
    np.testing.assert_allclose(draws.log_density.ravel(), expected)
    assert np.all(draws.traces["energy"] >= -draws.log_density)


def test_boundary_rejects_without_divergence():
    draws = sample_target(build_target(np.array([4.0]), upper=np.log(5.0)))
    expected = 4 * stats.gamma.cdf(5, 5) / stats.gamma.cdf(5, 4)
    assert_means_match(np.exp(draws.points), expected)
    assert not draws.traces["diverging"].any()


def test_symmetrization_preserves_long_tail():
    target = symmetrize_target(build_target(np.array([9.0, 1.0]), 1), slice(1, 2))
    points = sample_target(target).points.reshape(-1, 2)
    assert abs(stats.skew(points[:, 1])) < 0.5
    values = np.exp(remove_symmetrization(target.density, points)[0][:, 1]).reshape(4, -1, 1)
    assert_means_match(values, 1.0)
    assert_means_match(1.0 * (values < 0.02), -np.expm1(-0.02))
