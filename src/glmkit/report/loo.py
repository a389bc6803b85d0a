"""The result of leave-one-out cross-validation."""

from dataclasses import dataclass

import numpy as np

from glmkit.array_types import AnyArray, Array, IntArray, Mask
from glmkit.bayes.loo import PointwiseLoo
from glmkit.errors import Message, Option, RequestError, format_list
from glmkit.inference.labeled_estimates import build_label_column
from glmkit.report.table import Table


@dataclass(frozen=True, eq=False, kw_only=True)
class LooGroups:
    """The groups of ``by=``: their ``name``, their ``labels``, and each fitted row's group."""

    name: str
    labels: list[str]
    indices: IntArray


class Loo(Table):
    """The leave-one-out predictive performance of a model, by row or by group.

    Attributes
    ----------
    elpd, std_error
        The expected log predictive density, and its standard error.
    p_loo
        The effective number of parameters.
    pointwise, pareto_k
        The log predictive density and the Pareto k of each fitted row, or of each group.
    refitted, unreliable
        For each of those, whether its density is from a refit, and whether it is unreliable.
    groups
        The labels of the groups, or None if rows were held out.
    """

    def __init__(self, units: PointwiseLoo, groups: LooGroups | None) -> None:
        self.pointwise, self.pareto_k, self.repeats = units.elpd, units.pareto_k, units.frequency
        self.refitted = units.is_refitted
        self.unreliable = _find_unrefitted(units) | units.is_inaccurate
        self.groups: AnyArray | None = None if groups is None else build_label_column(groups.labels)
        self._group_indices = None if groups is None else groups.indices
        self.elpd, self.std_error = self._sum_with_error(units.elpd)
        self.p_loo, p_loo_error = self._sum_with_error(units.in_sample_log_density - units.elpd)
        notes: list[str] = [_describe_reliability(units, groups)]
        if groups is not None:
            notes.append(
                f"The rows of each of the {len(groups.labels):,} groups are predicted jointly."
            )
        if units.is_integrated.any():
            subject = "their own" if groups else "their levels'"
            notes.append(
                f"For {_format_count(units.is_integrated, groups)}, {subject} random effects are "
                "integrated out of the importance weights."
            )
        super().__init__(
            {
                "term": build_label_column(["elpd_loo", "p_loo", "looic"]),
                "estimate": [self.elpd, self.p_loo, -2 * self.elpd],
                "std_error": [self.std_error, p_loo_error, 2 * self.std_error],
            },
            title="Leave-one-out cross-validation" + (f", by {groups.name}" if groups else ""),
            notes=notes,
        )

    def _sum_with_error(self, values: Array) -> tuple[float, float]:
        """Return the frequency-weighted sum of ``values`` and its standard error."""
        count, total = self.repeats.sum(), self.repeats @ values
        squares = self.repeats @ np.square(values - total / count)
        return float(total), float(np.sqrt(squares * count / (count - 1)))

    def difference(self, other: Loo) -> tuple[float, float]:
        """Return this model's elpd minus that of ``other``, and its standard error."""
        left, right, values = self._group_indices, other._group_indices, other.pointwise
        is_same = np.array_equal(self.repeats, other.repeats) and (left is None) == (right is None)
        if (
            left is not None
            and right is not None
            and (is_same := is_same and len(left) == len(right))
        ):
            # The same groups can have another order in the other model.
            matches = right[np.unique(left, return_index=True)[1]]
            is_same, values = np.array_equal(matches[left], right), values[matches]
        if not is_same:
            raise RequestError(
                t"The two results hold out different rows or groups, so they cannot be compared.\n"
                t"Fit both models to the same rows, and give both the same {Option('by')}."
            )
        return self._sum_with_error(self.pointwise - values)


def _find_unrefitted(units: PointwiseLoo) -> Mask:
    return (units.pareto_k > units.max_pareto_k) & ~units.is_refitted


def _format_count(mask: Mask, groups: LooGroups | None) -> str:
    return f"{np.count_nonzero(mask):,} of {len(mask):,} {'groups' if groups else 'rows'}"


def _describe_reliability(units: PointwiseLoo, groups: LooGroups | None) -> Message:
    """State which units were refitted, and which remain unreliable."""
    limit, is_unrefitted = f"{units.max_pareto_k:.2g}", _find_unrefitted(units)

    def format_units(mask: Mask) -> str:
        if groups is None:
            return _format_count(mask, groups)
        labels = format_list([groups.labels[index] for index in np.flatnonzero(mask)], 4)
        return f"{_format_count(mask, groups)} ({labels})"

    sentences: list[str] = []
    if units.is_refitted.any():
        sentences.append(
            f"Refits give the densities of {format_units(units.is_refitted)}, whose Pareto k is "
            f"above {limit}."
        )
    if is_unrefitted.any():
        remedy = Message(t"Refit the model without each of them with {Option('refit', True)}.")
        if units.refit_errors:
            remedy = Message(t"A refit failed: {units.refit_errors[0]}")
        sentences.append(
            Message(
                t"Pareto k is above {limit} in {format_units(is_unrefitted)} with no refit, so the "
                t"estimates are unreliable, and elpd is probably too high. {remedy}"
            )
        )
    if units.is_inaccurate.any():
        sentences.append(
            f"The estimates are unreliable in {format_units(units.is_inaccurate)}, for which the "
            "refit or the integral over the random effects did not converge. Inspect them, and "
            "consider more draws, fewer random slopes or a family with heavier tails."
        )
    elif not is_unrefitted.any():
        subject = "Every other" if sentences else "Every"
        sentences.append(f"{subject} Pareto k is below {limit}, so the estimates are reliable.")
    return Message(" ").join(sentences)
