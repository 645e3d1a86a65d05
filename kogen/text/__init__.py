"""Text and chats to token ids, and token ids to text.

transformers' tokenizer does the encoding, in worker processes. `worker` and the modules that it imports run there;
callers use `tokenizer`, `files`, `chat_prompts` and `parsing`. An error that a worker raises is defined in a module
that does not import transformers, because the caller imports that module to unpickle it.
"""
