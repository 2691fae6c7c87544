"""Evaluation and retraining as Prefect deployments."""
