"""Simulation of new outcomes for the fitted rows."""

from dataclasses import replace

import numpy as np

from glmkit.array_types import AnyArray, Array
from glmkit.bayes.predictive_rows import EncodedRows, ParameterDraws
from glmkit.bayes.prior_draws import draw_group_effects
from glmkit.checks.effect_design import get_fitted_effects
from glmkit.errors import Option, RequestError, validate_count
from glmkit.fitting.fitted_model import FittedModel
from glmkit.inference.joint_estimates import validate_result_size
from glmkit.inference.labeled_estimates import build_label_column
from glmkit.inference.posterior import Posterior
from glmkit.model.block import ModelBlock


def generate_entropy(seed: object) -> int:
    """Derive 64 bits of entropy from a user's ``seed``, or from the system if it is None."""
    seed = None if seed is None else validate_count("seed", seed, 0)
    return int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])


def select_replicate_draws(
    model: FittedModel,
    posterior: Posterior | None,
    count: int,
    entropy: int,
    random_effects: str | None,
) -> ParameterDraws:
    """Return the parameters of each of ``count`` replicated data sets.

    They are the draws of ``posterior`` in random order, which repeat only after all have been used,
    or else the estimates. ``random_effects`` is None for a single-level model. "conditional"
    retains each draw's effects or the modes, "marginal" draws new ones, and "zero" has none.
    """
    if posterior is not None:
        order = np.random.default_rng(entropy).permutation(len(posterior.points))
        draws = ParameterDraws(posterior.points, posterior.dispersion)
        if random_effects == "conditional":
            get_fitted_effects(model)
            draws = ParameterDraws.from_posterior(model, posterior)
    else:
        order, modes = np.zeros(1, np.intp), []
        if random_effects == "conditional":
            modes = get_fitted_effects(model).compute_coefficients(model.parameters)
        effects = tuple(values[..., None] for values in modes)
        draws = ParameterDraws(model.parameters[None], np.array([model.dispersion]), effects)
    draws = draws.take(order[np.arange(count) % len(order)])
    if random_effects != "marginal":
        return draws
    structure = model.specification.random_structure
    assert structure is not None
    generator = np.random.default_rng(np.random.SeedSequence(entropy).spawn(1)[0])
    return replace(draws, group_effects=draw_group_effects(structure, draws.points, generator))


def simulate_at_draws(
    model: FittedModel, draws: ParameterDraws, entropy: int, *, is_encoded: bool = False
) -> Array:
    """Draw an outcome for each fitted row at each of ``draws``, with shape (rows, draws).

    The outcomes are on the scale of the data, or with ``is_encoded`` on that of ``observed.y``.
    Categories are their indices.
    """
    specification, family = model.specification, model.family
    validate_result_size(model.row_counts.used_count, len(draws), "The simulated outcomes")
    # A fit guarantees valid means only with the effects that it estimated.
    should_validate = specification.random_structure is not None and family.domain.is_bounded

    def simulate_block(block: ModelBlock) -> Array:
        # Each block has its own stream, so that the draws do not depend on the threads' scheduling.
        generator = np.random.default_rng([entropy, int(block.frame.row_indices[0])])
        parameters = EncodedRows.from_block(specification, block).compute_parameters(draws)
        if should_validate and not np.all(family.domain.contains(parameters)):
            raise RequestError(
                t"Under the {family.link.name} link, normal random effects can give a mean that "
                t"the {family.name} family does not allow, and the simulated ones did.\nFit with "
                t"the logit link for a probability, or the log link for another positive mean. Or "
                t"simulate with {Option('random_effects', 'conditional')}."
            )
        outcomes = family.random(generator, block.observed, parameters, draws.dispersion[:, None])
        if not is_encoded:
            outcomes = family.to_input_scale(block.observed, outcomes)
        return np.asarray(outcomes).T

    return np.concatenate(list(model.rows.map(simulate_block)))


def decode_outcomes(model: FittedModel, outcomes: Array) -> AnyArray:
    """Replace the indices of a categorical outcome by its categories."""
    if not model.family.is_categorical:
        return outcomes
    return build_label_column(list(model.family.outcome.levels or ()))[outcomes.astype(np.intp)]
