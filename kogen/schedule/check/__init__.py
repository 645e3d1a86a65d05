"""Checks finished plans. The checks call no pass of the planner, so that its mistakes are not made twice."""
