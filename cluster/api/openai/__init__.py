"""OpenAI's protocol, with vLLM's additions: routes, request bodies and replies."""
