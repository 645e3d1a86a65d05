"""The steps from a graph to a schedule, which `planner` runs in order. They know operators only as an `ir.op.Op`."""
