"""A delimited file gives the same table or error at any chunk size, in memory or streamed."""

import gzip
import warnings
from compression import zstd
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import strategies as st

import glmkit as gk
from glmkit.config import override_execution_options
from glmkit.io.reader import open_table

from support import parametrize_examples

ROW_COUNT = 420
COLUMN_KINDS = {
    "integer": lambda i: str(i * 37 % 101 - 20),
    "identifier": lambda i: str(2**62 + i),
    "float": lambda i: repr(round(np.sin(i) * 50, 1 + i % 14).item()),
    "sparse": lambda i: f"{i / 8}" if i % 3 else "NA",
    "text": lambda i: ("Ayr", "Genève", "a b", "it's")[i % 4],
    "quoted": lambda i: ('"x, y"', '"z"')[i % 2],
    "boolean": lambda i: ("TRUE", "FALSE")[i % 2],
    "date": lambda i: f"{1 + i % 12:02}/{1 + i % 11:02}/2024",
    "money": lambda i: f"${i}",
}
UNUSUAL_CELLS = [
    *("", "NA", ".", " 7 ", "2.5", "1e3", "-inf", "0x10", "1_0", "12345678901234567890123"),
    *("<5", "true", "25/12/2024", '"a\nb"', ' "a"', '5"', '"1,200.5"', "é", "−3", "Total", '""'),
]
UNUSUAL_LINES = ["", "   ", "{blank}", "{header}", "# a comment", "1", "{row}{separator}7", '"open']
FOOTERS = [
    "",
    "\n\n",
    "\nSource: the census\n",
    "Total{blank}\n",
    "Source: the census{blank}" + "\n{blank}" * 900,
]


@st.composite
def generate_files(draw):
    kinds = draw(st.lists(st.sampled_from(list(COLUMN_KINDS)), min_size=2, max_size=4))
    separator = draw(st.sampled_from(",;\t"))
    rows = [[COLUMN_KINDS[kind](i) for kind in kinds] for i in range(ROW_COUNT)]
    indices = st.integers(0, ROW_COUNT - 1)
    for i, k, cell in draw(
        st.lists(st.tuples(indices, st.integers(0, 3), st.sampled_from(UNUSUAL_CELLS)), max_size=3)
    ):
        rows[i][k % len(kinds)] = cell
    header, lines = separator.join(f"c{k}" for k in range(len(kinds))), [*map(separator.join, rows)]
    parts = {"header": header, "blank": separator * (len(kinds) - 1), "row": lines[0]}
    for i, line in draw(st.lists(st.tuples(indices, st.sampled_from(UNUSUAL_LINES)), max_size=2)):
        lines.insert(i, line.format(separator=separator, **parts))
    text = "\n".join([header, *lines, draw(st.sampled_from(FOOTERS)).format(**parts)])
    text = text.replace("\n", draw(st.sampled_from(["\n", "\r\n"])))
    encoding = draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))
    return text.encode(encoding, "replace"), separator


def read_or_none(path, **options):
    """Return the frame, or None if the file is rejected."""
    try:
        with warnings.catch_warnings(action="ignore", category=gk.GlmWarning):
            return gk.read(path, **options)
    except gk.DataError:
        return None


def use_small_chunks(chunk_bytes=1000):
    return override_execution_options(
        csv_single_chunk_bytes=0, csv_end_chunk_bytes=300, csv_chunk_bytes=chunk_bytes
    )


@pytest.fixture
def empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("empty_directory")
@parametrize_examples(
    generate_files(),
    st.sampled_from([400, 1000]),
    st.sampled_from(["never", "always"]),
    quick_count=40,
    full_count=200,
)
def test_table_is_independent_of_chunks_and_streaming(file, chunk_bytes, mode):
    path = Path("generated.csv")
    path.write_bytes(file[0])
    expected = read_or_none(path, separator=file[1])
    with use_small_chunks(chunk_bytes), pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLMKIT_STREAM", mode)
        actual = read_or_none(path, separator=file[1])
    assert (actual is None) == (expected is None)
    if expected is not None:
        pd.testing.assert_frame_equal(actual, expected, check_exact=True)
        assert sorted(actual.attrs["notes"]) == sorted(expected.attrs["notes"])


