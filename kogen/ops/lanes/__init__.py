"""`Lanes`, and the all-reduce that tensor parallelism uses too."""
