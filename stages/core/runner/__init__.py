"""What surrounds a stage: parameters, keys, failures and torchrun. Only stage files import it."""
