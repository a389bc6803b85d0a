"""The multilevel density against its definition, and its gradient against differences."""

import numpy as np
import pytest
from scipy import special, stats

import glmkit as gk
from glmkit.bayes.multilevel import sampling
from glmkit.bayes.multilevel.density import MultilevelPosterior
from glmkit.bayes.multilevel.quadratic import QuadraticKernel
from glmkit.bayes.symmetrization import SymmetrizedDensity


class _InterruptedError(Exception):
    pass


@pytest.fixture
def build_density(monkeypatch):
    """Build a model's density at its initial values, and random positions near them."""

    def intercept(model, position, *_):
        raise _InterruptedError(model, position)

    def build(formula, family, mapped_indices=(0,), **options):
        monkeypatch.setattr(sampling, "build_whitened_target", intercept)
        with pytest.raises(_InterruptedError) as raised:
            gk.bayes_glm(formula, DATA, family, **options)
        (model, position), generator = raised.value.args, np.random.default_rng(1)
        effects = generator.normal(0, 0.2, model.problem.pattern.size)
        origin = np.concatenate([effects, model.fixed.transform.to_points(position)])
        kernel = QuadraticKernel.from_draws(model.problem, origin[None])
        density = MultilevelPosterior(model, kernel, np.array(mapped_indices, np.intp))
        positions = generator.normal(0, 0.4, (3, density.dimension))
        positions[:, density.fixed_slice] *= 0.2
        positions[:, density.fixed_slice] += position
        return density, positions

    return build


def generate_data(row_count=72):
    generator = np.random.default_rng(0)
    x, z = generator.normal(size=(2, row_count))
    g, h = np.arange(row_count) % 6, generator.integers(4, size=row_count)
    eta = 0.5 * x + generator.normal(size=6)[g] / 2
    return {
        "x": x,
        "z": z,
        "g": g,
        "h": h,
        "parent": g // 2,
        "year": 2000 + 3 * z,
        "weight": generator.integers(1, 4, row_count),
        "normal": eta + generator.normal(size=row_count),
        "count": generator.poisson(np.exp(eta + 0.5)) * (generator.random(row_count) < 0.8),
        "positive": generator.gamma(3, np.exp(eta) / 3),
        "category": np.searchsorted([-0.7, 0.7], eta + generator.logistic(size=row_count)),
    }


DATA = generate_data()
CROSSED = "x + (x | g) + (z || h) + (1 | parent)"
MODELS = [
    ("normal ~ x + (x + z | g)", "gaussian", {"weights": "weight"}),
    (f"normal ~ {CROSSED}", "gaussian", {}),
    (f"count ~ {CROSSED}", "negbin", {"frequency": "weight"}),
    (f"positive ~ {CROSSED}", "gamma", {"link": "log"}),
    ("count > 0 ~ x + (year | g)", "binomial", {"priors": {"x": "exponential(1)"}}),
    ("category ~ x + (1 | g) + (1 | h)", "ordinal", {}),
    ("category ~ x + (1 | g)", "multinomial", {"priors": {"cor": "lkj(3)"}}),
    ("count ~ x + (1 | g)", "zero_inflated_poisson", {}),
]


def compute_differences(function, position, step=1e-5):
    steps = step * np.eye(len(position))
    return (function(position + steps) - function(position - steps)) / (2 * step)


def assert_gradients_match(density, positions):
    values, gradients = density.compute_values_and_gradients(positions)
    expected = compute_differences(density.compute_values, positions[1])
    np.testing.assert_allclose(gradients[1], expected, atol=1e-6)
    np.testing.assert_allclose(values, density.compute_values(positions), rtol=1e-12)
    np.testing.assert_allclose(density.compute_gradients(positions), gradients, atol=1e-4)


@pytest.mark.parametrize("max_cost", [0, 1e9], ids=["outer", "inner"])
@pytest.mark.parametrize(("formula", "family", "options"), MODELS)
def test_gradient_matches_differences(
    build_density, set_options, formula, family, options, max_cost
):
    set_options(min_conditional_cost=max_cost, conditional_row_cost=0)
    density, positions = build_density(formula, family, **options)
    assert (density.outer is not None) == ("| h" in formula and not max_cost)
    assert_gradients_match(density, positions)


def test_symmetrized_gradient_matches_differences(build_density):
    density, positions = build_density("count ~ x + (x | g)", "poisson")
    symmetrized = SymmetrizedDensity(
        density=density,
        coordinates=slice(density.dimension - 3, density.dimension - 1),
        centers=np.array([-1.0, 0.2]),
        slopes=np.array([1.0, 0.5]),
        skews=np.array([-0.7, 0.1]),
    )
    assert_gradients_match(symmetrized, positions)


