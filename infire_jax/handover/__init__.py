"""Hands a prompt's KV from the devices that prefill to those that decode, in one process or between two."""
