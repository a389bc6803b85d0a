"""The examples of the README and the manual run, in order, and print the documented output."""

import doctest
import re
import shlex
import tomllib
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import glmkit as gk
from glmkit.cli import main

ROOT = Path(__file__).parent.parent
README = ROOT / "README.md"
MANUAL = sorted(ROOT.glob("docs/*.md"))


def parse_markdown(page):
    return MarkdownIt().parse(page.read_text(encoding="utf-8"))


def is_block(token, language):
    return token.type == "fence" and token.info.split()[:1] == [language]


def iter_python_blocks(page):
    """Yield the code of each block, and its output if a text block follows directly."""
    tokens = parse_markdown(page)
    for token, next_token in zip(tokens, [*tokens[1:], tokens[0]]):
        if is_block(token, "python"):
            # Leading blank lines make the line numbers of a traceback match the page.
            code = compile("\n" * (token.map[0] + 1) + token.content, str(page), "exec")
            yield code, next_token.content if is_block(next_token, "text") else None


def extract_commands(page):
    script = "".join(token.content for token in parse_markdown(page) if is_block(token, "sh"))
    lines = re.findall(r"^glmkit (.*)", script.replace("\\\n", ""), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def parametrize_pages(extract_examples):
    pages = [page for page in [README, *MANUAL] if list(extract_examples(page))]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture(autouse=True)
def _use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@parametrize_pages(iter_python_blocks)
def test_python_examples_print_documented_output(page, capsys, request):
    # The other pages save the same kinds of figure as this one.
    request.getfixturevalue(
        "no_figure_layout" if page.name == "plots.md" else "no_figure_rendering"
    )
    namespace, flags = {"__name__": "__main__"}, doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    for code, expected in iter_python_blocks(page):
        exec(code, namespace)  # noqa: S102
        printed = capsys.readouterr().out
        if expected is not None:
            assert doctest.OutputChecker().check_output(expected, printed, flags), printed


def test_the_readme_shows_real_output():
    _, expected = next(iter_python_blocks(README))
    assert expected
    assert "..." not in expected


@pytest.mark.usefixtures("no_figure_rendering")
@parametrize_pages(extract_commands)
def test_commands_run(page, capsys):
    voters = gk.example("election")
    voters.to_csv("voters.csv", index=False)
    voters.head().to_csv("new.csv", index=False)
    for arguments in extract_commands(page):
        assert main(arguments) == 0, (arguments, capsys.readouterr().err)


def test_every_page_is_linked():
    navigation = str(tomllib.loads((ROOT / "zensical.toml").read_text("utf-8"))["project"]["nav"])
    pages = {page.name for page in MANUAL}
    assert pages <= set(re.findall(r"[\w-]+\.md", navigation))
    assert pages <= {"index.md", *re.findall(r"\(docs/(.+?)\)", README.read_text("utf-8"))}


def test_the_reference_has_every_public_name():
    entries = re.findall(r"::: (.+)", (ROOT / "docs/reference.md").read_text("utf-8"))
    assert set(gk.__all__) <= {entry.rpartition(".")[2] for entry in entries}


@pytest.mark.parametrize("name", ["bayes.md", "multilevel.md"])
def test_posterior_summary_agrees_within_monte_carlo_error(name, capsys):
    page = ROOT / "docs" / name
    exec(next(iter_python_blocks(page))[0], {})  # noqa: S102
    documented = next(token.content for token in parse_markdown(page) if is_block(token, "text"))
    # The sampler's statistics and the slowest group effects depend on the platform's rounding.
    skipped_line = r"(?m)^(Sampler  |\(.* = |-+ ).*\n"
    texts = [re.sub(skipped_line, "", text) for text in (capsys.readouterr().out, documented)]
    number = r" +(-?\d+\.\d+)"
    row = rf"(?m)^(.+?){number * 4} +\d+ +\d\.\d+"
    actual_words, expected_words = (re.sub(row, r"\1", text).split() for text in texts)
    assert actual_words == expected_words
    actual_rows, expected_rows = (re.findall(row, text) for text in texts)
    assert expected_rows
    for (term, *actual), (_, *expected) in zip(actual_rows, expected_rows, strict=True):
        values = [*map(float, expected)]
        assert [*map(float, actual)] == pytest.approx(values, abs=0.5 * values[1]), term
