"""The front doors: the `infire` command and the gRPC service. This package is internal."""
