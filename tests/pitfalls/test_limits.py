"""Requests that exceed a limit, interruption, and concurrent fits."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import glmkit as gk
from glmkit.execution.blocks import MemoryBlocks
from glmkit.execution.threads import limit_blas_threads

from support import force_code_path

MEMORY_LIMITED_SCRIPT = """
import resource
import numpy as np
import glmkit as gk

random = np.random.default_rng(0)
rows = {name: random.normal(size=30_000) for name in "yabcdefghijklmnopqrstuvw"}
rows |= {"id": np.arange(30_000), "k": np.arange(30_000) % 200, "z": np.arange(30_000) // 200}
fit = gk.glm("y ~ a + b + c", rows, keep="id")
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 500_000_000, -1))
grid = np.linspace(0, 1, 5_000)
for request in (
    lambda: gk.glm("y ~ " + "a + " * 100_000 + "b", rows),
    lambda: gk.glm("y ~ " + "log(" * 5_000 + "a" + ")" * 5_000, rows),
    lambda: gk.glm("y ~ .^20", rows),
    lambda: gk.glm("y ~ factor(id)", rows),
    lambda: gk.glm("y ~ factor(k) * factor(z)", rows),
    lambda: gk.glm("y ~ poly(a, 1e9)", rows),
    lambda: gk.glm("y ~ bs(a, df = 1e9)", rows),
    lambda: gk.glm("id ~ a + b", rows, "multinomial"),
    lambda: gk.glm("y ~ a + b", rows, "ordinal"),
    lambda: fit.margins({"a": grid, "b": grid, "c": grid}),
    lambda: fit.margins({"a": range(10**12)}),
    lambda: fit.margins({"a": grid}, by="id"),
    lambda: fit.effects(at={"a": grid}, average=False),
    lambda: fit.predict().vcov,
    lambda: fit.predict().contrast(),
    lambda: fit.simulate(10**9),
):
    try:
        request()
    except gk.GlmError as error:
        print("raised:", str(error)[-200:].replace("\\n", " "))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="limits memory through /proc")
def test_oversized_requests_raise_under_memory_limit():
    process = subprocess.run(
        [sys.executable, "-c", MEMORY_LIMITED_SCRIPT], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr[-1500:]
    assert process.stdout.count("raised:") == MEMORY_LIMITED_SCRIPT.count("lambda:")


def test_interrupt_cancels_pending_blocks(monkeypatch):
    monkeypatch.setenv("GLMKIT_THREADS", "2")
    started_blocks = []

    def process_block(block):
        started_blocks.append(block)
        time.sleep(0.002)
        return block

    def raise_interrupt(total, block):
        raise KeyboardInterrupt

    with threadpool_limits(2, "blas"):
        initial_info = threadpool_info()
        with pytest.raises(KeyboardInterrupt), limit_blas_threads():
            MemoryBlocks(range(1000)).reduce(process_block, raise_interrupt)
        assert len(started_blocks) < 10
        assert [entry for entry in threadpool_info() if entry in initial_info] == initial_info


def test_concurrent_fits_agree_and_restore_blas_threads(two_threads):
    data, barrier = gk.example("election"), threading.Barrier(4)
    formulas = [
        f"vote ~ party + {name} * age" for name in ("income", "ideology", "tv_news", "education")
    ]

    def compute_errors(formula):
        with force_code_path("coded blocks"):
            return gk.glm(formula, data, "binomial").effects()["std_error"]

    def compute_concurrently(formula):
        barrier.wait()
        return [compute_errors(formula) for _ in range(2)]

    expected = [compute_errors(formula) for formula in formulas]
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(4) as pool:
        initial_info = threadpool_info()
        actual = list(pool.map(compute_concurrently, formulas))
        assert threadpool_info() == initial_info
    for concurrent_results, serial_result in zip(actual, expected):
        np.testing.assert_array_equal(concurrent_results, [serial_result] * 2)
