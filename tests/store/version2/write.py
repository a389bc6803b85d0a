"""Writes the files of format 2 beside this one. Never replace one: it stands for users' files.

expected.json records each fit's results before it was saved. Run from tests/ as
``python -m store.version2.write``; only fits that have no file yet are added.
"""

import json
import warnings
from pathlib import Path

from store.catalog import FITS, define_fit, generate_rows
from store.test_versions import collect_results

import glmkit as gk

DIRECTORY = Path(__file__).parent
# The fits that use the keys which format 2 added.
NEW_FITS = {
    "cr2": FITS["clustered"],
    "cr2_two_way": define_fit("amount ~ x + g", "gaussian", cluster=["clinic", "year"]),
    "cluster_dummies": define_fit("amount ~ x + factor(unit)", "gaussian", cluster="unit"),
    "log_outcome": define_fit("log(amount) ~ x + g", "gaussian", vcov="HC1"),
    "missing_values": define_fit("amount ~ x + is.na(z) + ifelse(is.na(z), 0, z)", "gaussian"),
    "omitted_levels": define_fit(
        "amount ~ x + I(clinic == 'clinic-01')", "gaussian", subset="k > 10"
    ),
    "mixed_crossed": define_fit(
        "amount ~ x + (x | clinic) + (1 | g)", "gaussian", vcov="kenward_roger"
    ),
    "mixed_nested": define_fit("amount ~ x + (1 | stratum/unit)", "gaussian"),
    "mixed_quadrature": define_fit("count ~ x + (1 | clinic)", "poisson", cluster="clinic"),
    "multilevel_posterior": lambda data: gk.bayes_glm(
        "amount ~ x + (x | unit) + (1 | g)",
        data,
        priors={"sd(g)": gk.Gamma(2, 3), "sd(x | unit)": gk.LogNormal(-1, 1), "cor": gk.LKJ(2)},
        sampler="hmc",
        chains=2,
        draws=15,
        seed=1,
    ),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    expected_path = DIRECTORY / "expected.json"
    expected = json.loads(expected_path.read_text()) if expected_path.exists() else {}
    for stem, build_fit in NEW_FITS.items():
        for name, with_data in ((stem, False), (f"{stem}_rows", True)):
            if name not in expected:
                fit = build_fit(generate_rows())
                fit.save(DIRECTORY / f"{name}.glm", with_data=with_data)
                expected[name] = collect_results(fit, with_data)
    lines = (f"{json.dumps(name)}: {json.dumps(values)}" for name, values in expected.items())
    expected_path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
