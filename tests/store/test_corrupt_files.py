"""Truncated, altered and fabricated files raise a `DataError`, and never crash."""

import copy
import io
import json
import os
import zipfile

import numpy as np
import pytest
from store.catalog import fit_catalog_model, generate_rows

import glmkit as gk
from glmkit.io.output import write_atomically

from support import force_code_path, mark_slow_except

pytestmark = pytest.mark.filterwarnings("ignore::glmkit.GlmWarning")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.glm"


def save_and_unpack(name, path, **options):
    fit_catalog_model(name).save(path, **options)
    with zipfile.ZipFile(path) as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    return json.loads(members.pop("glmkit.json")), members


def pack_archive(path, document, members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        archive.writestr("glmkit.json", json.dumps(document))
        for name, content in members.items():
            archive.writestr(name, content)


def encode_array(array):
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=True)
    return buffer.getvalue()


def assert_load_raises(path, reason=""):
    with pytest.raises(gk.DataError, match=f"corrupt, or is not a saved model: .*{reason}"):
        gk.load(path)


@pytest.mark.parametrize("content", [b"", b"x,y\n1,2\n", b"PK\x03\x04", b"\x80\x04K\x01."])
def test_non_archive_raises(content, path):
    path.write_bytes(content)
    assert_load_raises(path, "not a complete zip")


def test_invalid_path_raises(tmp_path):
    with pytest.raises(gk.DataError, match="No such file"):
        gk.load(tmp_path / "absent.glm")
    with pytest.raises(gk.DataError, match="Cannot open"):
        gk.load(tmp_path)
    with pytest.raises(gk.RequestError, match=r"path must be .* not int"):
        gk.load(3)


def test_truncated_file_raises(path):
    fit_catalog_model("poisson").save(path)
    content = path.read_bytes()
    for length in [*range(0, len(content), 97), len(content) - 1]:
        path.write_bytes(content[:length])
        assert_load_raises(path)


def test_flipped_bit_raises_or_has_no_effect(path):
    fit_catalog_model("poisson").save(path)
    content, expected, error_count = (
        path.read_bytes(),
        fit_catalog_model("poisson").coefficients().to_csv(),
        0,
    )
    for offset in (offsets := range(0, len(content), 13)):
        changed = bytearray(content)
        changed[offset] ^= 1 << offset % 8
        path.write_bytes(changed)
        try:
            assert gk.load(path).coefficients().to_csv() == expected
        except gk.DataError:
            error_count += 1
    assert error_count > len(offsets) / 2


def test_newer_format_raises(path):
    pack_archive(path, {"format_version": 3, "all": {"$array": "else differs"}}, {})
    with pytest.raises(gk.DataError, match=r"format 3 by a newer glmkit.*Upgrade"):
        gk.load(path)


def test_compressed_member_raises(path):
    document, members = save_and_unpack("poisson", path)
    pack_archive(path, document, members | {"0.npy": bytes(10**7)}, zipfile.ZIP_DEFLATED)
    assert_load_raises(path, "compressed")


