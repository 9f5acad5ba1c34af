"""`infire route`: a `TokenEngine` made of prefill and decode workers. It needs no JAX and no model files."""
