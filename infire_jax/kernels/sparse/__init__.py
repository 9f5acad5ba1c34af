"""Sparse latent attention: an indexer chooses a few earlier tokens for each query, which attends to those."""
