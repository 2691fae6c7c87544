"""Fakes, tiny models and sample data that the tests share."""
