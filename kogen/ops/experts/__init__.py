"""Mixtures of experts: `top_k`, `top_groups`, `hashed` and `experts`. The experts' own products are projections."""
