model: {build: {_target_: stored_code.Net}, checkpoint: weights.safetensors}
data: {path: train.jsonl, id: id}
task: {kind: custom, loss: stored_code.loss}
output: {path: half_run, shard_rows: 6, extra: [output]}
