"""Sentences that describe average effects, in the units of the outcome, and variance components."""

import math

import numpy as np

from glmkit.array_types import Array
from glmkit.effects.changes import VariableChange
from glmkit.families import Family
from glmkit.inference.comparisons import COMPARISONS
from glmkit.inference.labeled_estimates import format_label
from glmkit.inference.variance_components import VarianceComponent
from glmkit.report.number_formats import format_interval


def describe_effect(
    family: Family,
    change: VariableChange,
    values: Array,
    standard_deviation: float,
    unit_name: str,
    interval_name: str,
) -> str:
    """Return a sentence that describes the effect of ``change``.

    ``values`` has shape (outcome categories, 3): the estimate and its bounds.
    ``standard_deviation`` and ``unit_name`` are those of the changed variable.
    """
    response, name = family.build_response(None, None), change.term
    is_probability = (response.low, response.high) == (0, 1)
    if change.is_slope:
        # A slope per unit is uninformative if the variable spans thousands of units, or a tenth of
        # one.
        step = (
            1.0
            if 0.5 <= standard_deviation < 100 or not standard_deviation > 0
            else 10.0 ** math.floor(math.log10(standard_deviation))
        )
        units = unit_name if step == 1 else f"{step:,.12g} {unit_name}s"
        opening, subject = f"Per {units} of {name}", f"The slope of {name}"
    else:
        step, endpoints = 1.0, (format_label(change.high[name]), format_label(change.low[name]))
        opening = f"Where {name} is {endpoints[0]} rather than {endpoints[1]}"
        subject = f"The difference between {name} = {endpoints[0]} and {name} = {endpoints[1]}"
        if change.label != COMPARISONS["difference"].format_label(*endpoints):
            # The endpoints of a binned variable represent intervals, which the label names.
            opening, subject = (
                f"{word} contrast {change.label} in {name}" for word in ("For the", "The")
            )
    values = values * step * (100 if is_probability else 1)
    if not np.isfinite(values[:, 0]).all():
        return f"{subject} has no finite estimate in these data."
    unit = " percentage points" if is_probability else ""
    if response.outcomes is None:
        magnitude = _describe_magnitude(values[0], unit, interval_name)
        sentence = f"{opening}, the {response.description} is on average {magnitude}."
        includes_zero = values[0, 1] < 0 < values[0, 2]
        return sentence + " The interval includes zero." * bool(includes_zero)
    largest_index, smallest_index = int(values[:, 0].argmax()), int(values[:, 0].argmin())
    first, second = (
        f"{family.outcome.label} = {format_label(response.outcomes[k])}"
        for k in (largest_index, smallest_index)
    )
    increase, decrease = (
        _describe_magnitude(values[k], unit, interval_name) for k in (largest_index, smallest_index)
    )
    return (
        f"{opening}, the probability of {first} is on average {increase}, "
        f"and that of {second} is {decrease}."
    )


def describe_variance_component(
    component: VarianceComponent, values: Array, scale: str, interval_name: str
) -> str:
    """Return a sentence on one component. ``values`` has its estimate and its 95% interval.

    ``scale`` names the scale of the linear predictor, in words that follow a number.
    """
    estimate, low, high = format_interval(*values.tolist())
    interval = "" if np.isnan(values[1:]).any() else f" ({interval_name} {low} to {high})"
    if (block := component.block) is None:
        return f"The residual standard deviation, within groups, is {estimate}{interval}."
    names = [block.effects[index].name for index in component.effect_indices]
    subjects = ["the intercept" if n == "Intercept" else f"the coefficient of {n}" for n in names]
    opening = f"Between the {block.term.grouping.level_count:,} levels of {component.group},"
    if component.is_correlation:
        text = "no defined correlation" if np.isnan(values[0]) else f"a correlation of {estimate}"
        return f"{opening} {' and '.join(subjects)} have {text}{interval}."
    if np.isnan(values[0]):
        return f"{opening} the data do not determine the standard deviation of {subjects[0]}."
    if values[0] == 0:
        return f"{opening} {subjects[0]} has an estimated standard deviation of 0."
    return f"{opening} {subjects[0]} has a standard deviation of {estimate}{scale}{interval}."


def _describe_magnitude(values: Array, unit: str, interval_name: str) -> str:
    """Return, for example, "2.1 percentage points lower (95% interval 0.4 to 3.8 lower)"."""
    estimate, low, high = values.tolist()
    magnitude, lower, upper = (text.lstrip("−") for text in format_interval(estimate, low, high))
    phrase = f"{magnitude}{unit} {'lower' if estimate < 0 else 'higher'}"
    if math.isnan(low + high):
        return f"{phrase} (no interval exists)"
    if low < 0 < high:
        return f"{phrase} ({interval_name} {lower} lower to {upper} higher)"
    bounds = f"{lower} to {upper} higher" if low >= 0 else f"{upper} to {lower} lower"
    return f"{phrase} ({interval_name} {bounds})"
