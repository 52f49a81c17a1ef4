"""Tiny Hugging Face models and a tokenizer, saved as folders."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WORDS = ["<eos>", "<unk>", "<s>", "user", "assistant", "system", ":", *"abcdefghijklmnop"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} : {{ m.content }} <eos> {% endfor %}"
    "{% if add_generation_prompt %}assistant : {% endif %}"
)
SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 12}
TEXT = SMALL | {"vocab_size": len(WORDS), "max_position_embeddings": 24, "bos_token_id": 2, "eos_token_id": 0}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 4, "pad_token_id": None}
SETTINGS = {
    "gpt2": {key: value for key, value in TEXT.items() if key != "intermediate_size"},
    "llama": DECODER,
    "gemma2": DECODER | {"final_logit_softcapping": 3.0},
    "cohere": DECODER | {"logit_scale": 0.3},
    "bert": TEXT,
    "fnet": TEXT,
    "t5": {"vocab_size": len(WORDS), "d_model": 8, "d_kv": 4, "d_ff": 12, "num_layers": 1, "num_heads": 2}
    | {"decoder_start_token_id": 2, "pad_token_id": 1, "eos_token_id": 0},
    "bart": {"vocab_size": len(WORDS), "d_model": 8, "encoder_layers": 1, "decoder_layers": 1, "eos_token_id": 0}
    | {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("attention_heads", "ffn_dim")},
    "gpt_neox": TEXT,
    "segformer": {
        "num_encoder_blocks": 1,
        "decoder_hidden_size": 4,
        "hidden_sizes": [4],
        "patch_sizes": [3],
        "strides": [2],
    }
    | {key: [1] for key in ("depths", "sr_ratios", "num_attention_heads", "mlp_ratios")},
    "yolos": SMALL | {"image_size": [8, 8], "patch_size": 4, "num_detection_tokens": 3},
    "vit": SMALL | {"image_size": 8, "patch_size": 4},
}
VISION = ("vit", "segformer", "yolos")


def ids_of(text):
    return [WORDS.index(word) for word in text.split()]


def save_tokenizer(folder, around="$A", template=TEMPLATE, **special):
    """It pads on the left, with the end-of-text token."""
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.post_processor = processors.TemplateProcessing(around, f"{around} $B:1", [("<eos>", 0), ("<s>", 2)])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<eos>",
        pad_token="<eos>",
        padding_side="left",
        chat_template=template,
        model_input_names=["input_ids", "attention_mask", "token_type_ids"][: 2 + ("<s>" in around)],
        **special,
    ).save_pretrained(folder)


def save_model(folder, family, head, around="$A", template=TEMPLATE, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SETTINGS[family] | settings)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and "dft" not in name and "running_var" not in name:
            tensor.add_(0.3 * torch.randn_like(tensor))
    model.save_pretrained(folder / "model")
    if family not in VISION:
        save_tokenizer(folder / "model", around, template)
    return {"pretrained": str(folder / "model"), "processor": None if family in VISION else str(folder / "model")}
