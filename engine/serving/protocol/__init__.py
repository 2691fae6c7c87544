"""OpenAI's protocol: request bodies, responses and errors."""
