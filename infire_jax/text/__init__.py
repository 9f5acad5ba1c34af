"""Converts between text and token ids: tokenizers, chat templates, detokenizing and stop strings."""
