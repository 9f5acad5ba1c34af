"""The entry points: the `infire` command, gRPC, HTTP, the router and batch jobs. This package is internal."""
