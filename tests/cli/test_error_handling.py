"""An error prints at most two lines on standard error, and modifies no file."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import glmkit as gk

MODEL = "rows.csv 'amount ~ x + g'"
COMMAND = [sys.executable, "-m", "glmkit"]


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("fitt", 2, "fit"),
        ("fit", 2, "SOURCE"),
        (f"fit {MODEL} --famly poisson", 2, "Did you mean --family"),
        (f"fit {MODEL} --level high", 2, "--level"),
        (f"fit {MODEL} --format xml", 2, "json"),
        ("fit rows.csv amount ~ x", 2, "formula in quotes"),
        ("fit rows.csv", 1, "needs a formula"),
        ("fit absent.csv 'y ~ x'", 1, "There is no file 'absent.csv'"),
        ("fit absent.glm", 1, "There is no file 'absent.glm'"),
        (
            f"fit {MODEL} --family poison",
            1,
            "--family='poison' is not known. Did you mean 'poisson'",
        ),
        (f"fit {MODEL} --file-format cvs", 1, "--file-format='cvs'"),
        (f"fit {MODEL} --level 95", 1, "level"),
        (f"fit {MODEL} --weights tim", 1, "Did you mean 'time'"),
        (f"fit {MODEL} --bootstrap 1", 1, "--bootstrap=1"),
        (f"fit {MODEL} --link logt", 1, "--link='logt'"),
        (f"margins {MODEL} --part zero", 1, "--part='zero'"),
        (f"fit {MODEL} --draws 10", 1, "Add --bayes."),
        (f"fit {MODEL} --bayes --vcov HC1", 1, "--vcov does not apply"),
        (f"fit {MODEL} --with-data", 1, "give --save too"),
        (f"fit {MODEL} --survey time --replicates replicate", 1, "--replicate-method"),
        (
            f"fit {MODEL} --survey time --replicates replicate --replicate-scale 1,2",
            1,
            "--replicate-scale takes",
        ),
        (f"margins {MODEL} --at g --contrast pairs", 1, "--contrast='pairs'"),
        (f"effects {MODEL} --data-weights time", 1, "--data-weights describes"),
        (f"margins {MODEL} --data rows.csv --data-weights tim", 1, "--data-weights='tim'"),
        (f"fit {MODEL} --save absent/model.glm", 1, "directory does not exist"),
        (f"fit {MODEL} --output .", 1, "is a directory"),
        (f"fit {MODEL} --save a --report ./a", 1, "would overwrite the file of --save"),
        ("fit saved.glm --family poisson", 1, "--family applies only to a new fit"),
        ("fit saved.glm 'y ~ x'", 1, "no formula"),
        ("fit truncated.glm", 1, "is corrupt"),
        ("predict saved.glm", 1, "Give --data"),
        ("predict saved.glm --carry x", 1, "give --data too"),
        (f"predict {MODEL} --carry clinik", 1, "Did you mean 'clinic'"),
        (f"margins {MODEL} --at x=1 --at x=2", 1, "given twice"),
        (f"margins {MODEL} --at g=d", 1, "In --at, 'd' is not a level"),
        (f"margins {MODEL} --by clinik", 1, "Did you mean 'clinic'"),
        (f"effects {MODEL} --change 1 --change 2", 1, "name each"),
    ],
)
def test_invalid_command_prints_error(run_command, line, status, message):
    if ".glm" in line:
        gk.glm("amount ~ x", "rows.csv").save("saved.glm")
        Path("truncated.glm").write_bytes(Path("saved.glm").read_bytes()[:500])
    result = run_command(line)
    assert (result.status, result.out) == (status, "")
    assert result.err.startswith("Error: ")
    assert message in result.err
    assert len(result.err.splitlines()) <= 2


def test_formula_error_quotes_formula_verbatim(run_command):
    lines = run_command("fit rows.csv 'amount ~ scale(x, scale=2) + zz'").err.splitlines()
    assert lines[0] == "Error: amount ~ scale(x, scale=2) + zz"
    assert lines[1].startswith(f"{' ' * 36}^ There is no column 'zz'.")


INPUT_ALIASES = [
    "rows.csv",
    "./rows.csv",
    "directory/../rows.csv",
    "symlink",
    "hardlink",
    "~/rows.csv",
]
WRITING_COMMANDS = [
    f"fit {MODEL} --save",
    f"fit {MODEL} --report",
    f"predict {MODEL} --output",
    "predict saved.glm rows.csv --output",
    "effects saved.glm --data rows.csv --output",
    "check saved.glm --data rows.csv --output",
    "explore rows.csv --output",
    "predict 'r*.csv' 'amount ~ x' --output",
    "predict saved.glm . --output",
]


# The quick cases have every command and every alias.
@pytest.mark.parametrize(
    ("line", "name"),
    [
        pytest.param(line, name, marks=pytest.mark.slow if (i - j) % 3 else ())
        for i, line in enumerate(WRITING_COMMANDS)
        for j, name in enumerate(INPUT_ALIASES)
    ],
)
def test_input_is_never_overwritten(run_command, line, name, monkeypatch):
    gk.glm("amount ~ x", "rows.csv").save("saved.glm")
    monkeypatch.setenv("HOME", os.getcwd())
    os.mkdir("directory")
    os.symlink("rows.csv", "symlink")
    os.link("rows.csv", "hardlink")
    before = Path("rows.csv").read_bytes()
    assert "would overwrite an input" in run_command(f"{line} {name}").err
    assert Path("rows.csv").read_bytes() == before


def test_sigint_prints_nothing_and_preserves_output(run_command, monkeypatch):
    Path("old.csv").write_text("old")
    monkeypatch.setattr(os, "fsync", lambda file: signal.raise_signal(signal.SIGINT))
    # A background job of a shell inherits SIG_IGN for SIGINT.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        result = run_command(f"predict {MODEL} --output old.csv")
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert (result.status, result.out, result.err) == (130, "", "")
    assert (sorted(os.listdir()), Path("old.csv").read_text()) == (["old.csv", "rows.csv"], "old")


def test_closed_pipe_prints_no_error(tmp_path):
    path = tmp_path / "long.csv"
    np.savetxt(
        path, np.random.default_rng(0).random((5000, 2)), header="y,x", delimiter=",", comments=""
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        [*COMMAND, "predict", path, "y ~ x", "--format", "csv"], **pipes
    ) as process:
        assert process.stdout.readline().startswith(b"row,estimate")
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode in (0, 141)


def test_small_fit_imports_no_large_library_and_prints_in_ascii(run_command):
    code = (
        "import sys; from glmkit.cli import main;"
        "status = main(['fit', 'rows.csv', 'event ~ x * g', '--family', 'binomial', '--effects']);"
        "status += main(['check', 'rows.csv', 'amount ~ x']);"
        "libraries = {'numba', 'pandas', 'rich', 'matplotlib', 'scipy.stats', 'pyarrow', 'polars'};"
        "libraries.add('scipy.optimize');"
        "sys.exit(status or ' '.join(libraries & sys.modules.keys()) or 0)"
    )
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, env=environment)
    assert (result.returncode, result.stderr) == (0, b"")
    assert b"g[\\xe7]" in result.stdout
