"""Which class of transformers loads a pretrained model, and so which head it gets."""

from typing import Any

from gradmill.errors import Refusal
from gradmill.targets import require

_LANGUAGE_HEADS = {"causal_lm": ["CausalLM"], "seq2seq": ["Seq2SeqLM"], "preference": ["CausalLM"]}
_CLASSIFIERS = ["SequenceClassification", "ImageClassification", "AudioClassification"]
# The heads whose logits the built-in losses can take.
_WITH_LOGITS = ("Classification", "MultipleChoice", "SemanticSegmentation", "NextSentencePrediction")
# A model with one of these heads is a backbone, to be given a new one.
_PRETRAINING = ("LM", "PreTraining", "ConditionalGeneration", "MaskedImageModeling")
OWN_LOSS_ADVICE = (
    "task.kind=model trains the head that was saved with the model's own loss. For any other loss, set "
    "task.kind=custom with task.loss, and data.collate if its batches need more than stacking."
)


def model_class(architecture: Any, kind: str, name: str, adapted: str | None, wants_new_head: bool) -> Any:
    """`adapted` is the class that an adapter was trained on, which comes before the one that the model was saved as."""
    transformers = require("transformers", "model.pretrained")
    saved = next(iter(getattr(architecture, "architectures", None) or []), "")
    remote = getattr(architecture, "auto_map", None) or {}
    is_seq2seq = getattr(architecture, "is_encoder_decoder", False)
    if kind == "causal_lm" and (saved.endswith("ForMaskedLM") or is_seq2seq):
        raise Refusal(
            f"{name} is a {saved or 'sequence-to-sequence model'}, which task.kind=causal_lm does not fit. "
            + OWN_LOSS_ADVICE
        )
    for own in filter(None, [adapted, saved]):
        if not _keeps_head(kind, own):
            continue
        if hasattr(transformers, own):
            return getattr(transformers, own)
        for auto, target in remote.items():
            if auto.startswith("AutoModel") and target.endswith(f".{own}"):
                return getattr(transformers, auto)
    head = saved.partition("For")[2]
    if kind not in _LANGUAGE_HEADS and head[:1].isupper() and not (head.endswith(_PRETRAINING) or wants_new_head):
        raise Refusal(
            f"{name} is a {saved}, whose head task.kind={kind} does not fit. {OWN_LOSS_ADVICE} "
            "For a new head, set model.options.num_labels."
        )
    for head in _LANGUAGE_HEADS.get(kind, _CLASSIFIERS):
        auto = getattr(transformers, f"AutoModelFor{head}")
        if type(architecture) in auto._model_mapping or auto.__name__ in remote:
            return auto
    raise Refusal(
        f"{name} is a {architecture.model_type} model, which has no head for task.kind={kind}. {OWN_LOSS_ADVICE}"
    )


def _keeps_head(kind: str, class_name: str) -> bool:
    if kind in ("custom", "model"):
        return True
    if kind == "preference":
        return "SequenceClassification" in class_name  # a reward model
    return kind not in _LANGUAGE_HEADS and any(head in class_name for head in _WITH_LOGITS)
