"""A short causal convolution."""
