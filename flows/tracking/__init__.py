"""Runs, traces and the model registry in MLflow. No other package imports MLflow."""

from branchwise.flows.tracking.tracker import Tracker

__all__ = ["Tracker"]