def test_pickled_array_is_not_executed(path, tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    document, members = save_and_unpack("poisson", path)
    pack_archive(path, document, members | {"0.npy": encode_array(np.array([Marker()]))})
    assert_load_raises(path, "non-numeric")
    assert not (tmp_path / "ran").exists()


def test_oversized_array_header_raises(path):
    document, members = save_and_unpack("poisson", path)
    header = io.BytesIO()
    header_fields = {"descr": "<f8", "fortran_order": False, "shape": (10**12,)}
    np.lib.format.write_array_header_1_0(header, header_fields)
    pack_archive(path, document, members | {"0.npy": header.getvalue()})
    assert_load_raises(path, "truncated")


def test_deeply_nested_json_raises(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("glmkit.json", "[" * 100_000)
    assert_load_raises(path)


def find_variable(document, prefix):
    return next(v for v in document["model"]["variables"] if v["label"].startswith(prefix))


@pytest.mark.parametrize(
    "alter",
    [
        lambda saved: find_variable(saved, "cut")["expression"]["breaks"].insert(1, 1995.0),
        lambda saved: find_variable(saved, "cut")["levels"].pop(),
        lambda saved: find_variable(saved, "interaction")["expression"]["levels"].pop(),
        lambda saved: find_variable(saved, "bs")["expression"].update(degree=10**9),
        lambda saved: find_variable(saved, "bs")["expression"].update(intercept=True),
        lambda saved: find_variable(saved, "poly(trials")["expression"].update(degree=10**9),
        lambda saved: find_variable(saved, "log")["expression"].update(function="eval"),
        lambda saved: find_variable(saved, "log")["expression"].update(function="fixed intervals"),
        lambda saved: find_variable(saved, "log")["expression"]["arguments"].clear(),
        lambda saved: find_variable(saved, "log")["expression"]["arguments"].extend(
            [{"value": 2}] * 2
        ),
        lambda saved: find_variable(saved, "log")["expression"].update(
            function="%in%", arguments=[{"value": 2}]
        ),
        lambda saved: find_variable(saved, "log")["expression"]["keywords"].append(
            {"name": "digits", "value": {"value": 2}}
        ),
        lambda saved: saved["model"]["parts"][0]["terms"][1]["names"].pop(),
        lambda saved: saved["model"]["family"].update(name="os.system"),
        lambda saved: saved["model"]["family"]["options"].update(outcome=1),
    ],
)
def test_inconsistent_specification_raises(alter, path):
    document, members = save_and_unpack("functions", path)
    alter(document)
    pack_archive(path, document, members)
    assert_load_raises(path, "is not what the format allows")


@pytest.mark.parametrize(
    ("name", "levels"), [("g", None), ("g", ["a", "b"]), ("g", ["a", "b", "d"]), ("x", ["a", "b"])]
)
def test_inconsistent_column_levels_raise(name, levels, path):
    document, members = save_and_unpack("poisson", path)
    next(column for column in document["model"]["columns"] if column["name"] == name)["levels"] = (
        levels
    )
    pack_archive(path, document, members)
    assert_load_raises(path, "levels")


@pytest.mark.parametrize("name", ["aliased", "collinear", "survey"])
def test_invalid_array_shape_or_index_raises(name, path):
    document, members = save_and_unpack(name, path, with_data=True)
    for member, content in members.items():
        array = np.load(io.BytesIO(content))
        invalid_arrays = [array[None], np.concatenate([array, array], -1)] if array.size else []
        if array.size and array.dtype.kind == "i":
            invalid_arrays += [array + 2**62 * np.ones(1, int), array - 10**6, array * 1.0]
        for invalid_array in invalid_arrays:
            pack_archive(path, document, members | {member: encode_array(invalid_array)})
            assert_load_raises(path)


def iter_key_paths(value, key_path=()):
    if isinstance(value, dict | list):
        for key in list(value if isinstance(value, dict) else range(len(value)))[:12]:
            yield (*key_path, key)
            yield from iter_key_paths(value[key], (*key_path, key))


@pytest.mark.parametrize("name", ["functions", "ordinal", "survey", "bootstrap", "bayes_gaussian"])
@pytest.mark.parametrize("trial_count", mark_slow_except([40, 300], [40]))
def test_replaced_value_raises_glm_error_or_loads(name, trial_count, path):
    original, members = save_and_unpack(name, path, with_data=name == "survey")
    replacements = [None, -1, 10**30, "x", [], {}, [[]], True, 0.5]
    key_paths, generator, error_count = list(iter_key_paths(original)), np.random.default_rng(0), 0
    for index in generator.integers(len(key_paths), size=trial_count):
        container = document = copy.deepcopy(original)
        *parent_keys, last_key = key_paths[index]
        for key in parent_keys:
            container = container[key]
        container[last_key] = replacements[generator.integers(len(replacements))]
        pack_archive(path, document, members)
        try:
            with force_code_path("coded"):
                loaded = gk.load(path)
            loaded.summary(), loaded.predict(generate_rows().head(3))
        except gk.GlmError:
            error_count += 1
    assert error_count > trial_count / 2


def test_unreproducible_bootstrap_raises_on_averages(path):
    document, members = save_and_unpack("bootstrap", path, with_data=True)
    document["bootstrap"]["drawn"]["seed"] += 1
    pack_archive(path, document, members)
    loaded = gk.load(path)
    assert str(loaded.coefficients()) == str(fit_catalog_model("bootstrap").coefficients())
    with pytest.raises(gk.RequestError, match="cannot be drawn again"):
        loaded.effects()


def test_failed_save_preserves_existing_file(path, monkeypatch):
    def raise_disk_full(*arguments, **options):
        raise OSError(28, "No space left on device")

    path.write_text("old")
    monkeypatch.setattr(np.lib.format, "write_array", raise_disk_full)
    with pytest.raises(gk.RequestError, match=r"Cannot write .* No space left"):
        fit_catalog_model("poisson").save(path)
    assert {file.name: file.read_text() for file in path.parent.iterdir()} == {path.name: "old"}


def test_save_to_missing_directory_raises(tmp_path):
    with pytest.raises(gk.RequestError, match="Cannot write"):
        fit_catalog_model("poisson").save(tmp_path / "absent" / "model.glm")
    with pytest.raises(gk.RequestError, match="Cannot write"):
        fit_catalog_model("poisson").save(tmp_path)


def test_atomic_write_preserves_symlink_and_mode(path, tmp_path):
    path.write_text("old")
    path.chmod(0o600)
    (link := tmp_path / "link").symlink_to(path)
    with write_atomically(link) as file:
        file.write(b"new")
    assert link.is_symlink()
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", 0o600)
