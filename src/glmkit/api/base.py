"""The methods that every fit has, whichever estimator produced it.

Modules that fitting does not need are imported on first use, which shortens start-up.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from glmkit.api import coefficients, diagnostics, fitted_rows
from glmkit.api.arguments import validate_path
from glmkit.api.estimates import Estimates
from glmkit.api.results import (
    Findings,
    Goodness,
    InfluenceTable,
    Validation,
    VarianceInflationTable,
)
from glmkit.array_types import Array, IntArray
from glmkit.data.time_zones import TimeColumn
from glmkit.errors import RequestError
from glmkit.execution.threads import limit_blas_threads
from glmkit.fitting.fitted_model import FittedModel
from glmkit.formula.date_binding import DateColumns
from glmkit.inference.uncertainty import Uncertainty
from glmkit.inference.wald import IntervalScale
from glmkit.io.output import write_atomically
from glmkit.io.provenance import ProvenanceMixin, release_model_files
from glmkit.report.document import Document
from glmkit.report.table import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from glmkit.api.prediction import PredictionContext
    from glmkit.inference.retransformation import Retransformation
    from glmkit.store.fits import SavedFit


@dataclass(frozen=True, eq=False, repr=False)
class FitBase(ProvenanceMixin, ABC):
    """A fitted ``model`` with the ``uncertainty`` of its parameters, and ``notes`` on its data.

    ``time_columns`` are the dates and durations among the columns that were read.
    ``saved_retransformation`` is the smearing estimate of a model loaded without its rows.
    """

    model: FittedModel
    uncertainty: Uncertainty
    notes: tuple[str, ...] = ()
    _: KW_ONLY
    time_columns: Mapping[str, TimeColumn] = field(default_factory=dict)
    saved_retransformation: "Retransformation | None" = None

    def __post_init__(self) -> None:
        if self.model.rows.external_row_count:
            with limit_blas_threads():
                self._cache_statistics()

    def _cache_statistics(self) -> None:
        """Compute the statistics of the rows that printing and saving need.

        Rows outside this process become unavailable if their file changes or their cluster closes.
        """
        self._prediction_context.find_retransformation()

    @cached_property
    def _prediction_context(self) -> PredictionContext:
        from glmkit.api import prediction

        return prediction.PredictionContext(
            model=self.model,
            uncertainty=self.uncertainty,
            time_columns=self.time_columns,
            saved_retransformation=self.saved_retransformation,
        )

    @property
    def _date_columns(self) -> DateColumns:
        return DateColumns.from_time_columns(self.time_columns)

    @abstractmethod
    def summary(self) -> Document:
        """Summarize the fit. Printing a fit shows this."""

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    @property
    def formula(self) -> str:
        """The formula, as it was written."""
        return self.model.specification.formula

    @property
    def family(self) -> str:
        """The name of the family."""
        return self.model.family.name

    @property
    def link(self) -> str:
        """The name of the link."""
        return self.model.family.link.name

    @property
    def n(self) -> int:
        """The number of observations: the fitted rows, each counted by its frequency."""
        return int(self.model.row_counts.observation_count)

    @property
    def row_indices(self) -> IntArray:
        """The zero-based indices in the data of the fitted rows, as ``data.iloc`` takes them."""
        return fitted_rows.collect_row_indices(self.model)

    def get_rows(self) -> Table:
        """Return the fitted rows, in the order of `row_indices`, with the columns of the fit.

        Examples
        --------
        >>> fit = gk.glm("vote ~ age", gk.example("election"), "binomial", subset="age > 50")
        >>> fit.get_rows().columns
        ['vote', 'age']
        """
        return fitted_rows.tabulate_rows(self.model, self._date_columns)

    @cached_property
    def _coefficient_values(self) -> Array:
        with limit_blas_threads():
            estimates = coefficients.select_coefficients(self.model, self.uncertainty)
            return estimates.summarize(IntervalScale(), 0.5).columns["estimate"]

    @property
    def coef(self) -> dict[str, float]:
        """Each coefficient by name, in R's order: NaN if aliased, and ±inf if separated."""
        names = (coefficient.name for coefficient in self.model.specification.coefficients)
        return dict(zip(names, self._coefficient_values.tolist(), strict=True))

    @property
    def vcov(self) -> Array:
        """The covariance matrix of the coefficients, in the order of `coef`."""
        with limit_blas_threads():
            estimates = coefficients.select_coefficients(self.model, self.uncertainty)
            return estimates.compute_covariance()

    @property
    def auxiliary(self) -> dict[str, float]:
        """The family's other parameters by name, such as theta or a mixed model's residual_sd."""
        return coefficients.compute_auxiliary_values(self.model, self.uncertainty)

    @property
    def theta(self) -> float | None:
        """The negative binomial's shape: the variance is ``mean + mean**2 / theta``."""
        return self.auxiliary.get("theta")

    def coefficients(
        self,
        exponentiate: bool = False,
        standardize: bool = False,
        ci: str = "wald",
        *,
        level: float = 0.95,
    ) -> Estimates:
        """Tabulate the coefficients with their tests and intervals.

        For a posterior, these are the medians and the credible intervals.

        Parameters
        ----------
        exponentiate
            Return odds ratios, rate ratios or the like.
        standardize
            Return the coefficients of the same model with its numeric variables centered and
            divided by their standard deviations, and the original ones as the column ``per_unit``.
            Factors and 0/1 variables are not standardized.
        ci
            "wald", or "profile" for profile likelihood intervals. Those are more accurate in small
            samples, and exist under separation and on a boundary. A Firth fit's are penalized. A
            posterior accepts only the default.

        Examples
        --------
        >>> fit = gk.glm("vote ~ age + ideology", gk.example("election"), "binomial")
        >>> fit.coefficients(exponentiate=True, ci="profile").title
        'Odds ratios'
        """
        return coefficients.tabulate_coefficients(
            self.model,
            self.uncertainty,
            exponentiate=exponentiate,
            standardize=standardize,
            ci=ci,
            level=level,
        )

    def variance_components(self, ci: str = "wald", *, level: float = 0.95) -> Estimates:
        """Tabulate the standard deviations and correlations of a mixed model's random effects.

        The labels are ``group`` and ``term``. A Gaussian model also has the group "Residual". A
        variance has no Wald test; to test one, `compare` the fits with and without it. A posterior
        has their medians and credible intervals.

        Parameters
        ----------
        ci
            "wald", for intervals on the log scale and on Fisher's z scale; or "profile" for profile
            likelihood intervals, which are more accurate and exist for an estimate of 0, 1 or -1.
            A posterior accepts only the default.

        Examples
        --------
        >>> fit = gk.glm("log(investment) ~ year + (1 + year | firm)", gk.example("investment"))
        >>> fit.variance_components()["term"].tolist()
        ['sd(Intercept)', 'sd(year)', 'cor(Intercept, year)', 'sd']
        """
        from glmkit.api import mixed

        return mixed.tabulate_variance_components(self.model, self.uncertainty, ci=ci, level=level)

    def random_effects(self, *, level: float = 0.95) -> Estimates:
        """Tabulate each group's deviations from the coefficients, as lme4's ``ranef``.

        The labels are ``group``, ``level`` and ``term``. The estimates are the conditional modes,
        and ``std_error`` is the conditional standard deviation given the estimated parameters. For
        a posterior they summarize the draws, and so include the uncertainty of the parameters.

        Examples
        --------
        >>> fit = gk.glm("log(investment) ~ year + (1 | firm)", gk.example("investment"))
        >>> len(fit.random_effects())
        11
        """
        from glmkit.api import mixed

        return mixed.tabulate_random_effects(self.model, self.uncertainty, level=level)

    def icc(self, *, level: float = 0.95) -> Estimates:
        """Estimate each grouping factor's intraclass correlation, and the "Total" of several.

        It is the factor's fraction of the variance that remains after the fixed terms, on the scale
        of the linear predictor. Binomial and ordinal models use their latent variable's variance,
        and the variance due to random slopes is averaged over the rows.

        Examples
        --------
        >>> fit = gk.glm("log(investment) ~ year + (1 | firm)", gk.example("investment"))
        >>> fit.icc()["group"].tolist()
        ['firm']
        """
        from glmkit.api import mixed

        return mixed.tabulate_icc(self.model, self.uncertainty, level=level)

    def test(
        self,
        *statements: str | ArrayLike,
        null: ArrayLike | None = None,
        adjust: str | None = None,
        level: float = 0.95,
    ) -> Estimates:
        """Test equations or inequalities in the coefficients, such as ``"x > 0.5"``.

        See `Estimates.test` and `Estimates.joint`.

        Examples
        --------
        >>> fit = gk.glm("vote ~ age + ideology", gk.example("election"), "binomial")
        >>> fit.test("exp(10 * age) = 1", "ideology = 1").joint()["df"].tolist()
        [2]
        """
        return coefficients.tabulate_hypotheses(
            self.model, self.uncertainty, statements, null=null, adjust=adjust, level=level
        )

    def predict(
        self,
        data: Any = None,
        scale: str = "response",
        interval: str = "confidence",
        *,
        part: str | None = None,
        outcome: Any = None,
        offset: Any = None,
        exposure: Any = None,
        unseen: str = "error",
        random_effects: str | None = None,
        level: float = 0.95,
        to: str | os.PathLike[str] | None = None,
    ) -> Estimates | Any:
        """Predict each row of the data, in order. A row with a missing value gives NaN.

        The column ``row`` numbers the data's rows from 1, as messages do.

        A Dask frame gives a lazy Dask frame with the same index.

        Parameters
        ----------
        data
            New rows. By default, the fitted rows.
        scale
            "response", "link", "rate" for the mean per unit of exposure, or "outcome" for the mean
            of the untransformed ``y`` in a formula such as ``log(y) ~ x``.
        interval
            "confidence" for the mean, or "prediction" for a new observation.
        part, outcome
            The quantity to predict where a family has several, as for `margins`.
        offset, exposure
            Those of the new rows, as a number, an array or a column's name. They replace the
            model's column.
        unseen
            For a row with a factor level that the fitted rows do not have: "error", or "nan" to
            give it NaN and predict the other rows.
        random_effects
            For a model with group-level terms, as for `margins`. The default is "conditional".
            For a group that is new, missing or not given, that is "marginal" in its factor.
        to
            A ``.parquet`` or ``.csv`` file to write any number of predictions to. The method then
            returns None.

        Examples
        --------
        >>> fit = gk.glm("vote ~ ideology", gk.example("election"), "binomial")
        >>> fit.predict({"ideology": [1, 4, 7]})["estimate"].round(2)
        array([0.01, 0.28, 0.93])
        """
        from glmkit.api import prediction

        options = prediction.RowPredictionOptions(
            scale=scale, interval=interval, part=part, outcome=outcome,
            offset=offset, exposure=exposure, unseen=unseen, random_effects=random_effects,
            level=level,
        )  # fmt: skip
        return prediction.predict_rows(self._prediction_context, options, data, to)

    def margins(
        self,
        variables: Any = None,
        *,
        at: Any = None,
        by: str | Sequence[str] | None = None,
        where: str | None = None,
        others: str = "observed",
        data: Any = None,
        scale: str = "response",
        part: str | None = None,
        outcome: Any = None,
        weights: Any = None,
        offset: Any = None,
        exposure: Any = None,
        unconditional: bool | None = None,
        random_effects: str | None = None,
        level: float = 0.95,
    ) -> Estimates:
        """Compute adjusted predictions: average predictions with some variables fixed.

        Parameters
        ----------
        variables
            The same as ``at``. If both are given, their values are crossed.
        at
            Values by variable, which are crossed. A value may be a statistic: "mean", "median",
            "quartiles", "range", "sd", "p10", "levels", "mode" or "grid". A variable's name alone
            means all its levels, or a grid over its range.
        by
            Columns or expressions that group the rows. Each group is averaged over its own rows.
        where
            A condition in the formula language, such as ``"treated == 1"``.
        others
            The values of the variables not in ``at``: as "observed" in each row, their "means"
            (for factors, their proportions), or "balanced" (the same, with equal proportions).
        data, weights
            Another population to average over, and its weights. By default it is weighted as the
            fitted rows were, if it has the same columns.
        scale
            "response", "outcome", "link" or "rate", as for `predict`.
        part
            One part of a family that has several, such as "count" or "zero".
        outcome
            The categories or counts whose probabilities to predict.
        offset, exposure
            Those of ``data``, as for `predict`.
        unconditional
            Whether the standard errors include the sampling of the rows that are averaged over.
            That is the default under a survey design.
        random_effects
            For a model with group-level terms: "marginal", the default, integrates over the
            effects' distribution; "conditional" uses each group's own; "zero" sets them to 0.

        Examples
        --------
        >>> fit = gk.glm("vote ~ age + ideology", gk.example("election"), "binomial")
        >>> fit.margins(at={"ideology": [2, 6]})["estimate"].round(2)
        array([0.03, 0.81])
        """
        from glmkit.api import prediction

        arguments = prediction.AveragingArguments(
            at=at, by=by, where=where, others=others, data=data, scale=scale, part=part,
            outcome=outcome, weights=weights, offset=offset, exposure=exposure,
            unconditional=unconditional, random_effects=random_effects, level=level,
        )  # fmt: skip
        return prediction.tabulate_margins(self._prediction_context, arguments, variables)

    def effects(
        self,
        variables: str | Sequence[str] | Mapping[str, Any] | None = None,
        *,
        change: Any = None,
        compare: str = "difference",
        average: bool = True,
        together: bool = False,
        at: Any = None,
        by: str | Sequence[str] | None = None,
        where: str | None = None,
        others: str = "observed",
        data: Any = None,
        scale: str = "response",
        part: str | None = None,
        outcome: Any = None,
        weights: Any = None,
        offset: Any = None,
        exposure: Any = None,
        unconditional: bool | None = None,
        random_effects: str | None = None,
        level: float = 0.95,
    ) -> Estimates:
        """Compute marginal effects: the change in the prediction with each variable.

        The arguments from ``at`` on are those of `margins`.

        Parameters
        ----------
        variables
            Columns of the data; by default all the model's. A dict gives each its own change.
        change
            By default the exact slope of a numeric variable, the step from 0 to 1 of a 0/1
            variable, and each level of a factor against the reference. Otherwise a step from each
            row's value; "sd" (one standard deviation, centered on the mean), "2sd", "iqr" or
            "range"; a pair ``(from, to)``; and for factors "reference", "pairwise" or "sequential".
        compare
            "difference", "ratio" or "odds_ratio" of the two average predictions; or an elasticity,
            "eyex", "eydx" or "dyex". With ``log(y) ~``, these refer to the untransformed ``y``.
        average
            False gives the effect in each row.
        together
            Change all the variables simultaneously.

        Examples
        --------
        >>> fit = gk.glm("vote ~ age + ideology", gk.example("election"), "binomial")
        >>> fit.effects("age", change=(30, 60), compare="ratio")["contrast"].tolist()
        ['60 / 30']
        """
        from glmkit.api import prediction

        arguments = prediction.AveragingArguments(
            at=at, by=by, where=where, others=others, data=data, scale=scale, part=part,
            outcome=outcome, weights=weights, offset=offset, exposure=exposure,
            unconditional=unconditional, random_effects=random_effects, level=level,
        )  # fmt: skip
        return prediction.tabulate_effects(
            self._prediction_context, arguments, variables=variables, change=change,
            compare=compare, average=average, together=together,
        )  # fmt: skip

    def dose(
        self,
        variable: str,
        p: ArrayLike = 0.5,
        *,
        interval: str = "delta",
        at: Any = None,
        by: str | Sequence[str] | None = None,
        where: str | None = None,
        others: str = "means",
        data: Any = None,
        part: str | None = None,
        outcome: Any = None,
        random_effects: str | None = None,
        level: float = 0.95,
    ) -> Estimates:
        """Estimate the value of a variable at which the prediction is ``p``, such as the LD50.

        The value is in the variable's original units, however the formula transforms it.
        ``interval`` is "delta" or "fieller". The other arguments are those of `margins`, but
        ``others`` must be "means" or "balanced".

        Examples
        --------
        >>> fit = gk.glm("vote ~ ideology", gk.example("election"), "binomial")
        >>> fit.dose("ideology")["estimate"].round(1)
        array([4.8])
        """
        from glmkit.api import prediction

        arguments = prediction.AveragingArguments(
            at=at, by=by, where=where, others=others, data=data, part=part, outcome=outcome,
            random_effects=random_effects, level=level,
        )  # fmt: skip
        return prediction.tabulate_doses(self._prediction_context, arguments, variable, p, interval)

    def fitted(self) -> Array:
        """Return each fitted row's mean; for a categorical outcome, a column for each category.

        It is the estimate of `predict`: for a posterior, the median over the draws.
        """
        return diagnostics.compute_fitted_means(self.model, self.uncertainty)

    def residuals(self, kind: str = "deviance", *, seed: int | None = None) -> Array:
        """Compute each fitted row's residual; for a posterior, its median over the draws.

        Parameters
        ----------
        kind
            "deviance", "pearson", "response" or "working", as in R; "standardized", which is the
            deviance residual divided by its standard deviation; or "quantile", which is standard
            normal under a correct model of any family. A posterior's quantile residuals are those
            of its predictive distribution.
        seed
            For the quantile residuals of a discrete outcome, which are randomized. Those of a
            model with group-level terms are at one draw of its effects, which the seed selects.

        Examples
        --------
        >>> fit = gk.glm("vote ~ age + ideology", gk.example("election"), "binomial")
        >>> fit.residuals("quantile", seed=1).shape
        (944,)
        """
        return diagnostics.compute_residuals_of_kind(self.model, kind, seed, self.uncertainty)

    def influence(self, dfbetas: bool | None = None) -> InfluenceTable:
        """Compute each fitted row's influence measures, as R's ``influence.measures``.

        The columns are ``row`` (in the data, from 1), ``fitted``, ``leverage``,
        ``cooks_distance``, ``std_residual``, ``std_pearson``, ``studentized`` and ``dffits``, as
        they apply to the family, and ``dfbetas[name]`` for each coefficient. A very large table
        omits the DFBETAs unless ``dfbetas`` is True. For a posterior, they measure the influence on
        its means.

        Examples
        --------
        >>> fit = gk.glm("vote ~ age + ideology", gk.example("election"), "binomial")
        >>> print(fit.influence()["leverage"].sum().round(6))
        3.0
        """
        return diagnostics.tabulate_influence(self.model, dfbetas, self.uncertainty)

    def vif(self) -> VarianceInflationTable:
        """Compute each term's generalized variance inflation factor, as ``vif`` in R's car.

        ``se_ratio`` is ``vif ** (1 / (2 * df))``: the factor by which the term's standard errors
        exceed those of a term that is uncorrelated with the others. It is comparable between terms.

        Examples
        --------
        >>> gk.glm("vote ~ age + ideology", gk.example("election"), "binomial").vif().columns
        ['term', 'df', 'vif', 'se_ratio']
        """
        return diagnostics.tabulate_variance_inflation(self.model, self.uncertainty)

    def goodness_of_fit(self) -> Goodness:
        """Compute Pearson and deviance tests and dispersions, the deviance explained, and R².

        A mixed model has the marginal and the conditional R², and its conditional deviance.

        Examples
        --------
        >>> fit = gk.glm("vote ~ age + ideology", gk.example("election"), "binomial")
        >>> 0 < fit.goodness_of_fit()["tjur_r_squared"] < 1
        True
        """
        return diagnostics.tabulate_goodness_of_fit(self.model, self.uncertainty)

    def check(self, level: float = 0.95) -> Findings:
        """Test the model's assumptions, and recommend a change for each that fails.

        Each check gives a statistic, a verdict and, for a problem, a recommended call. A correct
        model passes all the tests together with a probability of about ``level``. Misfit of
        negligible size is not a problem, however significant. The problems come first, in order of
        importance.

        Examples
        --------
        >>> fit = gk.glm("vote ~ age + ideology", gk.example("election"), "binomial")
        >>> "link" in fit.check()["check"]
        True
        """
        return diagnostics.tabulate_checks(self.model, self.uncertainty, level, self._date_columns)

    def validate(
        self,
        data: Any = None,
        folds: int | None = None,
        *,
        groups: Any = None,
        seed: int | None = None,
        bins: int | None = None,
        **arrays: Any,
    ) -> Validation:
        """Measure the out-of-sample prediction error of the model and of the null model.

        Parameters
        ----------
        data
            Held-out rows, with their outcomes. See `split`.
        folds
            Without ``data``, the number of cross-validation folds; by default 10. Each refit
            learns its knots, scales and levels from its own training rows.
        groups
            A column that the fit holds (see ``keep=``), or an array: rows with the same value stay
            in one fold. By default, a clustered fit's clusters, a survey's sampling units, or a
            mixed model's outermost grouping factor. It can also name another grouping factor.
        bins
            The number of bins in the calibration table; by default 10, or 5 for under 500 rows.
        **arrays
            For ``data``, any ``offset``, ``exposure``, ``weights``, ``frequency`` or ``trials``
            that the model was given as an array.

        Examples
        --------
        >>> training, test = gk.split(gk.example("election"), seed=1)
        >>> result = gk.glm("vote ~ age + ideology", training, "binomial").validate(test)
        >>> result.held_out["log_loss"] < result.null["log_loss"]
        True
        """
        from glmkit.api.validation import validate_model

        return validate_model(
            self.model, self.uncertainty, self.time_columns, data=data, folds=folds, groups=groups,
            seed=seed, bins=bins, row_arguments=arrays,
        )  # fmt: skip

    def plot(self, kind: str | None = None, *, ax: Any = None, **options: Any) -> "Figure":
        """Plot the fit, and return the matplotlib figure.

        Parameters
        ----------
        kind
            A variable, for the predictions along it; by default each variable has a panel. Or:

            - "coefficients", "effects": forest plots. Coefficients are ratios where possible.
            - "link": the outcome and the fit against the linear predictor.
            - "check": the four diagnostic plots that best reveal misfit in this family.
            - "diagnostics": R's six plots, which include "residuals", "scale", "cooks", "leverage".
            - "qq", "binned", "rootogram", "calibration", "predictive": one check each.
            - "random_effects", "random_effects_qq", "variance_components": a mixed model's
              caterpillar plots, normal Q-Q plots of its effects, and their standard deviations.
            - "intervals", "trace", "pairs": a posterior's parameters.
            - "prior_predictive": as "predictive", with parameters from the priors.

            A variable with one of these names is plotted with ``x=``.
        ax
            The axes to draw on, or a list with one for each panel.
        **options
            For predictions: ``x``; ``by`` and ``panel``, which map another column to colors or
            panels; ``data=False`` to omit the points; ``draws``, the number of curves from a
            posterior or bootstrap to draw instead of the band; and ``at``, ``others``, ``scale``,
            ``part``, ``outcome``, ``random_effects`` and ``level`` as for `margins`, but with the
            other variables at their "means" by default. A grouping column as ``x``, ``by``,
            ``panel`` or in ``at`` makes ``random_effects="conditional"`` the default.

            "residuals" and "binned" take ``x``; "residuals" and "qq" take ``residuals`` (their
            kind) and ``seed``; "binned" and "calibration" take ``bins``; "trace" and "pairs" take
            ``terms``; "coefficients" takes ``exponentiate``, ``intercept`` and ``level``; "effects"
            takes those of `effects`.

            The predictive plots take ``by``, for a panel or an interval for each group;
            ``statistic``: "mean", "median", "sd", "min", "max", "zeros" or a function of an array;
            ``where``, a condition on the rows; ``draws``, ``seed`` and ``random_effects``.

        Examples
        --------
        >>> fit = gk.glm("vote ~ age + ideology", gk.example("election"), "binomial")
        >>> fit.plot("ideology", by="age").axes[0].get_ylabel()
        'Probability of vote = Dole'
        """
        from glmkit.api.plot_kinds import plot_fit
        from glmkit.plots.context import PlotContext

        return plot_fit(self, PlotContext(ax, date_columns=self._date_columns), kind, options)

    def report(self, path: str | os.PathLike[str], *, title: str | None = None) -> None:
        """Write an HTML page with the data's summary, the model, effects, plots and checks.

        The page needs no other file and no network. Its plots show rows of the data.
        """
        from glmkit.api.html_report import write_report

        write_report(self, path, title)

    def save(
        self, path: str | os.PathLike[str], with_data: bool = False, with_groups: bool = False
    ) -> None:
        """Write the fit to one file, which `load` opens in this and every later release.

        Parameters
        ----------
        path
            Any file name; ``.glm`` is the usual extension. An existing file is replaced atomically,
            unless it holds the model's data.
        with_data
            Whether to include the fitted rows. Without them the file can be shared, and methods
            that average over rows require ``data=``.
        with_groups
            Whether to include the identifiers and effects of a mixed model's groups, which
            conditional predictions need. ``with_data`` implies it.

        Examples
        --------
        >>> import pathlib, tempfile
        >>> fit = gk.glm("vote ~ ideology", gk.example("election"), "binomial")
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     fit.save(pathlib.Path(directory, "vote.glm"))
        ...     gk.load(pathlib.Path(directory, "vote.glm")).coef == fit.coef
        True
        """
        from glmkit.store.fits import write_fit

        validate_path(path)
        for name, value in (("with_data", with_data), ("with_groups", with_groups)):
            if not isinstance(value, bool):
                raise RequestError(f"{name}= is True or False, not {value!r:.40}.")
        mixed = self.model.mixed
        loses_groups = not with_groups and mixed is not None and mixed.conditional is not None
        if with_data or not (self.model.rows.is_available or loses_groups):
            # No rows or groups are lost if this replaces the file that the model was loaded from.
            release_model_files()
        with write_atomically(path) as file, limit_blas_threads():
            write_fit(file, self._to_saved_fit(with_data), with_data, self._provenance, with_groups)

    def _to_saved_fit(self, with_data: bool) -> SavedFit:
        from glmkit.store.fits import SavedFit

        context = self._prediction_context
        return SavedFit(
            model=self.model,
            uncertainty=self.uncertainty,
            notes=self.notes,
            time_columns=self.time_columns,
            retransformation=None if with_data else context.find_retransformation(),
        )
