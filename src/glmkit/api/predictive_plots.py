"""The plots "predictive" and "prior_predictive" of a fit."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from matplotlib.figure import Figure

from glmkit.api.arguments import to_name_list
from glmkit.api.prediction import choose_random_effects
from glmkit.array_types import Array
from glmkit.checks.simulation import generate_entropy, select_replicate_draws, simulate_at_draws
from glmkit.errors import RequestError, validate_count
from glmkit.fitting.fitted_model import FittedModel
from glmkit.inference.posterior import Posterior
from glmkit.inference.prior_fit import draw_prior_sample
from glmkit.plots.context import PlotContext
from glmkit.plots.predictive_distributions import MAX_GROUP_PANELS, plot_predictive_distributions
from glmkit.plots.predictive_statistics import (
    MAX_STATISTIC_GROUPS,
    Statistic,
    plot_predictive_statistic,
)
from glmkit.plots.replicates import Replicates, select_rows

if TYPE_CHECKING:
    from glmkit.api.base import FitBase

_DISTRIBUTION_DRAW_COUNT, _STATISTIC_DRAW_COUNT = 100, 500
# The quantile bins of a continuous variable in by=.
_DISTRIBUTION_BIN_COUNT, _STATISTIC_BIN_COUNT = 4, 10
_EFFECTS_NOTES = {
    "conditional": "Each group has its own random effects in the simulations.",
    "marginal": "Each simulation has new random effects.",
    "zero": "The random effects are 0 in the simulations.",
}


def build_predictive_plot(is_prior: bool) -> Callable[..., Figure]:
    """Return the function of the plot "prior_predictive" if ``is_prior``, else of "predictive"."""

    def plot_predictive(
        fit: FitBase,
        context: PlotContext,
        by: Any = None,
        statistic: Any = None,
        where: str | None = None,
        draws: int | None = None,
        seed: int | None = 0,
        random_effects: str | None = None,
    ) -> Figure:
        model, names = fit.model, to_name_list("by", by)
        posterior = fit.uncertainty if isinstance(fit.uncertainty, Posterior) else None
        if is_prior and posterior is None:
            raise RequestError("This plot needs priors. Fit with gk.bayes_glm.")
        has_prior_draws = is_prior or (posterior is not None and posterior.is_prior_only)
        default = "marginal" if posterior is None or has_prior_draws else "conditional"
        choice = choose_random_effects(model, random_effects, default)
        is_bernoulli = model.family.is_trial_based and not model.specification.has_trials
        is_binary = is_bernoulli or len(model.family.outcome.levels or ()) == 2
        # The distribution of a binary outcome is its mean.
        if statistic is None and names and is_binary:
            statistic = "mean"
        if statistic is None:
            limits, count = (MAX_GROUP_PANELS, _DISTRIBUTION_BIN_COUNT), _DISTRIBUTION_DRAW_COUNT
        else:
            limits, count = (MAX_STATISTIC_GROUPS, _STATISTIC_BIN_COUNT), _STATISTIC_DRAW_COUNT
            statistic = Statistic.from_argument(statistic, model.family)
        entropy = generate_entropy(seed)

        def simulate_batch(sample: FittedModel, batch_size: int, batch_index: int) -> Array:
            source, batch_entropy = posterior, generate_entropy(entropy + batch_index)
            if is_prior:
                assert posterior is not None
                source = draw_prior_sample(sample, posterior, batch_size, batch_entropy)
            # The effects in a draw from the priors are already new, and give only valid means.
            effects = "conditional" if has_prior_draws and choice == "marginal" else choice
            parameters = select_replicate_draws(model, source, batch_size, batch_entropy, effects)
            return simulate_at_draws(sample, parameters, batch_entropy, is_encoded=True).T

        name = "Prior predictive" if has_prior_draws else "Posterior predictive"
        replicates = Replicates(
            count=count if draws is None else validate_count("draws", draws),
            sample=select_rows(model, names, where, fit._date_columns, *limits),
            simulate=simulate_batch,
            name="Simulated" if posterior is None else name,
            is_prior=has_prior_draws,
            note=None if choice is None else _EFFECTS_NOTES[choice],
        )
        if statistic is None:
            return plot_predictive_distributions(context, replicates)
        return plot_predictive_statistic(context, replicates, statistic)

    return plot_predictive
