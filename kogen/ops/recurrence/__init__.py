"""A gated linear recurrence: Gated DeltaNet, KDA and Mamba-2."""
