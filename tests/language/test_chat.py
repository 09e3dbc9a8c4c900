"""Conversations and tokenized rows, without glue."""

import itertools
import json
import sys
from pathlib import Path

import pytest
import torch

from tests.kit import fit, make, run, same, script
from tests.language.chats import CALLS, STYLES, THINKING, conversation, template, tokenizer
from tests.language.parts import LIBRARIES, llama, lora
from trainer import Chat, CheckpointError, DataError, LanguageModel, SettingError
from trainer.cli import main
from trainer.hooks import LambdaHook

ROWS = [conversation("a" * length, "b" * (9 - length), "c", "d" * length) for length in range(1, 9)]


def model():
    return llama(vocab_size=120, max_position_embeddings=128, eos_token_id=4)


def trained_on(chat, row):
    batch = chat([row, conversation("q", "a")])
    labels, tokens = batch["labels"][0], batch["input_ids"][0]
    assert labels[labels != -100].tolist() == tokens[labels != -100].tolist()
    stretches = itertools.groupby(labels.tolist(), lambda label: label != -100)
    return [chat.tokenizer.decode(list(run)) for is_trained, run in stretches if is_trained]


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("system", [None, "Say assistant."])
@pytest.mark.parametrize(
    "texts", [("Hi", "Hello"), ("No", "No", "No?", "assistant", "user", "No")], ids=["one", "three"]
)
def test_the_assistants_turns_are_trained_on_with_their_end(style, system, texts):
    text, wanted = STYLES[style]
    chat, row = Chat(tokenizer(text)), conversation(*texts, system=system)
    assert trained_on(chat, row) == [wanted.format(each) for each in texts[1::2]]
    assert chat([row])["input_ids"][0].tolist() == chat.tokenizer.apply_chat_template(row["messages"])["input_ids"]


def test_thoughts_and_tool_calls_are_the_assistants():
    row = conversation("q", "first", "q", "last")
    assert trained_on(Chat(tokenizer(THINKING)), row) == ["first<|im_end|>", "<think></think>last<|im_end|>"]
    row["messages"][-1]["reasoning_content"] = "hm"
    assert trained_on(Chat(tokenizer(THINKING)), row)[1] == "<think>hm</think>last<|im_end|>"
    row["messages"][1] = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "add"}}]}
    row["messages"][2] = {"role": "tool", "content": "3", "tool_calls": None}
    assert trained_on(Chat(tokenizer()), row) == ["<call>add</call><|im_end|>", "last<|im_end|>"]


def insisting(turn):
    """Like real ones, it refuses a tool's result that follows no call."""
    check = "{% if m.role == 'tool' and not loop.previtem.tool_calls %}{{ raise_exception('no call') }}{% endif %}"
    return template(check + turn, "<|im_start|>assistant\n")


TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}" + CALLS
WITH_TOOLS = {
    "a turn for each": (insisting(TURN + "<|im_end|>\n"), "<call>add</call><|im_end|>"),
    "the result inside the assistant's turn": (
        insisting(
            "{% if m.role == 'tool' %}{{ m.content }}<|end|>{% elif m.tool_calls %}" + TURN + "<|eot|>"
            "{% elif loop.index0 and loop.previtem.role == 'tool' %}{{ m.content }}<|im_end|>\n"
            "{% else %}" + TURN + "<|im_end|>\n{% endif %}"
        ),
        "<call>add</call><|eot|>",
    ),
}


@pytest.mark.parametrize("style", WITH_TOOLS)
def test_a_call_is_trained_on_and_its_result_is_not(style):
    text, call = WITH_TOOLS[style]
    calling = {"role": "assistant", "tool_calls": [{"function": {"name": "add"}}]}
    question, answer = conversation("q", "three")["messages"]
    row = {"messages": [question, calling, {"role": "tool", "content": "3"}, answer] * 2}
    assert trained_on(Chat(tokenizer(text)), row) == [call, "three<|im_end|>"] * 2


def test_the_end_token_is_trained_on_behind_a_closing_one():
    text = template("<|im_start|>{{ m.role }}\n{{ m.content }}<|end|><|im_end|>", "<|im_start|>assistant\n")
    assert trained_on(Chat(tokenizer(text)), conversation("q", "a", "q", "a")) == ["a<|end|><|im_end|>"] * 2


def test_the_template_gets_a_rows_arguments():
    chat = Chat(tokenizer("{{ mode }}{{ tools[0].name if tools }}" + STYLES["ChatML"][0]))
    row = conversation("q", "a") | {"chat_template_kwargs": {"mode": "quick "}, "tools": '[{"name": "add"}]'}
    assert chat.tokenizer.decode(chat([row])["input_ids"][0]).startswith("quick add<|im_start|>")
    assert trained_on(chat, row) == ["a<|im_end|>"]


