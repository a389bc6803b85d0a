"""One draw of a mixed model's effects from their distribution given the outcomes.

If the model is true, the draw and the outcomes have the joint distribution of the true effects and
the outcomes (Waagepetersen, 2006). The drawn effects are then independent normal variates, and the
rows follow the single-level model that has them as offsets. The modes have neither property.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from glmkit.array_types import Array
from glmkit.checks.effect_design import (
    BlockEffects,
    IndexedSums,
    SphericalDesign,
    accumulate_sums,
    get_fitted_effects,
    sum_by_index,
)
from glmkit.execution.blocks import Blocks
from glmkit.families import Family
from glmkit.families.records import ObservedRows, Parameters
from glmkit.fitting.fitted_model import FittedModel
from glmkit.fitting.mixed_solution import add_random_offsets
from glmkit.jets import Value
from glmkit.model.block import ModelBlock
from glmkit.model.parameter_layout import apply_weights

# The visits to each grouping factor, and the Metropolis-Hastings steps in each visit.
_SWEEP_COUNT = 3
_STEPS_PER_SWEEP = 4
# Student's t proposals cover the tail of a small group's distribution, which is the prior's.
_PROPOSAL_DF = 6.0

# A block's outcomes, its row parameters at the modes, and its design of the effects.
type _SamplerBlock = tuple[ObservedRows, list[Value], BlockEffects]


@dataclass(frozen=True, eq=False, kw_only=True)
class EffectDraw:
    """A mixed ``model`` with drawn ``values`` of its spherical effects, ordered as the modes."""

    model: FittedModel
    values: Array

    @cached_property
    def coefficients(self) -> list[Array]:
        """Each factor's drawn ``b``, with shape (effects, levels)."""
        drawn = replace(self.model.get_conditional_effects(), modes=self.values)
        return drawn.compute_coefficients(self.model.parameters)

    @cached_property
    def conditional_model(self) -> FittedModel:
        """`FittedModel.conditional_model`, with the drawn effects in place of the modes."""
        model = self.model
        structure, layout = (
            model.get_conditional_effects().structure,
            model.specification.parameter_layout,
        )
        step = partial(add_random_offsets, structure, layout.part_indices, self.coefficients)
        return replace(model.conditional_model, rows=model.rows.transform(step))


def draw_conditional_effects(model: FittedModel, entropy: int) -> EffectDraw:
    """Draw a mixed model's effects given its outcomes, at the estimates of its parameters.

    The normal approximation is exact in a normal linear model. In others it starts a Markov chain,
    because a small group's distribution is skewed.
    """
    conditional, generator = get_fitted_effects(model), np.random.default_rng([entropy, 1])
    normals = generator.standard_normal(len(conditional.modes))
    values = conditional.modes + conditional.precision.solve_upper(normals)
    if not model.family.is_linear_normal:
        sampler, factor_count = _LevelSampler(model, generator), len(conditional.structure.factors)
        with np.errstate(all="ignore"):
            for factor_index in list(range(factor_count)) * _SWEEP_COUNT:
                sampler.update_factor(values, factor_index)
    return EffectDraw(model=model, values=values)


def mask_invalid_rows(family: Family, parameters: Parameters, kernel: Array) -> Array:
    """Return ``kernel`` with -inf for the rows whose ``parameters`` are outside the domain."""
    for bound in family.domain.bounds:
        kernel = np.where(bound.compute_margin(parameters) > 0, kernel, -np.inf)
    return kernel


