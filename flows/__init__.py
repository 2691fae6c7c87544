"""The command line and its Prefect flows. Only this package imports Prefect, MLflow and Hydra."""
