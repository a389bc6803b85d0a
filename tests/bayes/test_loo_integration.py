"""The likelihood of held-out units with their own effects integrated out, against dense algebra."""

import numpy as np
import pytest
from scipy import special, stats

import glmkit as gk
from glmkit.bayes.loo_refits import estimate_log_ratio
from glmkit.bayes.loo_units import LooUnits
from glmkit.bayes.predictive_rows import EncodedRows, ParameterDraws
from glmkit.execution.threads import limit_blas_threads

pytestmark = pytest.mark.filterwarnings("ignore::glmkit.GlmWarning")


def simulate_rows():
    """Return shuffled rows of rooms in schools, crossed with items."""
    generator = np.random.default_rng(1)
    room = generator.permutation(np.repeat(np.arange(12), [1, 2, 3, 6] * 3))
    school, x = room // 3, generator.normal(size=len(room))
    eta = 0.3 * x + generator.normal(size=4)[school] + generator.normal(0, 0.5, 12)[room]
    return {
        "room": room,
        "school": school,
        "item": np.arange(len(room)) % 5,
        "x": x,
        "w": generator.uniform(0.5, 2, len(room)),
        "y": eta + generator.normal(size=len(room)),
        "count": generator.poisson(np.exp(eta)),
        "grade": np.digitize(eta + generator.logistic(size=len(room)), [-0.7, 0.7]),
    }


ROWS = simulate_rows()


def make_draws(model, count=3):
    """Perturb the estimates. The identities hold at any parameters and effects."""
    generator, structure = np.random.default_rng(2), model.specification.random_structure
    points = model.parameters + generator.normal(0, 0.05, (count, len(model.parameters)))
    start = structure.blocks[0].parameter_slice.start
    points[:, start:] = generator.uniform(0.3, 1.2, points[:, start:].shape)
    effects = tuple(generator.normal(0, 0.5, (*x.shape, count)) for x in structure.factors)
    is_scaled = model.family.has_pearson_dispersion
    return ParameterDraws(points, generator.uniform(0.5, 2, count) ** is_scaled, effects)


def compute_unit_values(units, sets, draws):
    with limit_blas_threads():
        return units.map_log_likelihoods(sets, draws, lambda values, errors: values)


def compute_normal_log_density(model, draws, index, rows, integrated_names):
    """Compute the joint density of ``rows`` with the named factors in their covariance."""
    point, design = draws.points[index], np.column_stack([np.ones(len(rows)), ROWS["x"][rows]])
    mean, covariance = design @ point[:2], np.diag(draws.dispersion[index] / ROWS["w"][rows])
    factors = model.specification.random_structure.factors
    for factor, effects in zip(factors, draws.group_effects, strict=True):
        levels, z = ROWS[factor.grouping.label][rows], design[:, : len(effects)]
        if factor.grouping.label in integrated_names:
            loadings = z @ factor.build_root(point)
            covariance += loadings @ loadings.T * np.equal.outer(levels, levels)
        else:
            mean += (z * effects[:, levels, index].T).sum(1)
    return stats.multivariate_normal(mean, covariance).logpdf(ROWS["y"][rows])


@pytest.fixture(scope="module")
def normal_model():
    return gk.glm("y ~ x + (1 | room) + (1 | item) + (x | school)", ROWS, weights="w").model


@pytest.mark.parametrize(
    ("by", "integrated_names"), [("school", {"school", "room"}), ("room", {"room"})]
)
def test_group_likelihood_is_multivariate_normal(normal_model, by, integrated_names):
    units, draws = LooUnits.from_model(normal_model, ROWS[by]), make_draws(normal_model)
    groups = np.unique(ROWS[by])[::-1]
    actual = compute_unit_values(units, units.build_sets(groups), draws)
    for (index, position), value in np.ndenumerate(actual):
        rows = np.flatnonzero(ROWS[by] == groups[position])
        expected = compute_normal_log_density(normal_model, draws, index, rows, integrated_names)
        assert value == pytest.approx(expected, rel=1e-10)


def test_row_likelihood_conditions_on_other_rows_of_its_level(normal_model):
    units, draws = LooUnits.from_model(normal_model, None), make_draws(normal_model)
    indices = np.flatnonzero(np.isin(ROWS["room"], [1, 2, 7]))
    ((selected, sets),) = units.iter_enclosing_sets(indices, 100)
    np.testing.assert_array_equal(selected, indices)
    for (index, position), value in np.ndenumerate(compute_unit_values(units, sets, draws)):
        rows = np.flatnonzero(ROWS["room"] == ROWS["room"][indices[position]])
        with_row, without_row = (
            compute_normal_log_density(normal_model, draws, index, selection, {"room"})
            for selection in (rows, rows[rows != indices[position]])
        )
        assert value == pytest.approx(with_row - without_row, rel=1e-9)


@pytest.mark.parametrize(
    ("outcome", "family"), [("count", "poisson"), ("count", "negbin"), ("grade", "ordinal")]
)
def test_nested_integral_matches_fine_grid(outcome, family):
    model = gk.glm(f"{outcome} ~ x + (1 | school) + (1 | room)", ROWS, family).model
    units, draws = LooUnits.from_model(model, ROWS["school"]), make_draws(model, 2)
    actual = compute_unit_values(units, units.build_sets(np.arange(4)), draws)
    rows = EncodedRows.from_block(model.specification, *model.rows.blocks)
    grid = np.linspace(-6, 6, 61)
    log_weights = stats.norm.logpdf(grid) + np.log(grid[1] - grid[0])
    for index, point in enumerate(draws.points):
        eta, *scalars = rows.compute_parameters(ParameterDraws(point, 1.0))
        shifts = np.add.outer(point[-2] * grid, point[-1] * grid).reshape(-1, 1)
        with limit_blas_threads():
            values = model.family.log_density(rows.block.observed, [eta + shifts, *scalars], 1.0)
        by_room = (values @ np.eye(12)[ROWS["room"]]).T.reshape(4, 3, len(grid), len(grid))
        by_school = special.logsumexp(by_room + log_weights, -1).sum(1)
        expected = special.logsumexp(by_school + log_weights, -1)
        np.testing.assert_allclose(actual[index], expected, atol=0.01)


@pytest.mark.parametrize("shift", [0.5, 4.0])
def test_bridge_estimate_matches_normal_constants(shift):
    # The second density is exp(shift * z) times the standard normal.
    z = special.ndtri((np.arange(4000) + 0.5) / 4000)
    value, variance = estimate_log_ratio(shift * z, shift * (z + shift))
    assert value == pytest.approx(shift**2 / 2, abs=1e-3)
    replicates = [
        estimate_log_ratio(shift * first, shift * (second + shift))
        for first, second in np.random.default_rng(0).normal(size=(60, 2, 400))
    ]
    assert np.std(replicates, 0)[0] == pytest.approx(np.sqrt(10 * variance), rel=0.3)