PRIORS = {"Intercept": "normal(0, 2)", "x": "normal(0, 1)", "sd": "exponential(2)", "cor": "lkj(2)"}


def build_covariance(coordinates):
    """Return the 3 by 3 covariance of log sds and canonical partial correlations."""
    sds, (a, b, partial) = np.exp(coordinates[:3]), np.tanh(coordinates[3:])
    c = a * b + partial * np.sqrt((1 - a * a) * (1 - b * b))
    return sds, np.array([[1, a, b], [a, 1, c], [b, c, 1]])


@pytest.mark.parametrize("max_cost", [0, 1e9], ids=["outer", "inner"])
def test_density_is_posterior_times_jacobian(build_density, set_options, max_cost):
    set_options(min_conditional_cost=max_cost, conditional_row_cost=0)
    formula = "count ~ x + (x + z | g) + (1 | h)"
    density, positions = build_density(formula, "poisson", (0, 1), priors=PRIORS)
    problem = density.model.problem

    def to_natural(positions):
        """Return the effects of g and of h, the coefficients, the sds and the correlations."""
        coefficients, rows = density.to_coefficients(positions, None), []
        effects = problem.pattern.multiply_levels(problem.whitening, coefficients[:, :22].T.copy())
        for coordinates in positions[:, -7:]:
            sds, matrix = build_covariance(np.delete(coordinates, 3))
            rows.append([*sds, np.exp(coordinates[3]), matrix[0, 1], matrix[0, 2], matrix[1, 2]])
        return np.hstack([effects.T, coefficients[:, 22:], rows])

    expected = []
    for position, values in zip(positions, to_natural(positions), strict=True):
        by_g, by_h, (intercept, slope), sds, (a, b, c) = np.split(values, [18, 22, 24, 28])
        by_g, matrix = by_g.reshape(3, 6), np.array([[1, a, b], [a, 1, c], [b, c, 1]])
        rows = by_g[:, DATA["g"]]
        eta = intercept + (slope + rows[1]) * DATA["x"] + rows[0] + rows[2] * DATA["z"]
        total = stats.poisson.logpmf(DATA["count"], np.exp(eta + by_h[DATA["h"]])).sum()
        covariance = matrix * np.outer(sds[:3], sds[:3])
        total += stats.multivariate_normal.logpdf(by_g.T, cov=covariance).sum()
        total += stats.norm.logpdf(by_h, scale=sds[3]).sum() - 2 * sds.sum()
        total += stats.norm.logpdf([intercept + slope * DATA["x"].mean(), slope], 0, [2, 1]).sum()
        total += np.linalg.slogdet(matrix)[1]
        expected.append(total + np.linalg.slogdet(compute_differences(to_natural, position))[1])
    np.testing.assert_allclose(np.diff(density.compute_values(positions)), np.diff(expected), 1e-6)


def test_normal_effects_are_integrated_exactly(build_density):
    priors = PRIORS | {"sigma": "exponential(1)"}
    formula = "normal ~ x + (x + z | g) + (1 | h)"
    density, positions = build_density(formula, "gaussian", (), priors=priors, weights="weight")
    assert density.dimension == 10
    columns, expected = np.array([np.ones(72), DATA["x"], DATA["z"]]).T, []
    for position in positions:
        (intercept, slope), (sigma, *sds) = position[:2], np.exp(position[2:7])
        matrix = build_covariance(np.delete(position[3:], 3))[1]
        covariance = columns @ (matrix * np.outer(sds[:3], sds[:3])) @ columns.T
        covariance *= np.equal.outer(DATA["g"], DATA["g"])
        covariance += sds[3] ** 2 * np.equal.outer(DATA["h"], DATA["h"])
        covariance += np.diag(sigma**2 / DATA["weight"])
        mean = intercept + slope * DATA["x"]
        total = stats.multivariate_normal.logpdf(DATA["normal"], mean, covariance)
        total += stats.norm.logpdf([mean.mean(), slope], 0, [2, 1]).sum()
        total += position[2:7].sum() - sigma - 2 * sum(sds)
        # Under lkj(2) the partial correlations are symmetric betas with these shapes.
        fractions = special.expit(2 * position[7:])
        total += np.log(fractions * (1 - fractions)) @ [2.5, 2.5, 2]
        expected.append(total)
    np.testing.assert_allclose(np.diff(density.compute_values(positions)), np.diff(expected), 1e-9)


def test_overflow_of_one_position_leaves_others_unchanged(build_density):
    density, positions = build_density(f"count ~ {CROSSED}", "poisson")
    expected = density.compute_values(positions)
    positions[1, density.fixed_slice.stop] = 800.0
    with np.errstate(all="ignore"):
        actual = density.compute_values(positions)
    np.testing.assert_array_equal(actual, [expected[0], -np.inf, expected[2]])
