"""A tiny real checkpoint with a thinking model's tags and template."""

from tokenizers import AddedToken

from support.models import tiny_model, tiny_tokenizer

_TURNS = "{% for turn in messages %}<|start|>{{ turn.content }}<|end|>{% endfor %}<|start|>"
TEMPLATES = {
    "switch": _TURNS + "{% if not enable_thinking %}<think></think>{% endif %}",  # SmolLM3 and Qwen3
    "opens": _TURNS + "<think>\n",  # R1
}


def thinking_tokenizer(template="opens"):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([AddedToken(tag, special=False) for tag in ("<think>", "</think>")])
    tokenizer.chat_template = TEMPLATES[template]
    return tokenizer


def save_thinker(folder, template="opens"):
    tiny_model("smollm3", no_rope_layers=[1, 0]).save_pretrained(folder)
    thinking_tokenizer(template).save_pretrained(folder)
    return str(folder)
