"""Many runs at once: the grid, running it, choosing the best, and the report."""