def test_a_completion_may_repeat_the_prompt():
    chat, whole = Chat(tokenizer()), conversation("q", "a")
    same(chat([{"prompt": "q", "completion": whole["messages"]}]), chat([whole]))


def test_of_a_prompt_and_a_completion_only_that_is_trained_on():
    *prompt, completion = conversation("q", "example", "q", "answer")["messages"]
    for row in ({"prompt": "q", "completion": "answer"}, {"prompt": prompt, "completion": [completion]}):
        assert trained_on(Chat(tokenizer()), row) == ["answer<|im_end|>"]


def test_all_is_trained_on_but_the_padding():
    batch = Chat(tokenizer(), train_on="all")([conversation("q"), conversation("long", "answer")])
    assert batch["labels"].tolist() == batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100).tolist()
    assert batch["attention_mask"][0, -1] == 0


def test_a_row_is_cut_at_its_end_unless_it_would_lose_all_targets(warnings_of):
    chat = Chat(tokenizer(), max_length=24)
    assert trained_on(chat, conversation("q", "abcdefghij")) == ["abcd"] and warnings_of() == []
    for length in (5, 50):
        assert trained_on(chat, conversation("q" * length, "abc")) == ["abc<|im_end|>"]
        assert chat([conversation("q" * length, "abc")])["input_ids"].shape[1] == 24
    assert ["max_length=24" in each for each in warnings_of()] == [True]


@pytest.mark.parametrize(
    "text",
    [template("{{ m.content }} "), template("{{ m.role }}: {{ m.content }}"), "{{ messages[0].content }}</s>", None],
)
def test_a_template_whose_turns_cannot_be_told_apart_is_refused(text):
    with pytest.raises(SettingError, match="template"):
        Chat(tokenizer(text))


@pytest.mark.parametrize(
    "row", [conversation("q"), {"text": "q"}, "q", {"messages": "q"}, {"messages": [{"from": "gpt", "value": "a"}]}]
)
def test_a_row_that_is_no_conversation_is_refused(row):
    with pytest.raises(DataError, match=r"assistant|essages"):
        Chat(tokenizer())([row])


@pytest.mark.parametrize("turns", [1, 2])
def test_conversations_without_a_collator_are_told_of_chat(turns):
    with pytest.raises((RuntimeError, ValueError), match=r"Chat\(tokenizer\)"):
        fit(model(), train_dataset=[conversation("q", "a"), conversation(*["q", "a"] * turns)])


# Tokenized rows


def tokenized(as_table):
    from datasets import Dataset

    chat = Chat(tokenizer())
    rows = [{name: each[0].tolist() for name, each in chat([row]).items()} for row in ROWS]
    rows = [row | {"text": "kept", "words": ["a"] * number, "index": number} for number, row in enumerate(rows)]
    return Dataset.from_list(rows) if as_table else rows


@pytest.mark.parametrize("as_table", [False, True])
@pytest.mark.parametrize(
    "more", [{}, {"lr_scheduler": "WarmupLinear"}, {"num_loader_workers": 1}, {"task": LanguageModel()}]
)
def test_tokenized_rows_are_padded_and_columns_that_nothing_reads_are_left_out(as_table, more):
    given = {"eval_dataset": tokenized(as_table), "preprocessor": tokenizer(), **more}
    trainer = fit(model(), train_dataset=tokenized(as_table), **given)
    expected = fit(model(), train_dataset=ROWS, eval_dataset=ROWS, data_collator=Chat(tokenizer()), **more)
    same(trainer.model, expected.model)
    assert trainer.history == expected.history
    assert set(next(iter(trainer.train_loader))) == {"input_ids", "attention_mask", "labels"}


@pytest.mark.parametrize("hooks", [[], [LambdaHook(after_step=lambda trainer: None)]])
@pytest.mark.parametrize("column", [{"source": "web"}, {"query": "q"}, {"label": 1}])
def test_a_further_column_changes_no_language_model(column, hooks):
    rows = [{"input_ids": row["input_ids"]} for row in tokenized(False)]
    given = {"task": LanguageModel(), "preprocessor": tokenizer(), "hooks": hooks, "optimizer": "SGD"}
    expected = fit(model(), train_dataset=rows, **given)
    trainer = fit(model(), train_dataset=[row | column for row in rows], **given)
    torch.testing.assert_close(trainer.model.state_dict(), expected.model.state_dict(), rtol=0, atol=1e-7)


