"""Which kernel runs each op, the start-up check of those kernels, and their tuned choices."""
