"""A streamed or distributed fit never uses other rows than those that it first read."""

import multiprocessing
import os
import sys

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster

import glmkit as gk

pytestmark = pytest.mark.usefixtures("streaming")


def write_uncompressed(frame, path):
    frame.to_parquet(path, compression=None, use_dictionary=False, write_statistics=False)


def start_cluster(directory):
    return LocalCluster(
        n_workers=1,
        processes=False,
        host="127.0.0.1",
        protocol="tcp",
        dashboard_address=None,
        worker_dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        local_directory=directory,
    )


def test_touched_file_is_still_read(rows, tmp_path):
    rows.to_parquet(path := tmp_path / "a.parquet", row_group_size=500)
    fit = gk.glm("amount ~ x + g", path, keep="z")
    os.utime(path, (1e9, 1e9))
    expected = gk.glm("amount ~ x + g", rows, keep="z").margins(where="z > 2")["estimate"]
    np.testing.assert_allclose(fit.margins(where="z > 2")["estimate"], expected)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no change time in os.stat")
def test_rewrite_with_equal_size_and_time_raises(rows, tmp_path):
    write_uncompressed(rows, path := tmp_path / "a.parquet")
    fit, status = gk.glm("amount ~ x", path), path.stat()
    write_uncompressed(rows.assign(x=rows["x"] + 1), path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size
    with pytest.raises(gk.DataError, match=r"a\.parquet' has changed"):
        fit.margins()


@pytest.mark.parametrize("change", ["truncate", "append", "rename column"])
def test_changed_layout_raises(change, rows, tmp_path):
    rows.to_parquet(path := tmp_path / "a.parquet", row_group_size=400)
    fit = gk.glm("amount ~ x", path)
    changed = {
        "truncate": rows[:800],
        "append": pd.concat([rows, rows]),
        "rename column": rows.rename(columns={"x": "other"}),
    }
    changed[change].to_parquet(path, row_group_size=400)
    with pytest.raises(gk.DataError, match=r"a\.parquet' has changed"):
        fit.margins()


@pytest.mark.parametrize("mode", ["always", "never"])
def test_shared_dask_step_runs_once(mode, monkeypatch):
    monkeypatch.setenv("GLMKIT_STREAM", mode)
    frame = pd.DataFrame({"y": np.arange(400.0)})
    keyed = dd.from_pandas(frame, npartitions=20).map_partitions(
        lambda part: part.assign(key=np.random.default_rng().random(len(part))),
        meta=frame.assign(key=1.0),
    )
    fit = gk.glm("y ~ 1", keyed.shuffle("key", shuffle_method="tasks"))
    assert sorted(fit.get_rows()["y"]) == frame["y"].tolist()


@pytest.mark.parametrize("is_changed", [False, True])
def test_recomputed_partition_is_verified(is_changed, rows, tmp_path):
    rows.to_parquet(path := tmp_path / "a.parquet")
    with start_cluster(tmp_path) as cluster, Client(cluster) as client:
        fit = gk.glm("amount ~ x", dd.from_delayed([dask.delayed(pd.read_parquet)(path)], rows[:0]))
        expected = fit.margins()["estimate"]
        rows.assign(x=rows["x"] + is_changed).to_parquet(path)
        (worker,) = cluster.workers.values()
        client.sync(cluster.scheduler.remove_worker, worker.address, stimulus_id="test")
        cluster.scale(2)
        if is_changed:
            with pytest.raises(gk.DataError, match=r"partition .* has changed"):
                fit.margins()
        else:
            assert fit.margins()["estimate"] == expected


@pytest.mark.skipif(sys.platform != "linux", reason="needs a safe fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_spooled_fit_works_in_forked_processes(rows):
    fit = gk.glm("amount ~ x", dd.from_pandas(rows, npartitions=40))
    expected, context = fit.fitted(), multiprocessing.get_context("fork")

    def compare_fitted_values():
        for _ in range(10):
            np.testing.assert_array_equal(fit.fitted(), expected)

    workers = [context.Process(target=compare_fitted_values, daemon=True) for _ in range(3)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(timeout=60)
    assert [worker.exitcode for worker in workers] == [0, 0, 0]


FITS = {
    "default": lambda data: gk.glm("event ~ x + g", data, "binomial"),
    "no intercept": lambda data: gk.glm("amount ~ 0 + g", data, vcov="HC3"),
    "transformed outcome": lambda data: gk.glm("log(amount) ~ x", data),
    "CR2": lambda data: gk.glm("count ~ x", data, "poisson", cluster="unit", vcov="CR2"),
    "Firth": lambda data: gk.glm("event ~ x", data, "binomial", method="firth"),
    "survey": lambda data: gk.glm("amount ~ x", data, survey=gk.Survey("w", psu="unit")),
    "bootstrap": lambda data: gk.glm("amount ~ x", data).bootstrap(20, seed=1),
    "Bayes": lambda data: gk.bayes_glm("amount ~ x", data, seed=1),
    "multilevel prior": lambda data: gk.bayes_glm(
        "log(amount) ~ x + (1 | unit)", data, prior_only=True, draws=10, seed=1
    ),
}


@pytest.mark.parametrize("kind", FITS)
def test_fit_prints_and_saves_after_its_file_is_removed(kind, rows, tmp_path):
    rows.to_parquet(path := tmp_path / "a.parquet")
    fit, expected = FITS[kind](path), FITS[kind](rows)
    path.unlink()
    assert str(fit) == str(expected)
    fit.save(tmp_path / "a.glm")
    assert gk.load(tmp_path / "a.glm").coef == fit.coef


def test_fit_prints_and_saves_after_its_cluster_is_closed(rows, tmp_path):
    with start_cluster(tmp_path) as cluster, Client(cluster):
        fit = gk.glm("amount ~ x", dd.from_pandas(rows, npartitions=2))
    assert str(fit) == str(gk.glm("amount ~ x", rows))
    fit.save(tmp_path / "a.glm")
    assert gk.load(tmp_path / "a.glm").deviance == fit.deviance
