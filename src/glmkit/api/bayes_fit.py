"""The fitted object of a Bayesian model."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from glmkit.api.base import FitBase
from glmkit.api.coefficients import tabulate_rope
from glmkit.api.diagnostics import simulate_fitted_rows
from glmkit.api.estimates import Estimates
from glmkit.api.loo import DEFAULT_REFIT_COUNT, compute_loo, find_loo_groups
from glmkit.api.priors import simulate_prior_predictive
from glmkit.api.r_squared import estimate_r_squared
from glmkit.api.sensitivity import build_sensitivity_table
from glmkit.array_types import AnyArray, Array
from glmkit.bayes.sensitivity import SENSITIVITY_THRESHOLD
from glmkit.errors import RequestError
from glmkit.execution.threads import limit_blas_threads
from glmkit.inference.posterior import Posterior
from glmkit.report import posterior_summary
from glmkit.report.document import Document
from glmkit.report.loo import Loo
from glmkit.report.prior_table import build_priors_table
from glmkit.report.table import Table

_LOO_ADVICE = "Compare models with loo(), or fit by likelihood with gk.glm."
_DRAWS_ADVICE = "Its uncertainty comes from its draws; for other standard errors, use gk.glm."
_ADVICE_BY_MISSING_MEMBER = dict.fromkeys(
    ["aic", "bic", "loglik", "deviance", "null_deviance", "df_residual", "anova"], _LOO_ADVICE
) | dict.fromkeys(["with_vcov", "bootstrap"], _DRAWS_ADVICE)


class _LikelihoodOnlyError(RequestError, AttributeError):
    """A request for a member that only `Fit` has. As an AttributeError, it suits ``hasattr``."""


class BayesFit(FitBase):
    """A posterior, as `bayes_glm` returns it.

    ``coef``, ``coefficients``, ``fitted`` and ``residuals`` have medians over the draws.

    Examples
    --------
    >>> post = gk.bayes_glm("vote ~ ideology", gk.example("election"), "binomial", seed=1)
    >>> post.coefficients().draws.shape
    (4, 1000, 2)
    """

    uncertainty: Posterior

    def __getattr__(self, name: str) -> NoReturn:
        if name in _ADVICE_BY_MISSING_MEMBER:
            raise _LikelihoodOnlyError(
                f"A Bayesian fit has no {name}. {_ADVICE_BY_MISSING_MEMBER[name]}"
            )
        raise AttributeError(f"'BayesFit' object has no attribute '{name}'", name=name, obj=self)

    def summary(self) -> Document:
        """Summarize the model, and each parameter with its diagnostics and prior, as printed."""
        return self._summarize_with(self.coefficients())

    def _summarize_with(self, coefficients: Estimates) -> Document:
        """Build the summary around ``coefficients``, with every interval at their level."""
        tables, notes = (coefficients, self.priors), self.notes
        if coefficients.quantities.scale.is_ratio or "per_unit" in coefficients:
            notes = ("Priors and diagnostics are those of the untransformed coefficients.", *notes)
        with limit_blas_threads():
            monitored_draws = {} if self.uncertainty.is_prior_only else self._monitored_draws
            return posterior_summary.summarize_posterior(
                self.model, self.uncertainty, *tables, monitored_draws, notes, coefficients.level
            )

    @property
    def sampler(self) -> str:
        """The sampler that made the draws: "independence", "hmc", "nuts", or "prior"."""
        return self.uncertainty.sampler

    @property
    def dispersion(self) -> float:
        """The posterior median of sigma squared in the families that have it, and otherwise 1."""
        return float(np.median(self.uncertainty.dispersion))

    @property
    def draws(self) -> dict[str, Array]:
        """The draws of each parameter by name, with shape (chains, draws).

        A multilevel model's include ``sd(Intercept | g)`` and ``cor(Intercept, x | g)``. Those of
        its group effects are ``random_effects().draws``.
        """
        with limit_blas_threads():
            draws = posterior_summary.collect_parameter_draws(self.model, self.uncertainty)
        return {name: values.copy() for name, values in draws.items()}

    @property
    def priors(self) -> Table:
        """The prior of each parameter, and whether it was given or is the default."""
        return build_priors_table(self.uncertainty)

    @cached_property
    def _monitored_draws(self) -> dict[str, Array]:
        return posterior_summary.collect_monitored_draws(self.model, self.uncertainty)

    def _cache_statistics(self) -> None:
        super()._cache_statistics()
        _ = self._monitored_draws

    def diagnostics(self, by_chain: bool = False) -> Table:
        """Tabulate means, quantiles, Monte Carlo errors, effective sample sizes and R-hats.

        They cover the parameters, the group effects with the largest R-hat and the smallest
        effective sample sizes, the log posterior and the mean of the posterior predictive.

        Examples
        --------
        >>> post = gk.bayes_glm("vote ~ ideology", gk.example("election"), "binomial", seed=1)
        >>> bool(post.diagnostics()["rhat"].max() < 1.01)
        True
        """
        with limit_blas_threads():
            draws = self.draws | self._monitored_draws
            return posterior_summary.build_diagnostics_table(self.uncertainty, draws, by_chain)

    def sampler_diagnostics(self) -> Table:
        """Tabulate each chain's acceptance rate; under HMC and NUTS, divergences and E-BFMI."""
        return posterior_summary.build_sampler_table(self.uncertainty)

    def simulate(
        self, n: int = 1, seed: int | None = None, *, random_effects: str | None = None
    ) -> AnyArray:
        """Draw from the posterior predictive of the fitted rows, with shape (rows, ``n``).

        Each of the ``n`` replicates uses one draw of the parameters.

        Parameters
        ----------
        random_effects
            In a multilevel model: "conditional", the default, uses that draw's effect of each
            group. "marginal" draws new effects from its covariance, and "zero" sets them to 0.
        """
        return simulate_fitted_rows(self.model, n, seed, random_effects, self.uncertainty)

    def prior_predictive(self, n: int = 1, seed: int | None = None) -> AnyArray:
        """Draw from the prior predictive of the fitted rows, with shape (rows, ``n``).

        Each of the ``n`` replicates has new parameters and group effects from the priors.
        """
        with limit_blas_threads():
            return simulate_prior_predictive(self.model, self.uncertainty, n, seed)

    def sensitivity(
        self,
        estimates: Estimates | None = None,
        *,
        priors: str | Sequence[str] | None = None,
        threshold: float = SENSITIVITY_THRESHOLD,
    ) -> Table:
        """Measure how each marginal posterior changes if the prior or the likelihood is scaled.

        This is power scaling by importance sampling (Kallioinen et al., 2024), so nothing is
        refitted. The columns are ``prior``, ``likelihood`` and ``diagnosis``.

        Parameters
        ----------
        estimates
            A result of this fit, such as ``effects()``. The default is the parameters.
        priors
            The terms of `priors` to scale. The default is all of them.
        threshold
            The value from which a quantity counts as sensitive.

        Examples
        --------
        >>> post = gk.bayes_glm("vote ~ ideology", gk.example("election"), "binomial", seed=1)
        >>> post.sensitivity(post.effects())["diagnosis"].tolist()
        ['ok']
        """
        with limit_blas_threads():
            return build_sensitivity_table(
                self.model, self.uncertainty, estimates, priors, threshold
            )

    def loo(
        self, by: Any = None, *, refit: bool | int = DEFAULT_REFIT_COUNT, progress: bool = True
    ) -> Loo:
        """Cross-validate by leaving out one row or group at a time.

        Pareto-smoothed importance sampling gives each density. Random effects that only the
        held-out rows inform are integrated out, so a held-out group is predicted as a new one.

        Parameters
        ----------
        by
            A grouping factor, a column that the fit holds (see ``keep=``), or an array. Rows with
            the same value are held out together.
        refit
            The most rows or groups with too high a Pareto k to refit the model without, the highest
            first. True refits without each of them, and False makes no refit.
        progress
            Whether long refits show a progress bar.

        Examples
        --------
        >>> data = gk.example("election")
        >>> one = gk.bayes_glm("vote ~ ideology", data, "binomial", seed=1).loo()
        >>> other = gk.bayes_glm("vote ~ age", data, "binomial", seed=1).loo()
        >>> difference, error = one.difference(other)
        >>> difference > 4 * error
        True
        """
        groups = find_loo_groups(self.model, by)
        return compute_loo(self.model, self.uncertainty, groups, refit, progress)

    def rope(
        self, low: float | None = None, high: float | None = None, *, level: float = 0.95
    ) -> Estimates:
        """Compute each coefficient's probability of a region of practical equivalence.

        The bounds are those of `Estimates.rope`. Without any, the coefficients are standardized,
        and the region is ±0.1 standard deviations of the outcome on the link scale: ±0.18 under a
        logit link, and ±0.1 under a probit or log link.

        Examples
        --------
        >>> post = gk.bayes_glm("vote ~ ideology", gk.example("election"), "binomial", seed=1)
        >>> float(post.rope()["prob_above"][1])
        1.0
        """
        return tabulate_rope(self.model, self.uncertainty, low, high, level)

    def r_squared(self, level: float = 0.95, *, random_effects: str | None = None) -> Estimates:
        """Compute the Bayesian R²: the explained fraction of the variance of new outcomes.

        Parameters
        ----------
        random_effects
            In a multilevel model: "conditional", the default, counts the groups' effects as
            explained. "marginal" is for new groups, and counts their variance as unexplained.
            "zero" sets the effects to 0.
        """
        return estimate_r_squared(self.model, self.uncertainty, level, random_effects)

    def to_arviz(
        self,
        log_likelihood: bool | None = None,
        *,
        predictive: bool | None = None,
        prior: bool | None = None,
        thin: int = 1,
        seed: int | None = 0,
    ) -> Any:
        """Convert the fit to the xarray DataTree that ArviZ reads.

        The outcome is ``y``, with each row repeated by its ``frequency``. A group-level effect such
        as ``x | g`` has the dimension ``g_level``. A coefficient named ``chain`` or ``draw``
        becomes ``chain_`` or ``draw_``. The draws of a prior-only fit are in the group ``prior``.

        Parameters
        ----------
        log_likelihood, predictive, prior
            Whether to add the pointwise log-likelihood, simulated outcomes, and draws from the
            priors. None adds them if they exist and are within the size limit, and otherwise gives
            the reason in the tree's ``attrs``. True raises an error instead.
        thin
            The interval between the retained draws of each chain.
        seed
            That of the simulated outcomes and the draws from the priors.
        """
        from glmkit.api.arviz import convert_to_arviz

        with limit_blas_threads():
            return convert_to_arviz(
                self.model,
                self.uncertainty,
                log_likelihood=log_likelihood,
                predictive=predictive,
                prior=prior,
                thin=thin,
                seed=seed,
            )
