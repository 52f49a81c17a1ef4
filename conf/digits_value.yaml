# The default example of `gradmill value`: 1,500 digits, 30 of them mislabelled on purpose, against 297 held-out ones.
model:
  build: {_target_: gradmill.conf.digits_model.DigitsCNN}
  checkpoint: ${digits:weights.pt,30}
data:
  path: ${digits:train.parquet,30}
  id: id
  input: pixels
  shape: [1, 8, 8]
  target: label
  keep: [label, true_label]
query:
  path: ${digits:valid.parquet,30}
  keep: [label]
score:
  sum_by: [label]
cluster:
  workers: 2
