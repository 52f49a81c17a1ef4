"""The subcommands of `gradmill`."""

# Each command's module, which has a function of the command's name and is imported only when it runs; and its job.
COMMANDS = {
    "extract": ("run", "write the per-sample gradients of a model to Parquet"),
    "plan": ("run", "list what `extract` would do: parameters, rows, shards and the output's size"),
    "check": ("check", "compare a few samples' gradients with finite differences"),
    "score": ("run", "value the samples of a finished run"),
    "value": ("run", "extract a training set and a query set, then score"),
    "select": ("select", "write the best rows of the training data, by their scores"),
    "evaluate": ("run", "test the scores by retraining with your own function"),
    "status": ("health", "show a run's progress and failures, also while it runs"),
    "verify": ("health", "check every part of a run against its manifest"),
}
