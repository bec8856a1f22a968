"""Parameters, keys, pins, artifacts, the kind of run, failures and the estimate."""
