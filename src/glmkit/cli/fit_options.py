"""The options that specify a model and its estimator, and the fit that they request."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from cyclopts import Parameter

import glmkit as gk
from glmkit.cli.messages import rename_options
from glmkit.cli.options import (
    Count,
    KeywordArguments,
    Number,
    OptionGroup,
    Switch,
    Text,
    TextList,
    define_flag,
    define_group,
    parse_scalar_list,
)
from glmkit.cli.values import parse_priors
from glmkit.errors import Option, RequestError, validate_count
from glmkit.io.tables import DataTable

type AnyFit = gk.Fit | gk.BayesFit


@define_group("Model", 6)
@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ModelOptions(OptionGroup):
    """The options that `glm` and `bayes_glm` have in common."""

    family: Annotated[Text, define_flag("gaussian (the default), binomial, poisson, negbin...")] = (
        None
    )
    link: Annotated[Text, define_flag("The link, instead of the family's default.")] = None
    subset: Annotated[Text, define_flag("The rows to fit, or a subpopulation: 'age > 50'.")] = None
    weights: Annotated[Text, define_flag("The column of precision weights; see also --survey.")] = (
        None
    )
    frequency: Annotated[Text, define_flag("The column of frequency weights.")] = None
    trials: Annotated[Text, define_flag("The column of a binomial outcome's trials.")] = None
    offset: Annotated[Text, define_flag("A column to add to the linear predictor.")] = None
    exposure: Annotated[
        Text, define_flag("The column of person-time, or another rate denominator.")
    ] = None
    order: Annotated[TextList, define_flag("The outcome's categories, lowest first.")] = None
    keep: Annotated[TextList, define_flag("Other columns to save with the fitted rows.")] = None

    def to_arguments(self) -> KeywordArguments:
        order = {"order": parse_scalar_list(self.order)} if self.order else {}
        return super().to_arguments() | order


@define_group("Estimates and standard errors", 7)
@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class EstimationOptions(OptionGroup):
    """The options of `glm` alone, and the bootstrap."""

    method: Annotated[
        Text,
        define_flag("The estimator: ml, firth, or reml (the default of a linear mixed model)."),
    ] = None
    quadrature: Annotated[
        Count, define_flag("A mixed model's nodes for each effect; 1 is Laplace's method.")
    ] = None
    vcov: Annotated[
        Text,
        define_flag(
            "Standard errors: model (the default), or robust HC0 to HC3. With --cluster: "
            "CR2 (the default), HC0 or HC1. For a linear mixed model: kenward_roger."
        ),
    ] = None
    cluster: Annotated[TextList, define_flag("One or two columns of clusters.")] = None
    bootstrap: Annotated[Count, define_flag("The number of bootstrap samples.")] = None


@define_group("Survey design", 8)
@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SurveyOptions(OptionGroup):
    """The parameters of `Survey`."""

    weights: Annotated[Text, define_flag("The column of sampling weights.", "--survey")] = None
    strata: Annotated[Text, define_flag("The column of strata.")] = None
    psu: Annotated[Text, define_flag("The column of primary sampling units.")] = None
    fpc: Annotated[Text, define_flag("The column of population sizes or sampling fractions.")] = (
        None
    )
    lonely: Annotated[Text, define_flag("For strata of one unit: adjust, average, certainty.")] = (
        None
    )
    replicates: Annotated[
        TextList, define_flag("Columns of replicate weights, or their prefix.")
    ] = None
    method: Annotated[Text, define_flag("BRR, Fay, JK1, JKn, SDR...", "--replicate-method")] = None
    scale: Annotated[
        TextList, define_flag("The replicates' variance multiplier.", "--replicate-scale")
    ] = None
    rho: Annotated[Number, define_flag("Fay's coefficient.")] = None
    combined: Annotated[
        Switch, define_flag("Whether replicates include the weights.", negative="--no-combined")
    ] = None
    mse: Annotated[Switch, define_flag("Center replicates on the full sample's estimate.")] = None
    df: Annotated[Number, define_flag("Degrees of freedom, instead of the design's.")] = None

    def build_survey(self) -> gk.Survey:
        arguments = self.to_arguments()
        if self.scale:
            arguments["scale"] = parse_scalar_list(self.scale)
        if len(arguments.get("replicates", ())) == 1:
            arguments["replicates"] = arguments["replicates"][0]
        with rename_options(weights="survey", method="replicate_method", scale="replicate_scale"):
            return gk.Survey(**arguments)


@define_group("Bayesian fit", 9)
@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class BayesOptions(OptionGroup):
    """The options of `bayes_glm` alone."""

    bayes: Annotated[Switch, define_flag("Sample from the posterior.")] = None
    priors: Annotated[
        TextList,
        define_flag(
            "'normal(0, 1)' for all slopes, or by name: 'age=normal(0, 1)', "
            "'sd(g)=exponential(1)', 'cor=lkj(2)'."
        ),
    ] = None
    prior_only: Annotated[Switch, define_flag("Sample from the priors alone.")] = None
    chains: Annotated[Count, define_flag("The number of chains; by default 4.")] = None
    draws: Annotated[Count, define_flag("Draws from each chain; by default 1000.")] = None
    sampler: Annotated[Text, define_flag("auto (the default), independence, hmc or nuts.")] = None
    warmup: Annotated[Count, define_flag("For hmc and nuts, the warmup transitions.")] = None
    target_accept: Annotated[
        Number, define_flag("For hmc and nuts, the target acceptance rate.")
    ] = None

    def to_arguments(self) -> KeywordArguments:
        priors = {"priors": parse_priors(self.priors)} if self.priors else {}
        return super().to_arguments() | priors


@define_group("Checks of a Bayesian fit", 4)
@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class PosteriorCheckOptions(OptionGroup):
    """The options of `BayesFit.loo` and `BayesFit.sensitivity`."""

    loo: Annotated[Switch, define_flag("Add leave-one-out cross-validation.")] = None
    by: Annotated[Text, define_flag("For --loo, hold out each group of this column.")] = None
    refit: Annotated[
        Switch,
        define_flag(
            "For --loo, whether to refit wherever Pareto k is too high; by default a few times.",
            negative="--no-refit",
        ),
    ] = None
    max_refits: Annotated[Count, define_flag("For --loo, the maximum number of refits.")] = None
    sensitivity: Annotated[Switch, define_flag("Add the sensitivity to the priors.")] = None

    def build_loo_arguments(self) -> KeywordArguments | None:
        """Return the arguments of `BayesFit.loo`, or None without ``--loo``."""
        arguments = self.to_arguments()
        arguments.pop("sensitivity", None)
        if not arguments.pop("loo", False):
            if arguments:
                raise RequestError(
                    t"{Option(next(iter(arguments)))} applies to --loo, so add that."
                )
            return None
        if "max_refits" in arguments:
            if "refit" in arguments:
                raise RequestError("Give only one of --refit, --no-refit and --max-refits.")
            arguments["refit"] = validate_count("max_refits", arguments.pop("max_refits"), 0)
        return arguments


def validate_posterior(fit: AnyFit, option_name: str) -> gk.BayesFit:
    """Return ``fit``, or raise an error that names the option if it is not Bayesian."""
    if isinstance(fit, gk.Fit):
        raise RequestError(t"{Option(option_name)} needs a model that is fitted with --bayes.")
    return fit


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class FitOptions:
    """All the options of a fit."""

    model: ModelOptions = ModelOptions()
    estimation: EstimationOptions = EstimationOptions()
    survey: SurveyOptions = SurveyOptions()
    bayes: BayesOptions = BayesOptions()
    seed: Annotated[Count, define_flag("The seed of the random number generator.")] = None

    def list_given_options(self) -> list[str]:
        """List the names of the options that were given and that apply only to a new fit."""
        return [
            *self.model.to_arguments(),
            *self.estimation.to_arguments(),
            *(["survey"] if self.survey.to_arguments() else []),
            *self.bayes.to_arguments(),
        ]

    def fit_model(self, formula: str, data: DataTable, extra_columns: Sequence[str]) -> AnyFit:
        """Fit ``formula`` to ``data``, and retain ``extra_columns`` with the fitted rows."""
        arguments = self.model.to_arguments()
        arguments["keep"] = [*arguments.get("keep", ()), *extra_columns]
        if self.survey.to_arguments():
            arguments["survey"] = self.survey.build_survey()
        estimation, sampling = self.estimation.to_arguments(), self.bayes.to_arguments()
        if sampling.pop("bayes", False):
            if estimation:
                option = Option(next(iter(estimation)))
                raise RequestError(
                    t"{option} does not apply to a Bayesian fit. Omit it or --bayes."
                )
            return gk.bayes_glm(formula, data, **arguments, **sampling, seed=self.seed)
        if sampling:
            option = Option(next(iter(sampling)))
            raise RequestError(t"{option} applies only to a Bayesian fit. Add --bayes.")
        replicate_count = estimation.pop("bootstrap", None)
        if replicate_count is not None:
            # The library's error would name its parameter n, and only after the fit.
            validate_count("bootstrap", replicate_count, 2)
        with rename_options(scale="replicate_scale"):
            fit = gk.glm(formula, data, **arguments, **estimation)
        return fit if replicate_count is None else fit.bootstrap(replicate_count, seed=self.seed)
