"""Requests and replies of any chat API, as OpenAI's chat completions have them."""
