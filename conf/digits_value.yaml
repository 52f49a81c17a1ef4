# The default example of `gradmill value`: 1,500 digits, 30 of them mislabelled on purpose, against 297 held-out ones.
defaults:
  - model: digits_cnn
  - data: digits
  - _self_

model:
  checkpoint: ${digits:weights.pt,30}
data:
  path: ${digits:train.parquet,30}
  keep: [label, true_label]
query:
  path: ${digits:valid.parquet,30}
  keep: [label]
score:
  sum_by: [label]
cluster:
  workers: 2
