"""A real MLflow server, on loopback."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import httpx
import mlflow

from branchwise.flows.process.signals import end_with_this_process
from support.waiting import free_port, until


class Server:
    def __init__(self, folder):
        self.folder, self.port, self.process = folder, free_port(), None
        self.url = f"http://127.0.0.1:{self.port}"

    def start(self):
        if self.process:
            return
        command = [sys.executable, "-m", "mlflow", "server", "--port", str(self.port), "--workers", "1"]
        command += ["--host", "127.0.0.1", "--backend-store-uri", f"sqlite:///{self.folder}/mlflow.db"]
        environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        self.process = subprocess.Popen(command, cwd=self.folder, env=environment, start_new_session=True)
        end_with_this_process(self.process)
        until(self.is_up, pause=0.2)

    def is_up(self):
        with suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/health").is_success

    def signal(self, number):
        os.killpg(self.process.pid, number)

    def stop(self):
        if self.process:
            self.signal(signal.SIGKILL)
            self.process.wait()
            self.process = None

    def runs(self, experiment):
        """Read past our own client, which would deliver what is waiting."""
        store = mlflow.MlflowClient(self.url)
        found = store.search_runs([store.get_experiment_by_name(experiment).experiment_id])
        return store, {run.info.run_id: run for run in found}
