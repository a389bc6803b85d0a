"""Estimates with their labels, notes and joint uncertainty: the content of a result table."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, time
from typing import Any, Literal

import numpy as np

from glmkit.array_types import AnyArray, Array, IntArray, Mask
from glmkit.data.columns import Level, format_level
from glmkit.families.links import IDENTITY
from glmkit.families.records import PredictorSpec
from glmkit.inference.comparisons import RatioScale
from glmkit.inference.joint_estimates import EstimateSummary, JointEstimates
from glmkit.inference.uncertainty import NonEstimabilityReasons
from glmkit.inference.wald import IntervalScale

type EstimateKind = Literal[
    "coefficients",
    "predictions",
    "effects",
    "contrasts",
    "variance_components",
    "random_effects",
    "icc",
]

NUMERIC_COLUMNS = (
    "estimate",
    "std_error",
    "statistic",
    "df",
    "p_value",
    "conf_low",
    "conf_high",
    "prob_direction",
    "prob_below",
    "prob_inside",
    "prob_above",
)


class DeferredText(ABC):
    """Text that is expensive to compute, and is computed only when it is formatted."""

    @abstractmethod
    def __str__(self) -> str: ...


@dataclass(frozen=True, kw_only=True)
class TitleParts:
    """A table's title. A change of scale replaces its ``subject``, the quantity that it names."""

    prefix: str = ""
    subject: str
    suffix: str = ""


@dataclass(frozen=True, eq=False, kw_only=True)
class LabeledEstimates:
    """Estimates with everything that is needed to print them or to derive others from them.

    Attributes
    ----------
    labels
        The columns that identify each estimate.
    unit, part_units
        The quantity that is estimated, for an axis; and for coefficients as ratios, each part's.
    uncertainty_note
        The source of the standard errors.
    user_variables
        For each label that is a variable of the data, that variable's name. The other labels,
        such as ``term``, are the library's.
    notes
        What was averaged over, and anything else that also applies to derived estimates.
    undefined_reason
        Why an estimate would be NaN, other than for the fit's ``reasons``. None if that needs no
        warning, which is always so for the rows that ``is_incomplete`` marks.
    overrides, override_note
        Columns that replace those of the summary, such as profile intervals, and their method.
    baseline_terms
        The terms that are intercepts or thresholds.
    predictors
        For coefficients, the linear predictors that the labels ``part`` and ``outcome`` name.
    ratio_scale
        How ratios of the estimates are computed, if they are means on a transformed scale.
    is_correlation
        For variance components, the rows that are correlations and not standard deviations.
    is_hypothesis
        Whether the rows are the user's equations, which can contradict each other.
    """

    labels: dict[str, AnyArray]
    joint_estimates: JointEstimates
    kind: EstimateKind
    title_parts: TitleParts
    unit: str
    uncertainty_note: str
    reasons: NonEstimabilityReasons
    scale: IntervalScale = field(default_factory=IntervalScale)
    user_variables: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    undefined_reason: str | DeferredText | None = None
    is_incomplete: Mask | None = None
    overrides: dict[str, Array] = field(default_factory=dict)
    override_note: str | None = None
    baseline_terms: tuple[str, ...] = ()
    part_units: dict[Level | None, str | None] = field(default_factory=dict)
    predictors: tuple[PredictorSpec, ...] = ()
    ratio_scale: RatioScale = field(default_factory=RatioScale)
    is_correlation: Mask | None = None
    is_hypothesis: bool = False

    def __len__(self) -> int:
        return len(self.joint_estimates)

    @property
    def title(self) -> str:
        return self.title_parts.prefix + self.title_parts.subject + self.title_parts.suffix

    @property
    def is_equivalence_test(self) -> bool:
        """Whether the statistics are those of two one-sided tests."""
        return "statistic" in self.overrides

    def summarize(self, level: float) -> EstimateSummary:
        """Compute the numeric columns at the confidence ``level``, with ``overrides`` applied."""
        summary = self.joint_estimates.summarize(self.scale, level)
        return replace(summary, columns=summary.columns | self.overrides)

    def to_natural_scale(self) -> JointEstimates:
        """Return the estimates on the scale on which they are printed."""
        if not self.scale.is_on_link_scale or self.scale.link == IDENTITY:
            return self.joint_estimates
        return self.joint_estimates.combine(self.scale.link.mean, [np.arange(len(self))])

    def to_link_scale(self) -> JointEstimates:
        """Return the estimates on the scale on which their intervals are symmetric."""
        if self.scale.is_on_link_scale or self.scale.link == IDENTITY:
            return self.joint_estimates
        return self.joint_estimates.combine(self.scale.link.predictor, [np.arange(len(self))])

    def take(self, rows: IntArray) -> LabeledEstimates:
        return replace(
            self,
            labels={name: column[rows] for name, column in self.labels.items()},
            joint_estimates=self.joint_estimates.take(rows),
            scale=self.scale.take(rows),
            is_incomplete=None if self.is_incomplete is None else self.is_incomplete[rows],
            is_correlation=None if self.is_correlation is None else self.is_correlation[rows],
            overrides={name: column[rows] for name, column in self.overrides.items()},
        )

    def format_row_names(
        self, rows: Sequence[int] | IntArray, labels: Sequence[str] | None = None
    ) -> list[str]:
        """Format ``rows`` by their ``labels`` (by default all), as in ``age, region = NE``."""

        def format_row_name(row: int) -> str:
            values = ((label, self.labels[label][row]) for label in labels or self.labels)
            texts = (
                f"{label} = {format_label(value)}"
                if label in self.user_variables or label in ("outcome", "row")
                else format_label(value)
                for label, value in values
                if value is not None
            )
            return ", ".join(texts) or "the average"

        return [format_row_name(row) for row in rows]


def format_label(value: Any) -> str:
    """Format a label: a fraction to 6 significant digits, and a midnight as its date."""
    if type(value) is str:
        return value
    scalar = value.item() if isinstance(value, np.generic) else value
    if isinstance(scalar, datetime) and scalar.time() == time():
        scalar = scalar.date()
    return f"{scalar:.6g}" if isinstance(scalar, float) and scalar % 1 else format_level(scalar)


def build_label_column(values: Sequence[object]) -> AnyArray:
    """Build a numeric array if all ``values`` are numeric, and otherwise an object array."""
    if values and all(type(value) in (int, float) for value in values):
        return np.array(values)
    column = np.empty(len(values), object)
    column[:] = values
    return column


def merge_user_labels(
    library_labels: Mapping[str, AnyArray], user_labels: Sequence[tuple[str, str, AnyArray]]
) -> tuple[dict[str, AnyArray], dict[str, str]]:
    """Append ``user_labels``, each an argument, a variable and its values, to the library's.

    A variable whose name is in use, such as ``estimate``, is labeled ``by_estimate``. Returns the
    `LabeledEstimates` attributes ``labels`` and ``user_variables``.
    """
    labels, user_variables = dict(library_labels), {}
    for argument, variable, values in user_labels:
        label = variable
        while label in labels or label in NUMERIC_COLUMNS:
            label = f"{argument}_{label}"
        labels[label], user_variables[label] = values, variable
    return labels, user_variables