@dataclass(frozen=True, eq=False)
class _LevelSampler:
    """Metropolis-Hastings updates of one factor's levels, which are independent given the rest."""

    model: FittedModel
    generator: np.random.Generator

    @cached_property
    def _design(self) -> SphericalDesign:
        return SphericalDesign.from_model(self.model)

    @cached_property
    def _blocks(self) -> Blocks[_SamplerBlock]:
        model, design = self.model.conditional_model, self._design
        layout, point = model.likelihood.parameter_layout, model.solution.point

        def prepare_block(block: ModelBlock) -> _SamplerBlock:
            parameters = layout.compute_row_parameters(block.designs, block.offsets, point)
            return block.observed, parameters, design(block)

        return model.likelihood.rows.transform(prepare_block)

    @cached_property
    def _proposal_roots(self) -> list[tuple[Array, Array]]:
        """By factor, the Cholesky factor of each level's precision, and its inverse."""
        conditional, roots = self.model.get_conditional_effects(), []
        precision = conditional.precision
        for index, factor in enumerate(conditional.structure.factors):
            indices = conditional.locate_effects(index, np.arange(factor.shape[1])).T
            positions = precision.pattern.locate_entries(indices[:, :, None], indices[:, None])[0]
            root = np.linalg.cholesky(precision.values[positions])
            roots.append((root, np.linalg.inv(root)))
        return roots

    def update_factor(self, values: Array, factor_index: int) -> None:
        """Update one factor's part of ``values`` in place. A proposal is a noisy Newton step."""
        conditional, generator = self.model.get_conditional_effects(), self.generator
        effects = conditional.get_factor_values(values, factor_index)
        modes = conditional.get_factor_values(conditional.modes, factor_index)
        root, inverse_root = self._proposal_roots[factor_index]

        def evaluate_state() -> tuple[Array, Array]:
            log_density, gradient = self._compute_log_density(values, factor_index)
            whitened = np.einsum("lab,bl->al", inverse_root, gradient)
            # From the steep side of a skewed density, a full step would go far past the mode.
            distance = np.linalg.norm(np.einsum("lba,bl->al", root, effects - modes), axis=0)
            whitened /= np.maximum(np.linalg.norm(whitened, axis=0) / (distance + 0.5), 1.0)
            center = effects + np.einsum("lba,bl->al", inverse_root, whitened)
            is_valid = np.isfinite(log_density) & np.isfinite(center).all(0)
            return np.where(is_valid, log_density, -np.inf), np.where(is_valid, center, modes)

        def compute_log_proposal(whitened: Array) -> Array:
            log_kernel: Array = np.log1p(np.square(whitened).sum(0) / _PROPOSAL_DF)
            return -0.5 * (_PROPOSAL_DF + len(whitened)) * log_kernel

        log_density, center = evaluate_state()
        for _ in range(_STEPS_PER_SWEEP):
            current, level_count = effects.copy(), effects.shape[1]
            scales = np.sqrt(_PROPOSAL_DF / generator.chisquare(_PROPOSAL_DF, level_count))
            noise = generator.standard_normal(effects.shape) * scales
            effects[:] = center + np.einsum("lba,bl->al", inverse_root, noise)
            proposed_density, proposed_center = evaluate_state()
            reverse_noise = np.einsum("lba,bl->al", root, current - proposed_center)
            log_ratio = proposed_density + compute_log_proposal(reverse_noise)
            log_ratio -= log_density + compute_log_proposal(noise)
            is_accepted = log_ratio > -generator.standard_exponential(level_count)
            np.copyto(effects, current, where=~is_accepted)
            np.copyto(log_density, proposed_density, where=is_accepted)
            np.copyto(center, proposed_center, where=is_accepted)

    def _compute_log_density(self, values: Array, factor_index: int) -> tuple[Array, Array]:
        """Compute each level's log density, and its gradient with shape (effects, levels)."""
        model, slots = self.model, self._design.get_slots(factor_index)
        family, dispersion = model.family, model.dispersion
        conditional = model.get_conditional_effects()
        shifts, start = values - conditional.modes, conditional.offsets[factor_index]
        effects = conditional.get_factor_values(values, factor_index)
        level_count = effects.shape[1]

        def sum_block(block: _SamplerBlock) -> IndexedSums:
            observed, parameters, design = block
            changes = np.einsum("jsi,si->ji", design.values, shifts[design.indices])
            parameters = [*map(np.add, parameters, changes), *parameters[len(changes) :]]
            jet = family.bind_rows(observed).compute_derivatives(observed.y, parameters, 1)
            kernel = mask_invalid_rows(family, parameters, jet.value)
            scores = sum(v[slots] * jet.first.get(j, 0.0) for j, v in enumerate(design.values))
            terms = apply_weights(np.vstack([kernel, scores]), observed.kernel_weight, len(kernel))
            return sum_by_index(design.indices[slots.start] - start, terms, level_count)

        sums = accumulate_sums(self._blocks, level_count, sum_block).T / dispersion
        return sums[0] - 0.5 * np.square(effects).sum(0), sums[1:] - effects
