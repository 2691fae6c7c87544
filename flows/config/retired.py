"""Settings that are gone, and that a stored config may still name."""

from typing import Any


def drop_retired(config: dict[str, Any]) -> dict[str, Any]:
    """Removes them in place, from the stages of a cascade too."""
    for part in (
        config,
        *(stage.get("sections") or {} for stage in config.get("cascade", {}).get("stages", {}).values()),
    ):
        part.get("model", {}).pop("fill_rows", None)
    return config
