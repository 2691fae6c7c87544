"""The script that MLflow stores with a verifier, and runs to load it. Later releases must keep what it imports."""

import mlflow

from branchwise.flows.tracking.pyfunc import VerifierModel

mlflow.models.set_model(VerifierModel())
