"""The `infire.v1` service on grpc.aio."""
