"""The `infire.v1` messages, for both ends of a call. scripts/generate_stubs.py writes the `_pb2` files."""
