"""A prefill or decode worker: the `infire.worker.v1` service over an engine with one role."""
