"""The parts of `make gpu-check` that run whole models. They need no network, Prefect, Hydra or DeepSpeed."""
