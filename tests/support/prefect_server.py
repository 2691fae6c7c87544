"""A client of Prefect's REST API."""

import httpx

from support.waiting import until


class Prefect:
    def __init__(self, url):
        self.url = url

    def call(self, route, body=None):
        def answered():
            response = httpx.request("GET" if body is None else "POST", self.url + route, json=body, timeout=60)
            return response.status_code != 503 and response  # while SQLite is busy

        return until(answered).raise_for_status().json()

    def deployment(self, name):
        return self.call(f"/deployments/name/{name}")

    def runs(self):
        return [run for run in self.call("/flow_runs/filter", {}) if run["deployment_id"]]

    def trigger(self, name, **parameters):
        """The state that the run ends in."""
        run = self.call(f"/deployments/{self.deployment(name)['id']}/create_flow_run", {"parameters": parameters})
        return until(
            lambda: {self.call(f"/flow_runs/{run['id']}")["state_type"]} - {"SCHEDULED", "PENDING", "RUNNING"}
        ).pop()

    def alarms(self):
        events = self.call("/events/filter", {"filter": {"event": {"name": ["branchwise.evaluation.regressed"]}}})[
            "events"
        ]
        return [event["payload"] for event in events]
