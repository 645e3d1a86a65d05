"""Checks finished plans. The checks do their own arithmetic, so that a planner's mistake is not made twice."""
