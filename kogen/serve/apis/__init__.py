"""The HTTP APIs. Each reads its request into `Ask`s, and writes the `Update`s of their replies in its own shapes."""
