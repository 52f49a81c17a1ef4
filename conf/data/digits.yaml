path: ${digits:all.parquet}  # written on first use
id: id
input: pixels
shape: [1, 8, 8]
target: label
keep: [label]
