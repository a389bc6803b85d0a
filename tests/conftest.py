import os
from pathlib import Path

import pandas as pd
import pytest

PITFALLS = Path(__file__).parent / "pitfalls" / "data"


@pytest.fixture(scope="session")
def case_data():
    """The directory of the case studies' data, which the project may not distribute."""
    directory = os.environ.get("GLMKIT_CASE_DATA")
    if not directory:
        pytest.skip("GLMKIT_CASE_DATA is not set")
    return Path(directory).resolve()


@pytest.fixture
def two_threads(monkeypatch):
    """Map blocks on the thread pool, which the root conftest.py disables by default."""
    monkeypatch.setenv("GLMKIT_THREADS", "2")


@pytest.fixture
def no_figure_rendering(monkeypatch):
    """Build figures but write no image, for a test that reads only the text of a report."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *arguments, **options: None)


@pytest.fixture
def no_figure_layout(monkeypatch):
    """Draw every artist of a saved figure, but skip the layout, which takes half of the time."""
    from matplotlib.figure import Figure

    original = Figure.savefig

    def save_without_layout(figure, *arguments, **options):
        figure.set_layout_engine(None)
        original(figure, *arguments, **options | {"dpi": 30})

    monkeypatch.setattr(Figure, "savefig", save_without_layout)


@pytest.fixture(scope="session")
def pitfall():
    """Read a pitfall's data by its number (5) or its label ("03a"). Options go to `read_csv`."""

    def read_pitfall(label, **options):
        (path,) = PITFALLS.glob(f"{label:0>2}-*.csv")
        # Only an empty field is missing: "NA" and "None" are levels.
        default_options = {"keep_default_na": False, "na_values": [""]}
        return pd.read_csv(path, **default_options | options)

    return read_pitfall
