"""One package for each operator: its DSL function, NumPy meaning, sharding rule, task, prefill phases, cost and checks.

Its device code is in the folder of the same name in `templates/ops/`. `projection` is the task that fused work ends up
in, `core` has `Tensor` and its arithmetic, and `heads` has what the tasks that work on heads share.
"""