@pytest.fixture(params=["one chunk", "never", "always"])
def write_file(request, tmp_path, monkeypatch):
    """Yield a writer of files, which are then read as one chunk, as several, or as a stream."""
    if request.param != "one chunk":
        monkeypatch.setenv("GLMKIT_STREAM", request.param)

    def write_content(content, name="data.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    with nullcontext() if request.param == "one chunk" else use_small_chunks():
        yield write_content


@pytest.mark.parametrize("label", ["Total", "Subtotal north", "TOTAL"])
def test_subtotals_between_chunks_are_excluded(write_file, label):
    values = np.random.default_rng(0).normal(10, 1, (3, 400, 2)).round(3)
    lines = ["region,x,y"]
    for region, block in zip("ABC", values):
        lines += [f"{region},{x},{y}" for x, y in block]
        lines += ["{},{:.3f},{:.3f}".format(label, *block.sum(0))] * (region != "C")
    with pytest.warns(gk.GlmWarning, match="totals .* line 402 .* line 803"):
        fit = gk.glm("y ~ x", write_file("\n".join(lines)))
    assert fit.coef["x"] == pytest.approx(np.polyfit(*values.reshape(-1, 2).T, 1)[0])


def test_total_category_is_distinguished_from_subtotals(write_file):
    rows = [f"{('agree', 'totally agree')[i % 2]},{i % 13 + 0.5}" for i in range(900)]
    assert len(gk.read(write_file("\n".join(["answer,x", *rows])))) == 900
    groups = [f"a,{i}\nb,{i + 7}\nTotal,{2 * i + 7}" for i in range(1, 401)]
    with pytest.warns(gk.GlmWarning, match="totals"):
        assert len(gk.read(write_file("\n".join(["g,x", *groups])))) == 800


@pytest.mark.parametrize("separator", "\t;")
def test_late_decimal_comma_resolves_earlier_thousands(write_file, separator):
    rows = [f"1.234{separator}{'2,5' if i == 700 else i}" for i in range(900)]
    assert set(gk.read(write_file("\n".join([f"x{separator}y", *rows])))["x"]) == {1234}


def test_median_below_many_rows_is_excluded(write_file):
    values = np.random.default_rng(0).normal(100, 10, 901).round(3)
    text = "g,x\n" + "".join(f"a,{x}\n" for x in values) + f"Median,{np.median(values)}\n"
    with pytest.warns(gk.GlmWarning, match="totals"):
        assert len(gk.read(write_file(text))) == 901


def test_codes_that_are_equal_as_numbers_stay_distinct(write_file):
    codes = ["250.1"] * 300 + ["401.9"] * 300 + ["250.10"] * 300
    path = write_file(
        "icd,y\n" + "".join(f"{code},{i // 300 + i % 2}\n" for i, code in enumerate(codes))
    )
    with pytest.warns(gk.GlmWarning, match=r"'250\.1' and '250\.10' are different codes"):
        fit = gk.glm("y ~ factor(icd)", path)
    assert list(fit.coef.values()) == pytest.approx([0.5, 2, 1])
    assert fit.predict(write_file("icd\n250.10\n", "new.csv"))["estimate"] == pytest.approx([2.5])
    with pytest.warns(gk.GlmWarning, match="different codes"):
        assert "(3 clusters)" in gk.glm("y ~ 1", path, cluster="icd").uncertainty.source
    assert open_table(path).read(["icd"])["icd"][-1] == 250.1


def test_identifiers_written_with_and_without_a_zero_fraction_are_equal(write_file):
    path = write_file("g,y\n" + "".join(f"{i % 3}{'.0' * (i > 500)},{i % 7}\n" for i in range(900)))
    assert len(gk.glm("y ~ factor(g)", path).coef) == 3


def test_read_warns_about_codes_that_it_merges(write_file):
    with pytest.warns(gk.GlmWarning, match=r"one number. Pass text=\['icd'\]"):
        gk.read(write_file("icd,y\n" + "250.1,1\n250.10,2\n" * 400))


@pytest.mark.parametrize("encodings", [("utf-8", "cp1252"), ("cp1252", "utf-8")])
def test_mixed_encodings_raise(write_file, encodings):
    first, second = ("Zürich,1\n".encode(encoding) for encoding in encodings)
    with pytest.raises(gk.DataError, match="mixes encodings"):
        gk.read(write_file(b"g,y\n" + first + b"Bern,2\n" * 900 + second))


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("response,dose,age", lambda i: f"{i / 8},3.5,40,{'late' * (i == 5)}"),
        ("response,dose,age", lambda i: f"{i + 0.5},3.5,40,7"),
        ("id,dose,age", lambda i: f"{i + 1},3.5,40,7"),
        ("town,dose,age", lambda i: f"t{i},3.5,40,{'late' * (i == 5)}"),
    ],
)
def test_header_that_is_one_field_short_shifts_no_name(write_file, header, row):
    with pytest.raises(gk.DataError, match="4 fields where 3 are expected"):
        gk.read(write_file("\n".join([header, *map(row, range(600))])))


