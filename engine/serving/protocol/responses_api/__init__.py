"""OpenAI's Responses API, without stored state, on the same searches as a chat."""
