"""The subcommands of `gradmill`."""

# Each command's module and summary. The module has a function of the command's name, and is imported only when it runs.
COMMANDS = {
    "extract": ("run", "write the per-sample gradients of a model to Parquet"),
    "plan": ("run", "show what `extract` or `value` would do: the parameters, rows, time and output's size"),
    "check": ("check", "compare a few samples' gradients with finite differences"),
    "score": ("run", "value the samples of a finished run"),
    "value": ("run", "extract a training set and a query set, then score"),
    "ask": ("ask", "show the training samples behind one answer, from a finished `value`"),
    "select": ("select", "write the best rows of the training data, by their scores"),
    "evaluate": ("run", "test the scores by retraining with your own function"),
    "status": ("health", "show a run's progress and failures, also while it runs"),
    "verify": ("health", "check every part of a run against its manifest"),
}
