"""A tokenizer with a token for each character, and chat templates in the styles of well-known models."""

import string

SPECIAL = ["<pad>", "<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|header|>", "<|/header|>", "<|eot|>"]
SPECIAL += ["<start_of_turn>", "<end_of_turn>", "<|end|>"]


def template(turn, prompt="", start="", end=""):
    ending = "{% if add_generation_prompt %}" + prompt + "{% else %}" + end + "{% endif %}"
    return start + "{% for m in messages %}" + turn + "{% endfor %}" + ending


SYSTEM = "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
CALLS = "{% for call in m.tool_calls or [] %}<call>{{ call.function.name }}</call>{% endfor %}"
# By style: the template, and what it should train on for an answer.
STYLES = {
    "ChatML": (
        template("<|im_start|>{{ m.role }}\n{{ m.content }}" + CALLS + "<|im_end|>\n", "<|im_start|>assistant\n"),
        "{}<|im_end|>",
    ),
    "Llama 3": (
        template(
            "<|header|>{{ m.role }}<|/header|>\n\n{{ m.content | trim }}<|eot|>",
            "<|header|>assistant<|/header|>\n\n",
            start="<s>",
        ),
        "{}<|eot|>",
    ),
    "Llama 2": (
        template(
            "{% if m.role == 'user' %}<s>[INST] "
            "{% if system and loop.index0 == 1 %}<<SYS>>{{ system }}<</SYS>> {% endif %}"
            "{{ m.content }} [/INST]{% elif m.role == 'assistant' %}{{ ' ' + m.content.strip() }} </s>{% endif %}",
            start=SYSTEM,
        ),
        "{} </s>",
    ),
    "Mistral, whose system message moves to the last question": (
        template(
            "{% if m.role == 'user' %}[INST]{% if loop.last %}{{ system }}{% endif %}{{ m.content }}[/INST]"
            "{% elif m.role == 'assistant' %}{{ m.content }}</s>{% endif %}",
            start=SYSTEM + "<s>",
        ),
        "{}</s>",
    ),
    "Gemma": (
        template(
            "<start_of_turn>{{ 'model' if m.role == 'assistant' else 'user' }}\n{{ m.content }}<end_of_turn>\n",
            "<start_of_turn>model\n",
        ),
        "{}<end_of_turn>",
    ),
    "Phi, with one more end token": (
        template("<|{{ m.role }}|>\n{{ m.content }}<|end|>\n", "<|assistant|>\n", end="</s>"),
        "{}<|end|>",
    ),
    "Alpaca, without an end token": (template("### {{ m.role }}:\n{{ m.content }}\n\n", "### assistant:\n"), "{}\n\n"),
    "marked, without its end token": (
        template(
            "{{ m.role }}: {% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
            "{% else %}{{ m.content }}{% endif %}</s>",
            "assistant: ",
        ),
        "{}</s>",
    ),
}
THINKING = template(
    "<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' and loop.last %}<think>{{ m.reasoning_content }}</think>"
    "{% endif %}{{ m.content }}<|im_end|>\n",
    "<|im_start|>assistant\n",
)


def tokenizer(chat_template=STYLES["ChatML"][0]):
    import tokenizers
    import transformers

    vocabulary = {each: number for number, each in enumerate([*SPECIAL, *string.printable])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    core.decoder = tokenizers.decoders.Fuse()
    core.add_special_tokens(SPECIAL)
    ends = {"pad_token": "<pad>", "eos_token": "<|im_end|>", "model_input_names": ["input_ids", "attention_mask"]}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=chat_template, **ends)


def conversation(*texts, system=None):
    turns = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + turns}
