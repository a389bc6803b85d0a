import base64
import html
import re
import xml.etree.ElementTree as ET

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import glmkit as gk


@pytest.fixture(scope="module")
def trial():
    """Cured: 20 of 100 on the placebo and 50 of 100 on the drug."""
    cured = np.repeat([1, 0, 1, 0], [20, 80, 50, 50])
    arm = pd.Categorical(np.repeat(["placebo", "drug"], 100), ["placebo", "drug"])
    return pd.DataFrame({"cured": cured, "arm": arm})


@pytest.fixture
def render_report(tmp_path):
    def render_to_text(fit, **options):
        fit.report(tmp_path / "page.html", **options)
        text = (tmp_path / "page.html").read_text(encoding="utf-8")
        assert "Not shown" not in text
        return text

    return render_to_text


def extract_sentences(text):
    return [html.unescape(match) for match in re.findall("<li>((?:Where|Per|The) .*?)</li>", text)]


def test_page_is_self_contained_and_uses_percentage_points(trial, render_report):
    figures, text = plt.get_fignums(), render_report(gk.glm("cured ~ arm", trial, "binomial"))
    # The difference's standard error is the square root of (0.16 + 0.25) / 100.
    (sentence,) = extract_sentences(text)
    assert sentence == (
        "Where arm is drug rather than placebo, the probability of cured = 1 is on average 30 "
        "percentage points higher (95% confidence interval 17 to 43 higher)."
    )
    assert plt.get_fignums() == figures
    assert "<script" not in text
    assert all(
        match.startswith(("data:", "#")) for match in re.findall('(?:src|href)="(.*?)"', text)
    )
    images = re.findall('<img alt="(.*?)".*?base64,(.*?)"', text)
    assert len(images) == 7
    for description, content in images:
        assert len(description) > 20
        assert ET.fromstring(base64.b64decode(content)).tag.endswith("svg")


@pytest.mark.usefixtures("no_figure_layout")
def test_users_text_is_escaped(trial, render_report):
    name = "<b>$a$</b>"
    data = trial.assign(**{name: trial.arm.map({"placebo": '"><i>', "drug": "{{ 7*7 }} 薬"})})
    text = render_report(gk.glm(f"cured ~ `{name}`", data, "binomial"), title="<script>")
    assert not re.search("<(b|i|script)>", text)
    assert extract_sentences(text)[0].startswith(
        f'Where {name} is {{{{ 7*7 }}}} 薬 rather than "><i>'
    )


@pytest.mark.usefixtures("no_figure_rendering")
def test_slopes_are_rescaled_and_large_factors_are_collapsed(render_report):
    rng = np.random.default_rng(0)
    data = {"income": rng.normal(0, 3000, 600), "town": np.arange(600) % 60}
    data["y"] = -0.002 * data["income"] + rng.normal(0, 0.001, 600)
    text = render_report(gk.glm("y ~ income + factor(town)", data))
    (sentence,) = extract_sentences(text)
    assert re.match(
        r"Per 1,000 units of income, the mean of y is on average (2\.000|1\.999)\d* lower", sentence
    )
    assert "60 categories of town" in text
    assert "factor(town)[59]" not in text.partition("<h2>Details")[0]
    assert "factor(town)[59]" in text


@pytest.mark.filterwarnings("ignore::glmkit.GlmWarning")
@pytest.mark.usefixtures("no_figure_layout")
def test_separation_warning_is_in_header(trial, render_report):
    data = trial.assign(cured=trial.cured * (trial.arm == "drug"))
    text = render_report(gk.glm("cured ~ arm", data, "binomial"))
    assert "no finite maximum" in text.partition("</header>")[0]
    assert re.search("no interval exists|no finite estimate", extract_sentences(text)[0])


@pytest.mark.usefixtures("no_figure_rendering")
def test_bayesian_ordinal_sentence_names_categories(trial, render_report):
    data = trial.assign(grade=trial.cured + np.arange(200) % 2)
    (sentence,) = extract_sentences(
        render_report(gk.bayes_glm("grade ~ arm", data, "ordinal", seed=1))
    )
    assert re.search("grade = 2 .* higher .95% credible .* grade = 0 .* lower", sentence)


@pytest.mark.usefixtures("no_figure_rendering")
def test_report_supports_survey_and_loaded_fits(trial, render_report, tmp_path):
    design = gk.Survey(1.0 + np.arange(200) % 3, psu=np.arange(200) % 20)
    fit = gk.glm("cured ~ arm", trial, "binomial", survey=design)
    assert "Design" in render_report(fit)
    fit.save(tmp_path / "model")
    text = render_report(gk.load(tmp_path / "model"))
    assert "without its rows" in text
    assert "arm[drug]" in text


def test_unwritable_path_raises(trial, tmp_path):
    with pytest.raises(gk.GlmError, match="Cannot write"):
        gk.glm("cured ~ arm", trial, "binomial").report(tmp_path / "absent" / "page.html")
