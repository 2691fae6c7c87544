"""A client of Prefect's REST API."""

import httpx
from prefect.settings import PREFECT_API_AUTH_STRING

from support.waiting import until


class Prefect:
    def __init__(self, url, login=None):
        self.url, self.auth = url, tuple((login or PREFECT_API_AUTH_STRING.value()).strip().split(":"))

    def call(self, route, body=None, method=None):
        def answered():
            verb = method or ("GET" if body is None else "POST")
            response = httpx.request(verb, self.url + route, json=body, auth=self.auth, timeout=60)
            return response.status_code != 503 and response  # while SQLite is busy

        response = until(answered).raise_for_status()
        return response.json() if response.content else None

    def deployment(self, name):
        return self.call(f"/deployments/name/{name}")

    def runs(self):
        return [run for run in self.call("/flow_runs/filter", {}) if run["deployment_id"]]

    def trigger(self, name, /, job_variables=None, **parameters):
        """The state that the run ends in."""
        body = {"parameters": parameters, "job_variables": job_variables or {}}
        run = self.call(f"/deployments/{self.deployment(name)['id']}/create_flow_run", body)
        return until(
            lambda: {self.call(f"/flow_runs/{run['id']}")["state_type"]} - {"SCHEDULED", "PENDING", "RUNNING"}
        ).pop()

    def alarms(self):
        events = self.call("/events/filter", {"filter": {"event": {"name": ["branchwise.evaluation.regressed"]}}})[
            "events"
        ]
        return [event["payload"] for event in events]
