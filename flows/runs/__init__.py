"""A run's folder, which lets it resume, and its state in Prefect."""
