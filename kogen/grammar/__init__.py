"""Constrained decoding: from a schema, a grammar or tools to the token masks that the kernel waits for.

llguidance does the matching, in worker processes. `worker` and the modules that it imports run there; callers use
`constraints` and `grammars`.
"""
