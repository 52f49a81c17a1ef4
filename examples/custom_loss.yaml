# gradmill check examples/custom_loss.yaml, then gradmill extract examples/custom_loss.yaml
model:
  build: {_target_: custom_loss.model}
data:
  build: {_target_: custom_loss.data}
task:
  kind: custom
  criterion: custom_loss.LogCosh
  per_sample: true
