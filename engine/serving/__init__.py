"""A gateway that speaks OpenAI's protocol, and the worker processes behind it."""
