"""What an operator relies on, over gRPC and HTTP: the key, admission, the watchdog, metrics and logs."""
