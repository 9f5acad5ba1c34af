"""Scheduling and running requests, in token ids."""
