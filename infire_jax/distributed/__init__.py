"""Several processes that run one model: how they meet, and what they tell each other."""
