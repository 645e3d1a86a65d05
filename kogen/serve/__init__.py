"""An OpenAI-compatible server over one engine, or over replicas of it."""