def test_code_of_the_users_gets_all_columns():
    seen = []
    hook = LambdaHook(before_step=lambda trainer: seen.append(trainer.batch))
    fit(model(), train_dataset=tokenized(False), preprocessor=tokenizer(), hooks=[hook], shuffle=False)
    assert (seen[0]["index"].tolist(), seen[0]["text"], seen[0]["words"][2]) == ([0, 1, 2, 3], ["kept"] * 4, ["a"] * 2)


# Showing and generating


def test_a_dry_run_shows_a_sample_with_its_trained_tokens(caplog):
    fit(model(), task=LanguageModel(), train_dataset=ROWS, data_collator=Chat(tokenizer()), shuffle=False, dry_run=1)
    assert "<|im_start|>user\\na<|im_end|>\\n<|im_start|>assistant\\n[[bbbbbbbb<|im_end|>]]\\n" in caplog.text


@pytest.mark.slow
@pytest.mark.preloaded(*LIBRARIES)
def test_a_replay_shows_the_text_of_the_worst_samples():
    run(
        script("""
            from tests.language.test_chat import ROWS, Chat, model, tokenizer
            fit(model(), train_dataset=ROWS, data_collator=Chat(tokenizer()), shuffle=False)
        """)
    )
    command = [sys.executable, "-m", "trainer.cli", "replay", "--run", next(Path("output").iterdir()), "--step", 1]
    lines = run([*command, "train.py"]).stdout.splitlines()[-3:]
    assert all(f"[[{'d' * (int(each[0]) + 1)}<|im_end|>]]" in each for each in lines)


class Texts:
    def __init__(self):
        self.pairs = []

    def update(self, predictions, references):
        self.pairs += zip(predictions, references, strict=True)

    def compute(self):
        return float(len(self.pairs))

    def reset(self):
        pass


@pytest.mark.parametrize("build", [model, lambda: lora(model())])
def test_a_language_model_generates_each_last_answer_as_it_would_alone(build):
    words, texts, network = tokenizer(), Texts(), build()
    given = {"task": LanguageModel(words, max_new_tokens=5), "data_collator": Chat(words), "eval_batch_size": 3}
    assert make(network, **given, metrics={"texts": texts}).evaluate(ROWS)["texts"] == 8
    for row, pair in zip(ROWS, texts.pairs, strict=True):
        prompt = words.apply_chat_template(row["messages"][:-1], add_generation_prompt=True, return_tensors="pt")
        alone = network.generate(**prompt, max_new_tokens=5)[0, prompt["input_ids"].shape[1] :]
        assert pair == (words.decode(alone, skip_special_tokens=True), row["messages"][-1]["content"])


def test_without_a_metric_on_text_it_generates_nothing_and_by_default_it_stays_within_the_context():
    network, texts = model(), Texts()
    given = {"task": LanguageModel(tokenizer()), "data_collator": Chat(tokenizer())}
    make(network, **given, metrics={"texts": texts}).evaluate(ROWS[:1])
    assert 20 < len(texts.pairs[0][0]) < 128
    network.generate = None
    assert set(make(network, **given, metrics=["accuracy"]).evaluate(ROWS)) == {"loss", "accuracy", "perplexity"}


def test_arguments_for_generating_need_a_tokenizer():
    with pytest.raises(SettingError, match="tokenizer"):
        LanguageModel(num_beams=2)


# Around Transformers and PEFT


@pytest.mark.parametrize("folder", ["theirs", "theirs/checkpoint-10"])
def test_a_folder_of_transformers_trainer_is_for_restore_path(folder):
    for step in (9, 10):
        llama(seed=step).save_pretrained(f"theirs/checkpoint-{step}")
        Path(f"theirs/checkpoint-{step}/trainer_state.json").write_text("{}")
    before = sorted(Path("theirs").rglob("*"))
    with pytest.raises(CheckpointError, match=r"--restore_path '.*checkpoint-10'"):
        make(llama(), continue_path=folder)
    assert sorted(Path("theirs").rglob("*")) == before
    same(make(llama(), restore_path="theirs/checkpoint-10").model, llama(seed=10))


def test_the_report_of_an_adapter_names_its_base_and_rank(capsys):
    import peft
    import transformers

    model().save_pretrained("base")
    adapted = lora(transformers.AutoModelForCausalLM.from_pretrained("base"))
    trainer = fit(adapted, train_dataset=ROWS, data_collator=Chat(tokenizer()), save_frozen=False)
    trainer.save("export")
    for path in (trainer.output_path, "export"):
        capsys.readouterr()
        main(["report", str(path)])
        shown = capsys.readouterr().out
        assert "LORA of rank 2, for " in shown and "base" in shown and "inferred" not in shown
    main(["report", "--json", str(trainer.output_path)])
    versions = json.loads(capsys.readouterr().out)["provenance"][0]["versions"]
    assert (versions["transformers"], versions["peft"]) == (transformers.__version__, peft.__version__)
