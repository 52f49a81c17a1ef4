"""Tiny models of transformers' architectures, with random weights."""

import torch
import torch.nn.functional as F

from tests.engine.reference import Case

WORDS = 40
SIZES = {"vocab_size": WORDS, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 0}
TEXT = {**SIZES, "intermediate_size": 24, "max_position_embeddings": 32, "bos_token_id": 1, "eos_token_id": 0}
GROUPED = {**TEXT, "num_key_value_heads": 1, "head_dim": 8}
IMAGE = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}


def _model(auto, kind, settings):
    import transformers

    return getattr(transformers, f"AutoModelFor{auto}").from_config(transformers.AutoConfig.for_model(kind, **settings))


def _tokens(lengths=(4, 6, 2, 6, 3), left=False):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = mask.flip(1) if left else mask
    return {"ids": torch.randint(2, WORDS, mask.shape) * mask, "mask": mask}


def _token_mean(logits, labels, counted):
    return (F.cross_entropy(logits.transpose(1, 2), labels, reduction="none") * counted).sum(1) / counted.sum(1)


def next_token_loss(model, batch):
    ids, mask = batch["ids"], batch["mask"]
    places = {} if mask[:, 0].all() else {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    logits = model(input_ids=ids, attention_mask=mask.long(), use_cache=False, **places).logits
    return _token_mean(logits[:, :-1], ids[:, 1:], mask[:, 1:] & mask[:, :-1])


def causal(kind, settings, tokens=_tokens, lora=None, partly_float32=True, **flags):
    def make():
        model = _model("CausalLM", kind, settings)
        if lora:
            import peft

            model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", **lora))
        return Case(model, next_token_loss, tokens(), partly_float32=partly_float32, **flags)

    return make


def encoder(kind, settings, **flags):
    def loss(model, batch):
        logits = model(input_ids=batch["ids"], attention_mask=batch["mask"].long()).logits
        return F.cross_entropy(logits, batch["y"], reduction="none")

    batch = lambda: {**_tokens(), "y": torch.randint(2, (5,))}  # noqa: E731
    return lambda: Case(_model("SequenceClassification", kind, settings), loss, batch(), **flags)


def translator(kind, settings, **flags):
    def loss(model, batch):
        given, labels = batch["y"][:, :-1], batch["y"][:, 1:]
        logits = model(input_ids=batch["ids"], attention_mask=batch["mask"].long(), decoder_input_ids=given).logits
        return _token_mean(logits, labels, torch.ones_like(labels))

    batch = lambda: {**_tokens(), "y": torch.randint(2, WORDS, (5, 6))}  # noqa: E731
    return lambda: Case(_model("Seq2SeqLM", kind, settings), loss, batch(), **flags)


def vision(kind, settings, size=8, **flags):
    def loss(model, batch):
        return F.cross_entropy(model(pixel_values=batch["x"]).logits, batch["y"], reduction="none")

    batch = lambda: {"x": torch.randn(5, 3, size, size), "y": torch.randint(2, (5,))}  # noqa: E731
    return lambda: Case(_model("ImageClassification", kind, settings), loss, batch(), **flags)


_T5 = {"vocab_size": WORDS, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
_BART = {
    **{
        f"{side}_{key}": n
        for side in ("encoder", "decoder")
        for key, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 24))
    },
    "vocab_size": WORDS,
    "d_model": 16,
    "max_position_embeddings": 32,
    "pad_token_id": 0,
}
_EXPERTS = {**GROUPED, "num_local_experts": 4, "num_experts_per_tok": 2}
_SWIN = {"image_size": 16, "patch_size": 2, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 2}

REQUIRED = {
    "gpt2": causal("gpt2", TEXT, partly_float32=False),
    "gpt2_as_long_as_the_batch": causal("gpt2", TEXT, lambda: _tokens((5,) * 5), partly_float32=False),
    "gpt2_padded_left": causal("gpt2", TEXT, lambda: _tokens(left=True), partly_float32=False),
    "llama": causal("llama", GROUPED),
    "llama_with_lora": causal("llama", GROUPED, lora={"lora_dropout": 0.1}),
    "gemma": causal("gemma", GROUPED),
    "mixtral": causal("mixtral", {**_EXPERTS, "experts_implementation": "eager"}),
    "bert": encoder("bert", TEXT),
    "t5": translator("t5", _T5, partly_float32=True),
    "vit": vision("vit", {**IMAGE, "intermediate_size": 24}),
}
OTHERS = {
    "llama_with_dora": causal("llama", GROUPED, lora={"use_dora": True}),
    "gemma2": causal("gemma2", GROUPED),
    "gpt_neox": causal("gpt_neox", TEXT),
    "opt": causal("opt", {**TEXT, "ffn_dim": 24, "word_embed_proj_dim": 8}),
    "bloom": causal("bloom", SIZES),
    "falcon": causal("falcon", SIZES),
    "qwen3": causal("qwen3", GROUPED),
    "phi": causal("phi", TEXT),
    "mamba": causal("mamba", {**SIZES, "state_size": 4}),
    "roberta": encoder("roberta", TEXT),
    "albert": encoder("albert", {**TEXT, "embedding_size": 8}),
    "deberta": encoder(
        "deberta-v2",
        {**TEXT, "relative_attention": True, "pos_att_type": ["c2p", "p2c"], "pooler_hidden_size": 16},
        partly_float32=True,
    ),
    "xlnet": encoder(
        "xlnet", {"vocab_size": WORDS, "d_model": 16, "n_layer": 2, "n_head": 2, "d_inner": 24, "summary_type": "first"}
    ),
    "bart": translator("bart", _BART),
    "swin": vision("swin", _SWIN, size=16),
    "convnext": vision("convnext", {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2, "patch_size": 2}),
    "mobilenet": vision(
        "mobilenet_v2", {"depth_multiplier": 0.1, "image_size": 16, "finegrained_output": False}, size=16
    ),
}
# Its default kernel for the experts has no float64.
GROUPED_EXPERTS = causal("mixtral", {**_EXPERTS, "experts_implementation": "grouped_mm"})
