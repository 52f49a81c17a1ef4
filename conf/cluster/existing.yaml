# The running cluster that this machine belongs to, or that RAY_ADDRESS names.
address: auto
