"""What the compiler's stages hand to each other, and the interfaces that an operator implements.

Nothing here knows any one operator. `op.Op`, `formula.Term`, `task.Task`, `state.State` and `prefill.PrefillPhase` are
the interfaces. The scheduler gives them `scope.Scope`, `clock.Clock` and `prefill_scope.PrefillScope` to work with.
"""
