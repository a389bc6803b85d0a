"""Access to the document and the arrays of a saved model, for tests that inspect or alter them."""

import copy
import io
import json
import zipfile

import numpy as np

from glmkit.store.archive import read_archive


def unpack_archive(path):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    document = json.loads(members.pop("glmkit.json"))
    return document, {name: np.load(io.BytesIO(content)) for name, content in members.items()}


def pack_archive(path, document, arrays):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("glmkit.json", json.dumps(document))
        for name, array in arrays.items():
            with archive.open(name, "w") as member:
                np.save(member, array)


def iter_key_paths(value, key_path):
    if isinstance(value, dict | list) and "$array" not in value:
        for key in list(value) if isinstance(value, dict) else range(min(len(value), 2)):
            yield (*key_path, key)
            yield from iter_key_paths(value[key], (*key_path, key))


def replace_value(document, key_path, value):
    """Return a copy of ``document`` with ``value`` at ``key_path``."""
    container = result = copy.deepcopy(document)
    for key in key_path[:-1]:
        container = container[key]
    container[key_path[-1]] = value
    return result


def assert_resaving_is_idempotent(loaded, path, **options):
    loaded.save(second_path := path.with_name("again"), **options)
    if second_path.read_bytes() != path.read_bytes():
        # An array that two keys share is one member only until it is loaded.
        with open(second_path, "rb") as actual, open(path, "rb") as expected:
            np.testing.assert_equal(read_archive(actual).fields, read_archive(expected).fields)
