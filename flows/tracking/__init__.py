"""Runs, traces and the registry in MLflow. Nothing else imports it."""

from branchwise.flows.tracking.tracker import Tracker

__all__ = ["Tracker"]
