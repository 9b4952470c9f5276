"""What is learned: targets, loss, metrics, and how a model's outputs become predictions."""
