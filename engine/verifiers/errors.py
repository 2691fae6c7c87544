"""The refusal that comes before training."""

from branchwise.engine.errors import InputError


class CannotPassError(InputError):
    """No verifier could pass the gate with these labels, so none is trained."""
