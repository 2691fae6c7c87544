"""From settings to live things: models, worker pools, releases and deployments."""
