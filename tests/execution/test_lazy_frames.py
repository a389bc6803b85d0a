"""polars, DuckDB and Dask frames, and a small cluster on this machine."""

import os
import pickle
import sys

import cloudpickle
import dask
import dask.dataframe as dd
import duckdb
import pandas as pd
import polars as pl
import psutil
import pyarrow as pa
import pytest
from distributed import Client
from distributed.utils import get_mp_context

import glmkit as gk
from glmkit.config import get_execution_options
from glmkit.execution import dask_cluster
from glmkit.io.reader import open_table

from support import assert_posteriors_agree

FORMULA = "event ~ ns(x, 2) + g + z + t + grade"


def build_dask_frame(parts):
    return dd.from_delayed([dask.delayed(part) for part in parts], meta=parts[0][:0])


@pytest.mark.parametrize("setting", ["never", "always"])
@pytest.mark.parametrize("library", ["polars", "duckdb", "dask"])
def test_lazy_frame_matches_pandas(
    library, setting, rows, parts, monkeypatch, set_options, assert_equal
):
    monkeypatch.setenv("GLMKIT_STREAM", setting)
    set_options(max_chunk_rows=500)
    enum_types = {"grade": pl.Enum(list(rows["grade"].cat.categories))}
    with duckdb.connect() as connection:
        lazy = {
            "polars": lambda: pl.from_pandas(rows).cast(enum_types).lazy(),
            "duckdb": lambda: connection.from_df(rows).select("* replace (t::decimal(4, 1) as t)"),
            "dask": lambda: build_dask_frame(parts),
        }[library]()
        fit = gk.glm(FORMULA, lazy, "binomial", cluster="unit")
    assert fit.model.rows.is_streamed == (setting == "always")
    assert_equal(fit.effects(), gk.glm(FORMULA, rows, "binomial", cluster="unit").effects())


def test_query_runs_once_on_the_active_scheduler(streaming, parts):
    computed, calls = [], []

    def run_graph(graph, keys, **options):
        calls.append(keys)
        return dask.get(graph, keys, **options)

    def load_part(i):
        computed.append(i)
        return parts[i]

    frame = dd.from_map(load_part, range(len(parts)), meta=parts[0][:0])
    with dask.config.set(scheduler=run_graph):
        fit = gk.glm(FORMULA, frame, "binomial")
        fit.effects()
    assert calls
    assert sorted(computed) == list(range(len(parts)))
    with pytest.raises(gk.RequestError, match="when the fit was pickled"):
        pickle.loads(pickle.dumps(fit)).effects()


def test_dask_predictions_do_not_embed_the_fitted_rows(rows, parts):
    fit = gk.glm("amount ~ w + g", pd.concat([rows] * 20), "gamma", "log").with_vcov("HC1")
    actual = fit.predict(build_dask_frame(parts), interval="prediction")
    expected = fit.predict(rows, interval="prediction").to_pandas().drop(columns="row")
    pd.testing.assert_frame_equal(actual.compute(), expected)
    assert len(cloudpickle.dumps(actual)) < len(cloudpickle.dumps(build_dask_frame(parts))) + 50_000


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": "CRITICAL"}
    # The scheduler would otherwise take port 8787, even with no dashboard.
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}
    # With a fork server, the workers and the replacement of a killed one share their imports.
    start_method = "spawn" if sys.platform == "win32" else "forkserver"
    with dask.config.set({"distributed.worker.multiprocessing-method": start_method}):
        get_mp_context().set_forkserver_preload(["distributed", "dask.dataframe", "glmkit.api.fit"])
        with Client(n_workers=2, threads_per_worker=1, set_as_default=False, **options) as client:
            yield client


@pytest.fixture
def frame(client, parts):
    with dask.config.set(scheduler=client):
        yield build_dask_frame(parts)


def test_cluster_fit_matches_memory_with_small_payloads(
    frame, rows, monkeypatch, set_options, assert_equal
):
    set_options(dask_fan_in=2)
    payloads, original = [], cloudpickle.dumps

    def record_payload(task, **options):
        payloads.append(original(task, **options))
        return payloads[-1]

    actual, expected = (gk.glm(FORMULA, data, "binomial", cluster="unit") for data in (frame, rows))
    assert isinstance(actual.model.rows, dask_cluster.DaskBlocks)
    assert_equal(actual, expected)
    monkeypatch.setattr(cloudpickle, "dumps", record_payload)
    assert_equal(actual.effects(by="t"), expected.effects(by="t"))
    assert 0 < max(map(len, payloads)) < 30_000
    assert pickle.loads(pickle.dumps(actual)).coef == actual.coef


def test_workers_use_the_callers_execution_options(frame, set_options):
    rows = open_table(frame).scan(["x"])
    set_options(block_rows=7)
    assert rows.reduce(lambda block: get_execution_options().block_rows, max) == 7


def test_worker_error_names_the_first_row(frame):
    with pytest.raises(gk.DataError, match="row 2,"):
        gk.glm("amount ~ log(x - 9)", frame)


@pytest.mark.filterwarnings("ignore::glmkit.GlmWarning")
def test_multilevel_posterior_is_sampled_in_this_process(frame, rows, monkeypatch):
    passes, original = [], dask_cluster.DaskBlocks._wait_for_futures

    def record_pass(blocks, futures):
        passes.append(futures)
        original(blocks, futures)

    monkeypatch.setattr(dask_cluster.DaskBlocks, "_wait_for_futures", record_pass)
    options = {"family": "binomial", "chains": 8, "draws": 30, "warmup": 30, "seed": 1}
    actual, from_polars, from_arrow = (
        gk.bayes_glm("event ~ x + (1 | stratum)", data, **options).coefficients()
        for data in (frame, pl.from_pandas(rows), pa.table(rows))
    )
    assert len(passes) < 15
    assert from_polars.to_csv() == from_arrow.to_csv()
    assert_posteriors_agree(actual, from_polars, draw_count=240)


def test_fit_survives_a_killed_worker(client, frame, rows, monkeypatch, assert_equal):
    passes, original = [], dask_cluster.DaskBlocks._wait_for_futures
    workers = client.run(os.getpid)

    def kill_worker_and_wait(blocks, futures):
        passes.append(futures)
        if len(passes) == 7:
            address = next(iter(client.who_has(blocks.futures[:1]).values()))[0]
            psutil.Process(workers[address]).kill()
        original(blocks, futures)

    monkeypatch.setattr(dask_cluster.DaskBlocks, "_wait_for_futures", kill_worker_and_wait)
    assert_equal(*(gk.glm("event ~ x + g", data, "binomial") for data in (frame, rows)))
    assert len(passes) > 7
    assert client.run(os.getpid) != workers
