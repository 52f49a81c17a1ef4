"""`gradmill.score`: scoring in the caller's own process, with neither Ray nor Hydra."""

import os
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from gradmill.uris import Location
from gradmill.valuation.config import Checkpoint, ScoreConfig, ScoreOutput
from gradmill.valuation.session import Scores, in_process, run_scoring


def score(
    train: Location | None = None,
    query: Location | None = None,
    *,
    output: Location,
    checkpoints: Iterable[Mapping[str, Any]] = (),
    overwrite: bool = False,
    device: str = "cpu",
    **options: Any,
) -> Scores:
    """Does what `gradmill score` does. `options` are its other keys, such as method, damping and top_k."""
    if isinstance(options.get("sum_by"), str):
        options["sum_by"] = [options["sum_by"]]
    config = ScoreConfig(
        train=_text(train),
        query=_text(query),
        checkpoints=[Checkpoint(**{key: _text(value) for key, value in entry.items()}) for entry in checkpoints],
        output=ScoreOutput(_text(output), overwrite),
        **options,
    )
    return run_scoring(config, partial(in_process, device=device))


def _text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value
