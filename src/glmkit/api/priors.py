"""Outcomes that are simulated from the priors of a Bayesian fit."""

from glmkit.array_types import AnyArray
from glmkit.bayes.predictive_rows import ParameterDraws
from glmkit.checks.simulation import decode_outcomes, generate_entropy, simulate_at_draws
from glmkit.errors import validate_count
from glmkit.fitting.fitted_model import FittedModel
from glmkit.inference.joint_estimates import validate_result_size
from glmkit.inference.posterior import Posterior
from glmkit.inference.prior_fit import draw_prior_sample


def simulate_prior_predictive(
    model: FittedModel, posterior: Posterior, count: int, seed: int | None
) -> AnyArray:
    """Draw ``count`` sets of parameters, effects and outcomes. The shape is (rows, ``count``)."""
    count, entropy = validate_count("n", count), generate_entropy(seed)
    validate_result_size(model.row_counts.used_count, count, "The simulated outcomes")
    model.rows.validate_memory("The simulated outcomes", count)
    sample = draw_prior_sample(model, posterior, count, entropy)
    outcomes = simulate_at_draws(model, ParameterDraws.from_posterior(model, sample), entropy)
    return decode_outcomes(model, outcomes)
