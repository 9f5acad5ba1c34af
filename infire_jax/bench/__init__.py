"""Workloads and their timing, for `infire bench` and the scripts that compare engines."""
