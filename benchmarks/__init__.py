"""The measurements behind docs/figures.md. `python -m benchmarks` compares kogen with compiled PyTorch."""
