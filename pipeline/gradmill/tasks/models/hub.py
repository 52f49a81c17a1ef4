"""Calls to transformers and peft that may reach the model hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from gradmill import uris
from gradmill.errors import GradmillError, Outage, Refusal, is_out_of_memory, is_outage
from gradmill.targets import require


@contextmanager
def loading(what: str) -> Iterator[Any]:
    """Gives transformers without its progress bars and reports. Its errors become refusals, or outages."""
    transformers = require("transformers", what.partition(" ")[0])
    settings = transformers.utils.logging
    verbosity, bars = settings.get_verbosity(), settings.is_progress_bar_enabled()
    settings.set_verbosity_error()
    settings.disable_progress_bar()
    try:
        yield transformers
    except Exception as error:
        if isinstance(error, GradmillError | torch.AcceleratorError) or is_out_of_memory(error):
            raise
        reason = " ".join(str(error).split())[:400]
        if _is_hub_down(error):
            raise Outage(uris.redact(f"Cannot load {what}, as the model hub did not answer: {reason}")) from None
        if "trust_remote_code" in str(error):
            reason = "it comes with code of its own. Set model.trust_remote_code=true if you trust it."
        elif "weights_only" in str(error):
            reason = "its pickle could run code. Set model.trust_pickle=true if you trust it."
        elif "'tuple' object has no attribute" in str(error):  # a class that cannot return its loading report
            reason = "its class cannot say which weights it found. Name its `from_pretrained` in model.build instead."
        raise Refusal(uris.redact(f"Cannot load {what}: {reason}")) from None
    finally:
        settings.set_verbosity(verbosity)
        if bars:
            settings.enable_progress_bar()


def _is_hub_down(error: BaseException) -> bool:
    """The hub's client also reports its offline mode as a lost connection, and waiting would not end that."""
    from huggingface_hub import is_offline_mode

    return not is_offline_mode() and (is_outage(error) or is_outage(error.__context__))
