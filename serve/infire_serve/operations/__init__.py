"""What an operator relies on, whatever the door: the key, admission, the watchdog, metrics and logs."""
