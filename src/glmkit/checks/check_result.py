"""The result of one check, and the order in which results are reported."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Final, Literal

type Verdict = Literal["ok", "problem", "not tested", "negligible", "allowed for", "note"]

OK: Final = "ok"
PROBLEM: Final = "problem"
UNTESTED: Final = "not tested"
# Significant, but below the check's minimum effect size.
NEGLIGIBLE: Final = "negligible"
# A misfit of the variance, to which the fit's standard errors are robust.
ALLOWED: Final = "allowed for"
# Informative, but not a misfit.
NOTE: Final = "note"

NEGLIGIBLE_TEXT = "The departure is statistically significant, but too small to affect the results."

# Checks by decreasing importance: those that invalidate every result, those that bias the
# estimates, those that affect the standard errors, and those that affect only interpretation.
FIT_CHECKS = (
    "sampler",
    "weights",
    "priors",
    "incidental parameters",
    "sample size",
    "few groups",
    "standard errors",
    "finite estimates",
    "aliasing",
    "influential rows",
)
MEAN_CHECKS = (
    "curvature",
    "link",
    "lack of fit",
    "exposure",
    "constant hazard",
    "proportional odds",
    "parallel slopes",
    "correlated effects",
)
VARIANCE_CHECKS = (
    "random intercept",
    "random slope",
    "overdispersion",
    "excess zeros",
    "few zeros",
    "underdispersion",
    "unequal variance",
    "outlying groups",
    "effect distribution",
)
# How a symptom's text refers to its cause, if not by the name of the check.
_CAUSE_DESCRIPTIONS = {
    "weights": "use of the weights",
    "priors": "choice of priors",
    "incidental parameters": "incidental-parameter bias",
    "excess zeros": "excess of zeros",
    "few zeros": "deficit of zeros",
    "random intercept": "omitted random intercept",
    "random slope": "omitted random slope",
    "correlated effects": "correlation of the effects with a predictor",
    "effect distribution": "distribution of the effects",
}


@dataclass(frozen=True)
class CheckResult:
    """The result of one check.

    Attributes
    ----------
    text
        The interpretation of the result.
    measure
        The name of ``statistic``.
    remedy
        Python code that fits a model without the problem.
    cause
        The name of another check whose problem may explain this one.
    """

    check: str
    verdict: Verdict
    text: str
    _: KW_ONLY
    measure: str | None = None
    statistic: float | None = None
    p_value: float | None = None
    term: str | None = None
    remedy: str | None = None
    cause: str | None = None


def assign_verdict(
    passed: CheckResult, significance_level: float, *, is_large: bool
) -> CheckResult:
    """Give ``passed`` the verdict of its p-value. The caller adds a problem's text and remedy."""
    if passed.p_value is None or not passed.p_value < significance_level:
        return passed
    if not is_large:
        return replace(passed, verdict=NEGLIGIBLE, text=NEGLIGIBLE_TEXT)
    return replace(passed, verdict=PROBLEM)


def attribute_to_cause(symptom: CheckResult, cause: CheckResult) -> CheckResult:
    """Return ``symptom`` with ``cause`` and its remedy, which replace any earlier ones."""
    return replace(symptom, remedy=cause.remedy or symptom.remedy, cause=cause.check)


def append_cause_text(result: CheckResult) -> CheckResult:
    """Append a sentence that names ``result.cause``, if there is one."""
    if result.cause is None:
        return result
    description = _CAUSE_DESCRIPTIONS.get(result.cause, result.cause)
    text = f"{result.text} The {description} may be the cause: correct that first, and check again."
    return replace(result, text=text)


def sort_by_importance(
    results: Iterable[CheckResult], *, is_variance_first: bool
) -> list[CheckResult]:
    """Sort the problems to the front, each cause followed by its symptoms. The sort is stable.

    ``is_variance_first`` ranks `VARIANCE_CHECKS` above `MEAN_CHECKS`.
    """
    model_checks = MEAN_CHECKS + VARIANCE_CHECKS
    if is_variance_first:
        model_checks = VARIANCE_CHECKS + MEAN_CHECKS
    ranks = {check: rank for rank, check in enumerate(FIT_CHECKS + model_checks)}

    def get_sort_key(result: CheckResult) -> tuple[int, ...]:
        if result.verdict != PROBLEM:
            return (len(ranks) + 1,)
        checks = [result.cause, result.check] if result.cause else [result.check]
        return tuple(ranks.get(check, len(ranks)) for check in checks)

    return sorted(results, key=get_sort_key)
