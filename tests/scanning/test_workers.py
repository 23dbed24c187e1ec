"""Scans in other processes: this machine's pool, and a real Dask cluster on 127.0.0.1. Both equal a scan in one."""

import json
import os
import signal
import subprocess
import sys
import threading
import time

import cloudpickle
import dask.bag
import distributed
import numpy as np
import psutil
import pytest
from click.testing import CliRunner

import workbench as wb
from tests.support.jupyterlab import REPOSITORY
from tests.support.scanning import clipped, mixed, sample, through, two_faults
from workbench.cli import main
from workbench.ops.core import registry
from workbench.scanning import workers


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        distributed.LocalCluster(**options, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(params=["pool", "cluster"])
def elsewhere(request):
    return {"workers": 2} if request.param == "pool" else {"client": request.getfixturevalue("client")}


def assert_same(one, other):
    assert one.to_dict() == other.to_dict()
    np.testing.assert_array_equal(one.errors, other.errors)


def test_a_worker_is_killed_midway_and_each_sample_counts_once(elsewhere, tmp_path):
    here, marker = os.getpid(), str(tmp_path / "killed")

    def kernel(x):
        if x.max() == 77 and os.getpid() != here and not os.path.exists(marker):  # noqa: PTH110
            os.mkdir(marker)  # noqa: PTH102
            os.kill(os.getpid(), signal.SIGKILL)
        return x

    wb.register("Own", kernel=kernel)
    samples = [sample(-1 if at % 50 == 9 else at + 1) for at in range(300)] + [None]
    result = wb.scan(through("Own"), iter(samples), **elsewhere)
    assert (tmp_path / "killed").exists() and (result.count, result.causes) == (300, {"log": [*range(9, 300, 50)]})
    assert_same(result, wb.scan(through("Own"), samples, workers=1))


def test_a_sample_that_always_kills_its_worker_is_singled_out():
    wb.register("Own", kernel=lambda x: os._exit(1) if x.max() == 5 else x)
    result = wb.scan(through("Own"), map(sample, (1, 2, 5, -1, 3)), workers=2)
    assert (result.count, result.failing, [*result.inconclusive]) == (5, [3], [2])


def test_a_replaced_kernel_and_a_runtime_go_along(elsewhere):
    wb.register("Sqrt", kernel=lambda x: np.sqrt(np.minimum(x, 9)))
    samples = [*map(sample, (1, 16, 4, 25, 2))]
    result = wb.scan(clipped(50), samples, "onnxruntime", **elsewhere)
    assert result.causes == {"y": [1, 3]}
    assert_same(result, wb.scan(clipped(50), samples, "onnxruntime", workers=1))
    wb.unregister("Sqrt")
    assert wb.scan(clipped(50), samples, clipped(50), **elsewhere).ok


def test_every_built_in_operator_can_be_sent_once_it_is_extended():
    assert cloudpickle.loads(cloudpickle.dumps(registry.built_in)).keys() == registry.built_in.keys()


def test_the_model_reaches_each_worker_once_and_leaves_with_the_scan(client, tmp_path):
    class Reference:
        def __call__(self, inputs):
            return np.sqrt(inputs["x"])

        def __setstate__(self, state):
            with open(state["log"], "a") as file:  # noqa: PTH123
                print(os.getpid(), file=file)

    reference = Reference()
    reference.log = str(tmp_path / "log")
    client.wait_for_workers(2)
    assert wb.scan(clipped(50), [sample(2)] * 200, reference, client).ok
    arrivals = (tmp_path / "log").read_text().split()
    assert len(arrivals) == len(set(arrivals)) <= 2
    plugins = client.run(lambda dask_worker: [*dask_worker.plugins]).values()
    assert not any(name.startswith("workbench") for names in plugins for name in names)


def test_a_bag_is_made_on_the_workers(client):
    samples, causes = mixed()
    bag = dask.bag.from_sequence(range(60), npartitions=6).map(lambda at: samples[at])
    assert wb.scan(two_faults(), bag, client=client).causes == causes
    here = os.getpid()
    assert wb.scan(two_faults(), bag.map(lambda each: None if os.getpid() == here else each), client=client).count == 60
    broken = dask.bag.from_sequence(range(60), npartitions=6).filter(lambda at: not 9 < at < 20)
    broken = broken.map(lambda at: samples[at] if at != 33 else 1 / 0)
    result = wb.scan(two_faults(), broken, client=client)
    assert (result.count, result.name(20)) == (40, "partition 3")
    assert not any(result.explain(position).ok for position in result.failing)
    assert_same(result, wb.scan(two_faults(), broken, workers=1))


def test_the_command_runs_on_a_cluster(client, tmp_path):
    wb.save(two_faults(), tmp_path / "model.onnx")
    for at, value in enumerate((1, -1)):
        np.savez(tmp_path / f"{at}.npz", **sample(value))
    arguments = ["scan", str(tmp_path / "model.onnx"), str(tmp_path), "--json", "--scheduler", client.scheduler.address]
    result = CliRunner().invoke(main, arguments)
    assert (result.exit_code, json.loads(result.stdout)["failing"]) == (1, [1])


def test_an_interrupt_returns_what_is_done(elsewhere):
    def samples():
        yield from [sample(-1)] * 200
        raise KeyboardInterrupt

    result = wb.scan(two_faults(), samples(), **elsewhere)
    assert result.interrupted and result.count > 0 and result.failing == [*range(result.count)]


def test_what_cannot_be_sent_stays_in_this_process(client, monkeypatch):
    monkeypatch.setattr(workers, "_SECONDS_BEFORE_A_POOL", 0)
    lock = threading.Lock()

    def reference(inputs):
        with lock:
            return np.sqrt(inputs["x"])

    result = wb.scan(clipped(50), [sample(2)] * 9, reference)
    assert result.ok and result.count == 9 and "one process" in repr(result)
    for where in ({"workers": 2}, {"client": client}):
        with pytest.raises(wb.WorkbenchError, match="cannot be sent"):
            wb.scan(clipped(50), [sample(2)], reference, **where)


SCRIPT = """
import itertools, os, sys, time
import workbench as wb
from tests.support.scanning import sample, through

print("started")
here = os.getpid()

def kernel(x):
    time.sleep(0.02)
    if os.getpid() != here and x.max() > 300:
        open(sys.argv[1], "w").close()
    return x

wb.register("Own", kernel=kernel)
result = wb.scan(through("Own"), map(sample, itertools.count(1)))
print(result.interrupted, result.count > 100, result.failing, result.inconclusive)
"""


@pytest.mark.skipif(workers.loky.cpu_count() < 2, reason="One core gets no pool.")
def test_a_script_with_no_guard_takes_the_cores_and_ends_cleanly_on_ctrl_c(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    (temporary := tmp_path / "temporary").mkdir()
    environment = {**os.environ, "PYTHONPATH": str(REPOSITORY), "TMPDIR": str(temporary)}
    options = {"env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen([sys.executable, script, tmp_path / "reached"], text=True, **options) as process:
        deadline = time.monotonic() + 120
        while not (tmp_path / "reached").exists() and process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.1)
        children = psutil.Process(process.pid).children()
        os.killpg(process.pid, signal.SIGINT)  # As a terminal and Jupyter do.
        assert process.communicate(timeout=60) == ("started\nTrue True [] {}\n", "")
    assert (tmp_path / "reached").exists() and not [*temporary.glob("workbench*")]
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(children, 5)[1])
