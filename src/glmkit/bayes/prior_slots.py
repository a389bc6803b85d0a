"""The prior of one parameter, and the keys of priors= that can set it."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, replace

from glmkit.bayes.priors import LKJ, Prior
from glmkit.errors import Option, RequestError


@dataclass(frozen=True, kw_only=True)
class ParameterPrior:
    """The prior of the raw parameter ``index``. The index after the last is that of log(sigma).

    Attributes
    ----------
    is_centered
        Whether the prior is for an intercept or threshold with every column at its mean.
    is_log_scale
        Whether the parameter is the logarithm of the quantity that has the prior.
    """

    name: str
    index: int
    prior: Prior
    is_default: bool = True
    is_centered: bool = False
    is_log_scale: bool = False

    @property
    def is_sign_constraint(self) -> bool:
        """Whether the prior constrains the parameter itself to be positive."""
        return self.prior.is_positive and not self.is_log_scale


@dataclass(frozen=True, kw_only=True)
class PriorSlot:
    """A parameter's ``default`` prior, and the quantity that each key of priors= refers to.

    ``targets`` lists the most specific key first.
    """

    default: ParameterPrior
    targets: dict[str, ParameterPrior]

    def resolve(self, user_priors: Mapping[str, Prior]) -> ParameterPrior:
        """Return the prior of the first key in ``user_priors``, or else the default.

        A prior whose support does not suit the parameter raises a `RequestError`.
        """
        for key, target in self.targets.items():
            if key in user_priors:
                prior = _adapt_prior(target, user_priors[key])
                return replace(target, prior=prior, is_default=False)
        return self.default


def _adapt_prior(target: ParameterPrior, prior: Prior) -> Prior:
    """Return ``prior`` in the form that ``target`` takes, or raise an error if there is none."""
    if isinstance(target.prior, LKJ):
        if not prior.is_proper:
            # Correlation matrices are a bounded set, so the uniform prior is proper.
            return LKJ(1)
        if isinstance(prior, LKJ):
            return prior
        raise RequestError(
            f"The prior {prior} is for one parameter, not for the correlations {target.name}.\n"
            "Give them a prior such as lkj(2)."
        )
    if isinstance(prior, LKJ):
        raise RequestError(
            t"The prior {prior} is for the correlations of a group-level term, not for "
            t"{target.name}.\nGive it in {Option('priors')} with the key 'cor'."
        )
    if prior.is_positive and target.is_centered and not target.is_log_scale:
        raise RequestError(
            f"The prior {prior} is for a slope or a positive parameter, not for {target.name}.\n"
            "Give it a normal, Student t, Cauchy, Laplace or flat prior."
        )
    if target.is_log_scale and not prior.compute_positive_mass() > 0:
        raise RequestError(
            f"The prior {prior} has no mass above 0, and {target.name} is positive.\n"
            "Give the prior of the parameter itself, not of its logarithm; or use lognormal()."
        )
    return prior


def disambiguate_key(key: str, coefficient_keys: Container[str]) -> str:
    """Parenthesize the ``key`` of another parameter if a term or coefficient has it too."""
    return f"({key})" if key in coefficient_keys else key
