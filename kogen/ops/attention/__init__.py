"""`attention`: causal grouped-query attention (GQA) over a paged KV cache."""
