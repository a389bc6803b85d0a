"""Each script in examples/ prints its study's published figures, and draws its plots."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

from support import mark_slow_except

EXAMPLES = Path(__file__).parent.parent / "examples"

# Each script's data files, its number of plots, and figures from the study or from R.
STUDIES = {
    "fridges": (
        "recs2009.csv",
        5,
        (
            "-0.7915 10571.9 9622.52 9657.22 -3.094 0.8303 0.4874 0.7083 0.6024 0.1908 0.1895 "
            "0.1057 23.98 0.05708 0.01168 0.04325 0.6049 0.1307 0.972 1.565 2.449"
        ),
    ),
    "lizards": (
        "polis.csv pois.csv",
        3,
        (
            "3.606 14.221 26.287 0.5715 0.6514 0.902 0.459 0.803 16.42 3.056 17.23 0.4897 0.5076 "
            "90.32 98.28 118.1"
        ),
    ),
    "health": (
        "nhanes2.csv",
        1,
        "-0.8845 -4.911 -14923.34 0.07385 0.006432 -0.1196 0.00743 -6.468 0.2365 0.8112 0.1286",
    ),
    "vote": ("nes1992.csv", 4, "-1.402 0.1895 0.326 0.0569 1556.9 1591.2"),
    "houses": ("boston.csv", 3, "-0.7377 -0.8529 -0.8154 0.711 175.408 4.273 0.811 86.6"),
    "absences": (
        "student-mat.csv",
        2,
        "5.709 64.05 29.1 2647.58 3223.27 8.343 1.238 1.194 1.284 3701.00 0.706 1.415 2183.04",
    ),
}


def test_every_script_is_listed_and_short():
    scripts = {path.stem: path.read_text(encoding="utf-8") for path in EXAMPLES.glob("*.py")}
    assert set(scripts) == set(STUDIES)
    assert max(text.count("\n") for text in scripts.values()) <= 32


@pytest.mark.parametrize("study", STUDIES)
@pytest.mark.parametrize("should_render", mark_slow_except([False, True], [False]))
def test_study_prints_published_values(
    study, should_render, case_data, tmp_path, monkeypatch, capsys
):
    if not should_render:
        monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda _, path: Path(path).touch())
    files, plot_count, expected_values = STUDIES[study]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [study, *(str(case_data / name) for name in files.split())])
    runpy.run_path(str(EXAMPLES / f"{study}.py"), run_name="__main__")
    text = capsys.readouterr().out.replace(",", "")
    printed = np.array(re.findall(r"-?\d+\.\d+", text), float)
    for expected in expected_values.split():
        tolerance = 0.5001 * 10.0 ** -len(expected.partition(".")[2])
        assert np.abs(printed - float(expected)).min() <= tolerance, expected
    assert len(list(tmp_path.glob(f"{study}-*.png"))) == plot_count
