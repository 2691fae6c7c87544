"""Runs, traces and the model registry in MLflow. No other package imports MLflow."""
