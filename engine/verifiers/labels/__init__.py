"""Step labels: made by the engine, or read from files."""
