"""Simulation-based calibration of the posterior (Talts and others, 2018).

Parameters are drawn from the priors and outcomes from the model. If the sampler is correct, the
rank of each true parameter among its posterior draws is uniform. So is that of the true
log-likelihood (Modrák and others, 2023), which detects a posterior that ignores the data.

Each quantity has two Kolmogorov-Smirnov tests: of its ranks, which detects a wrong location, and of
its folded ranks, which detects a wrong scale. A row of the output is one case, or all the cases
with the ranks of each quantity pooled. It fails if its smallest p-value, times its number of tests,
is below 0.001, or if any fit raises an exception. The exit status is 1 if any row fails.

    python validation/calibration.py [CASE ...] [--multilevel] [--repeats 200] [--sampler nuts]
"""

import argparse
import json
import sys
import time
import warnings
import zlib
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
from calibration_cases import MULTILEVEL_CASES, SINGLE_LEVEL_CASES
from scipy import stats

import glmkit as gk
from glmkit.bayes.sampling import SAMPLERS

CASES = SINGLE_LEVEL_CASES | MULTILEVEL_CASES
# A bound on the probability that a correct sampler fails one row.
SIGNIFICANCE_LEVEL = 0.001
# The warnings about the sampler that are counted. Short chains always cause the first two.
WARNING_KEYWORDS = ("R-hat", "effective sample size", "diverged", "heavy tail", "E-BFMI", "depth")


def collect_draws(fit, case, names):
    """Return the posterior draws of the parameters in ``names``, with the chains concatenated."""
    values = {name: draws.ravel() for name, draws in fit.draws.items() if name in names}
    for index, term in enumerate(case.group_terms):
        conditional, posterior = fit.model.mixed.conditional, fit.uncertainty
        root = conditional.structure.factors[index].build_root(posterior.points)
        effects = conditional.get_factor_values(posterior.group_effects, index)
        values[f"covariance({term.factor})"] = root @ root.mT
        values[f"effects({term.factor})"] = np.moveaxis(effects, -1, 0)
    return {name: values[name] for name in names}


def run_repeat(case_name, index, seed, options):
    """Simulate and fit one data set, and return its record. ``options`` go to `gk.bayes_glm`."""
    case, start_time = CASES[case_name], time.process_time()
    generator = np.random.default_rng([seed, zlib.crc32(case_name.encode()), index])
    data, true_values, unusable_count = case.simulate(generator)
    record = {"case": case_name, "index": index, "unusable_count": unusable_count}
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            fit = gk.bayes_glm(
                case.formula,
                data,
                case.family,
                case.outcome_model.link,
                priors=case.priors,
                seed=int(generator.integers(2**31)),
                progress=False,
                **options,
            )
        draws = case.compute_test_quantities(collect_draws(fit, case, true_values), data)
        if nan_names := [name for name, values in draws.items() if np.isnan(values).any()]:
            raise FloatingPointError(f"The draws of {nan_names} contain NaN.")
    except Exception as error:
        return record | {"error": repr(error)}
    # The uniform variate makes the discrete rank continuous on (0, 1).
    ranks = {
        name: ((draws[name] < truth).sum() + generator.random()) / (len(draws[name]) + 1)
        for name, truth in case.compute_test_quantities(true_values, data).items()
    }
    messages = " ".join(str(warning.message) for warning in caught)
    return record | {
        "sampler": fit.sampler,
        "warnings": [keyword for keyword in WARNING_KEYWORDS if keyword in messages],
        "cpu_seconds": time.process_time() - start_time,
        "ranks": ranks,
    }


def compute_uniformity_p_value(ranks_by_quantity):
    """Return the Bonferroni-adjusted p-value, and the quantity that is least uniform."""
    p_values = [
        (stats.kstest(values, "uniform").pvalue, name)
        for name, ranks in ranks_by_quantity.items()
        for values in (ranks, np.abs(2 * np.array(ranks) - 1))
    ]
    min_p_value, name = min(p_values)
    return min(1.0, min_p_value * len(p_values)), name


def report_records(label, records):
    """Print one row for ``records``, and return whether it passes."""
    fitted = [record for record in records if "error" not in record]
    ranks_by_quantity = defaultdict(list)
    for record in fitted:
        for name, rank in record["ranks"].items():
            ranks_by_quantity[name].append(rank)
    if not fitted:
        print(f"{label:<33} FAILED: no fit of {len(records)} succeeded")
        return False
    p_value, worst_name = compute_uniformity_p_value(ranks_by_quantity)
    coverage = (np.abs(np.concatenate(list(ranks_by_quantity.values())) - 0.5) < 0.45).mean()
    counts = Counter(record["sampler"] for record in fitted)
    counts.update(f"warned of {keyword}" for record in fitted for keyword in record["warnings"])
    counts["unusable outcomes"] = sum(record["unusable_count"] for record in records)
    error_count = len(records) - len(fitted)
    has_passed = p_value >= SIGNIFICANCE_LEVEL and not error_count
    print(
        f"{label:<33} {'ok' if has_passed else 'FAILED':<6} {len(records):>5} repeats, "
        f"{error_count} errors, p {p_value:.3f} ({worst_name}), 90% coverage {coverage:.3f}, "
        f"{np.mean([record['cpu_seconds'] for record in fitted]):.2f} s a fit; "
        + ", ".join(f"{count} {name}" for name, count in counts.items() if count)
    )
    return has_passed


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", choices=CASES, metavar="CASE")
    parser.add_argument("--multilevel", action="store_true", help="run the multilevel cases")
    parser.add_argument("--repeats", type=int, default=200)
    parser.add_argument("--sampler", default="auto", choices=SAMPLERS)
    parser.add_argument("--chains", type=int, default=1)
    parser.add_argument("--draws", type=int, default=100)
    parser.add_argument("--warmup", type=int, default=60)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--records", type=Path, help="a JSON Lines file to append each repeat to, and resume from"
    )
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    names = arguments.cases or (MULTILEVEL_CASES if arguments.multilevel else SINGLE_LEVEL_CASES)
    options = {name: getattr(arguments, name) for name in ("sampler", "chains", "draws", "warmup")}
    settings, records = options | {"seed": arguments.seed}, {}
    if arguments.records and arguments.records.exists():
        for record in map(json.loads, arguments.records.read_text().splitlines()):
            if record["settings"] == settings and record["case"] in names:
                records[record["case"], record["index"]] = record
    for index in range(arguments.repeats):
        for name in names:
            if (name, index) in records:
                continue
            record = records[name, index] = run_repeat(name, index, arguments.seed, options)
            if arguments.records:
                with arguments.records.open("a") as file:
                    print(json.dumps(record | {"settings": settings}), file=file)
    for (name, index), record in records.items():
        if "error" in record:
            print(f"{name}, repeat {index}: {record['error']}")
    results = [
        report_records(name, [record for record in records.values() if record["case"] == name])
        for name in names
    ]
    results.append(report_records("pooled", list(records.values())))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
