"""Real sites: each keeps its data on its own machine, and runs the clients' half of a round."""
