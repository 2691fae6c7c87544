"""The gateway's side of learning from traffic: it records searches, and joins feedback to them."""

from pathlib import Path

from branchwise.engine.serving.messages import Outcome, Query
from branchwise.engine.serving.protocol.errors import APIError
from branchwise.engine.serving.protocol.requests import Feedback
from branchwise.engine.serving.protocol.responses import FeedbackReceipt
from branchwise.engine.serving.recorder import Recorder
from branchwise.engine.serving.running_release import RunningRelease


class Traffic:
    """A recorder outlasts a release, so feedback can come after a swap."""

    def __init__(self) -> None:
        self._recorders: dict[str, Recorder] = {}

    def record(
        self, running: RunningRelease, identifier: str, first_index: int, query: Query, outcome: Outcome
    ) -> None:
        if outcome.record and (recorder := self._recorder(running)):
            served = {"generator": running.release.model, "release": running.release.digest, "history": query.history}
            recorder.add(identifier, first_index, served | outcome.record)

    async def take_feedback(self, running: RunningRelease, body: Feedback) -> FeedbackReceipt:
        given = body.given()
        if (recorder := self._recorder(running)) is None:
            raise APIError(404, "This server keeps no replies. Start it with serve.record=true.", "reply_not_found")
        if (row := await recorder.find(body.id, body.index)) is None:
            message = f"There is no record of choice {body.index} of that reply. Old ones are removed."
            raise APIError(404, message, "reply_not_found", "id")
        solutions, served = row.pop("solutions"), row["choices"][body.index - row["first_index"]]
        paths, replies = ([solution[key] for solution in solutions] for key in ("path", "reply"))
        place = paths.index(served) if served in paths else None
        verdicts = await running.grade(question=row["question"], replies=replies, served=place, **given)
        known = {tuple(path): verdict for path, verdict in zip(paths, verdicts, strict=True) if verdict is not None}
        for node in row["nodes"]:
            if tuple(node["path"]) in known:
                node["correct"] = known[tuple(node["path"])]
        await recorder.add_feedback(row | {"feedback": {"index": body.index, **given}})
        return FeedbackReceipt(id=body.id, right_solutions=verdicts.count(True), wrong_solutions=verdicts.count(False))

    def _recorder(self, running: RunningRelease) -> Recorder | None:
        config = running.release.serve
        if not (config.record and config.record_path):
            return None
        if config.record_path not in self._recorders:
            self._recorders[config.record_path] = Recorder(Path(config.record_path), config.record_mb)
        (recorder := self._recorders[config.record_path]).resize(config.record_mb)
        return recorder
