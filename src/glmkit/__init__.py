"""Fit, check and interpret generalized linear models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from glmkit.errors import (
    ConvergenceError,
    DataError,
    FormulaError,
    GlmError,
    GlmWarning,
    RequestError,
)

if TYPE_CHECKING:
    from glmkit.api.bayes_fit import BayesFit as BayesFit
    from glmkit.api.bayesian import bayes_glm as bayes_glm
    from glmkit.api.comparison import compare as compare
    from glmkit.api.comparison import table as table
    from glmkit.api.estimates import Estimates as Estimates
    from glmkit.api.estimates import plot as plot
    from glmkit.api.exploration import explore as explore
    from glmkit.api.exploration import split as split
    from glmkit.api.fit import Fit as Fit
    from glmkit.api.fit import glm as glm
    from glmkit.api.saving import load as load
    from glmkit.bayes.priors import LKJ as LKJ
    from glmkit.bayes.priors import Cauchy as Cauchy
    from glmkit.bayes.priors import Exponential as Exponential
    from glmkit.bayes.priors import Flat as Flat
    from glmkit.bayes.priors import Gamma as Gamma
    from glmkit.bayes.priors import HalfCauchy as HalfCauchy
    from glmkit.bayes.priors import HalfNormal as HalfNormal
    from glmkit.bayes.priors import HalfStudentT as HalfStudentT
    from glmkit.bayes.priors import Laplace as Laplace
    from glmkit.bayes.priors import LogNormal as LogNormal
    from glmkit.bayes.priors import Normal as Normal
    from glmkit.bayes.priors import StudentT as StudentT
    from glmkit.datasets import example as example
    from glmkit.families import Family as Family
    from glmkit.families import Link as Link
    from glmkit.formula.functions import register_function as register_function
    from glmkit.inference.survey import Survey as Survey
    from glmkit.io.reader import read as read
    from glmkit.report.table import Table as Table

__version__ = "0.1.0"

# Each name's module is imported on first use, which keeps `import glmkit` fast.
_MODULE_BY_NAME = {
    "BayesFit": "api.bayes_fit",
    "Cauchy": "bayes.priors",
    "Estimates": "api.estimates",
    "Exponential": "bayes.priors",
    "Family": "families",
    "Fit": "api.fit",
    "Flat": "bayes.priors",
    "Gamma": "bayes.priors",
    "HalfCauchy": "bayes.priors",
    "HalfNormal": "bayes.priors",
    "HalfStudentT": "bayes.priors",
    "LKJ": "bayes.priors",
    "Laplace": "bayes.priors",
    "Link": "families",
    "LogNormal": "bayes.priors",
    "Normal": "bayes.priors",
    "StudentT": "bayes.priors",
    "Survey": "inference.survey",
    "Table": "report.table",
    "bayes_glm": "api.bayesian",
    "compare": "api.comparison",
    "example": "datasets",
    "explore": "api.exploration",
    "glm": "api.fit",
    "load": "api.saving",
    "plot": "api.estimates",
    "read": "io.reader",
    "register_function": "formula.functions",
    "split": "api.exploration",
    "table": "api.comparison",
}

__all__ = [
    "ConvergenceError",
    "DataError",
    "FormulaError",
    "GlmError",
    "GlmWarning",
    "RequestError",
]
__all__ += list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'glmkit' has no attribute '{name}'")
    globals()[name] = member = getattr(import_module(f"glmkit.{_MODULE_BY_NAME[name]}"), name)
    return member


def __dir__() -> list[str]:
    return sorted(__all__)
