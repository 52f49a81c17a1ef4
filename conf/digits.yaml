# The default example: the full gradient of each of scikit-learn's 1,797 digits, under a small trained CNN.
defaults:
  - model: digits_cnn
  - data: digits

output:
  shard_rows: 256
cluster:
  workers: 2
