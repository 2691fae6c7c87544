"""These fail when a library moves a private name that we use. `pyproject.toml` bounds the versions."""

import inspect

import pytest


def test_ray_still_starts_its_api_server_where_we_stop_it():
    node = pytest.importorskip("ray._private.node").Node
    from ray._private.state import available_resources_per_node

    source = inspect.getsource(node.start_head_processes)
    assert "self.start_api_server(" in source
    assert "self.start_monitor(" in source
    assert not inspect.signature(available_resources_per_node).parameters


def test_prefect_still_starts_its_temporary_server_where_we_replace_it():
    from prefect.server.api.server import SubprocessASGIServer

    assert "self._run_uvicorn_command()" in inspect.getsource(SubprocessASGIServer.start)
    assert "_instances" in inspect.getsource(SubprocessASGIServer.__new__)


def test_mlflow_still_takes_whole_spans():
    from branchwise.flows.tracking.traces import TracingClient

    inspect.signature(TracingClient.log_spans).bind(None, "experiment", [])
    inspect.signature(TracingClient.start_trace).bind(None, None)


def test_deepspeed_still_reads_the_switch_for_its_shared_memory_op():
    comm = pytest.importorskip("deepspeed.comm.torch")
    assert "__compatible_ops__" in inspect.getsource(comm.build_shm_op)


def test_mlflows_system_monitor_still_gives_a_sample_on_request():
    from branchwise.flows.tracking.context import SystemMetricsMonitor

    monitor = SystemMetricsMonitor("run", tracking_uri="http://127.0.0.1:1")
    monitor.collect_metrics()
    assert monitor.aggregate_metrics()["system_memory_usage_megabytes"] > 0 < monitor.sampling_interval
