"""A server of OpenAI's and Anthropic's APIs over one engine, or over replicas of it."""
