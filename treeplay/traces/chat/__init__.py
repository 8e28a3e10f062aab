"""Convert the requests and replies of any chat API to OpenAI's chat completions."""
