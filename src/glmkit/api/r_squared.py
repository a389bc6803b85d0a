"""The Bayesian R² of a posterior."""

from glmkit.api.estimates import Estimates
from glmkit.api.prediction import choose_random_effects
from glmkit.bayes.predictive_moments import compute_r_squared_draws, compute_row_moments
from glmkit.bayes.predictive_rows import ParameterDraws
from glmkit.execution.threads import limit_blas_threads
from glmkit.fitting.fitted_model import FittedModel
from glmkit.inference.joint_estimates import DrawEstimates
from glmkit.inference.labeled_estimates import LabeledEstimates, TitleParts, build_label_column
from glmkit.inference.posterior import Posterior
from glmkit.inference.wald import IntervalScale

_TREATMENT_BY_CHOICE = {
    "conditional": "each group's own, which count as explained",
    "marginal": "those of new groups, whose variance counts as unexplained",
    "zero": "their variance is neither explained nor unexplained",
}


def estimate_r_squared(
    model: FittedModel, posterior: Posterior, level: float, random_effects: str | None
) -> Estimates:
    """Implement `BayesFit.r_squared`."""
    posterior.validate_conditioned("r_squared()")
    choice = choose_random_effects(model, random_effects, "conditional")
    draws = ParameterDraws(posterior.points, posterior.dispersion)
    compute_moments = compute_row_moments
    if choice == "conditional":
        draws = ParameterDraws.from_posterior(model, posterior)
    elif choice == "marginal":
        # A single-level posterior never imports the engine, which would slow its start.
        from glmkit.checks.predictive_density import compute_marginal_moments

        compute_moments = compute_marginal_moments
    with limit_blas_threads():
        samples = compute_r_squared_draws(model, draws, compute_moments)
    estimates = LabeledEstimates(
        labels={"term": build_label_column(["R²"])},
        joint_estimates=DrawEstimates(samples=samples[:, None], source=posterior),
        kind="coefficients",
        title_parts=TitleParts(subject="Bayesian R²"),
        unit="fraction of variance",
        uncertainty_note=posterior.describe(),
        reasons=posterior.reasons,
        scale=IntervalScale(low=0.0, high=1.0),
        notes=(f"Random effects: {choice} ({_TREATMENT_BY_CHOICE[choice]}).",) if choice else (),
    )
    return Estimates(estimates, level)
