"""`heads`, and what the tasks in which a warp works on one head have in common."""
