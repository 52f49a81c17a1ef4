model: {build: {_target_: stored_code.Net}, checkpoint: weights.safetensors}
data: {path: train.jsonl, id: id, input: x, target: y, keep: [source]}
query: {path: query.jsonl}
gradient: {form: sketch, dim: 16}
score: {top_k: 2, sum_by: [source]}
output: {path: half_value, shard_rows: 6}
