"""Several processes that run one model: their rendezvous, and their messages."""