def test_tabs_mixed_with_spaces_separate_fields(write_file):
    lines = [f'{i} \t"Birch Hill" \t{i / 8} {i % 5}\t' for i in range(600)]
    frame = gk.read(write_file("\n".join(["rank town index miles", *lines]), "data.dat"))
    assert frame.iloc[-1].tolist() == [599, "Birch Hill", 599 / 8, 4]


def test_long_cell_in_an_unused_column_is_read(write_file):
    rows = "".join(f"{i % 7},{i % 11},a\n" for i in range(400))
    path = write_file(f'y,x,note\n{rows}1,2,"{"a" * 140_000}"\n{rows}')
    assert gk.glm("y ~ x", path).n == 801


def test_file_with_20000_columns_is_read(tmp_path):
    header, filler = ",".join(f"v{k}" for k in range(20_000)), ",0" * 19_998
    (tmp_path / "wide.csv").write_text(
        "\n".join([header, *(f"{i % 7}{filler},{i % 11}" for i in range(30))])
    )
    expected = np.polyfit(np.arange(30) % 11, np.arange(30) % 7, 1)[0]
    assert gk.glm("v0 ~ v19999", tmp_path / "wide.csv").coef["v19999"] == pytest.approx(expected)


def test_expansion_above_available_memory_raises(tmp_path, set_options):
    set_options(available_memory_bytes=10**9)
    member = gzip.compress(b"1,2\n3,5\n2,2\n4,1\n" * 62_500)
    (tmp_path / "rows.csv.gz").write_bytes(gzip.compress(b"y,x\n") + member * 1000)
    with pytest.raises(gk.DataError, match="Decompress it first"):
        gk.glm("y ~ x", tmp_path / "rows.csv.gz")


def build_code_text(codes, row_count=600):
    rows = (f"{i % 7},{i % 11},{codes[i % len(codes)]}\n" for i in range(row_count))
    return "y,x,code\n" + "".join(rows)


def test_codes_stay_distinct_wherever_they_are_categories(write_file):
    codes = ["250.1", "250.10", "401.9"]
    path = write_file(build_code_text(codes))
    with pytest.warns(gk.GlmWarning, match="different codes"):
        fit = gk.glm("y ~ x", path, keep="code")
    assert "3 clusters" in str(fit.with_vcov(cluster="code"))
    with warnings.catch_warnings(action="ignore", category=gk.GlmWarning):
        assert list(gk.glm("y ~ x", path).effects("x", by="code", data=path)["code"]) == codes
        assert gk.glm("y ~ x", path, subset="code == '250.1'").n == 200
        assert gk.glm("y ~ x", path, subset="code %in% c('250.10', '401.9')").n == 400
        assert gk.glm("y ~ x", path, subset="code > 300", keep="code").n == 200
        with pytest.raises(gk.DataError, match=r"factor\(code\)"):
            gk.glm("code ~ 1", path, family="multinomial")
        assert list(gk.explore(path, "y").levels["level"]) == codes


def test_padded_code_after_the_first_rows_stays_distinct(write_file):
    path = write_file(build_code_text(["7", "8"] * 200 + ["007"]))
    with pytest.warns(gk.GlmWarning, match="'7' and '007'"):
        assert len(gk.glm("y ~ factor(code)", path).coef) == 3


def test_codes_stay_distinct_across_files(write_file):
    write_file(build_code_text(["250.1", "401.9"]), "a.csv")
    directory = write_file(build_code_text(["250.10", "401.9"]), "b.csv").parent
    with pytest.warns(gk.GlmWarning, match="different codes"):
        fit = gk.glm("y ~ factor(code)", directory)
    assert list(fit.coef) == ["Intercept", "factor(code)[250.10]", "factor(code)[401.9]"]


@pytest.mark.parametrize("line_ending", ["\r", "\r\r\n"])
def test_line_endings_add_no_rows(write_file, line_ending):
    text = build_code_text(["a"], 2000)
    expected = gk.read(write_file(text))
    pd.testing.assert_frame_equal(gk.read(write_file(text.replace("\n", line_ending))), expected)


def test_byte_order_marks_of_concatenated_files_are_ignored(write_file):
    frame = gk.read(write_file(build_code_text(["a"]).encode("utf-8-sig") * 2))
    assert frame["y"].tolist() == [i % 7 for i in range(600)] * 2


def test_microsoft_spelling_of_nan_is_missing(write_file):
    frame = gk.read(write_file(build_code_text(["1.5"] * 399 + ["-nan(ind)"])))
    assert frame["code"].isna().sum() == 1


def test_zstandard_file_is_read(write_file):
    content = zstd.compress(build_code_text(["a"]).encode())
    assert gk.read(write_file(content, "data.csv.zst")).shape == (600, 3)
