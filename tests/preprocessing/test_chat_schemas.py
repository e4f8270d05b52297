"""Every field of a conversation record is used, is known metadata, or is rejected by name."""

import copy
import json

import pyarrow
import pyarrow.parquet
import pytest
import slmzoo
from reading_helpers import read_documents, write_file
from slmzoo import UsageError
from slmzoo.preprocessing.chat_dataset_builder import deserialize_document, render_document, serialize_document
from slmzoo.preprocessing.chat_schemas import parse_conversation
from slmzoo.preprocessing.chat_template import ChatTemplateEncoder, ensure_chat_template
from slmzoo.preprocessing.config import DataConfig
from slmzoo.preprocessing.token_cache import build_or_load_corpus
from slmzoo.preprocessing.tokenizer_training import TokenizerSpec, train_byte_bpe
from testing_utils import DOCUMENTS

TOKENIZER = ensure_chat_template(train_byte_bpe(DOCUMENTS[:20], 500, False))
TOOL_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n<tools>{{ tools | tojson }}</tools><|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role + '\\n' }}"
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<call>{{ call.function.name }}{{ call.function.arguments | tojson }}</call>"
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
QUESTION = {"role": "user", "content": "Asked"}
ANSWER = {"role": "assistant", "content": "Good"}
BAD_ANSWER = {"role": "assistant", "content": "Bad"}
CALL = {"name": "track", "arguments": '{"parcel": 7}'}
TOOLS = [{"type": "function", "function": {"name": "track", "description": "Finds <|im_end|> parcels"}}]


def encode_record(record, template=None):
    """Return the rendered text, the text of the tokens in the loss, and the count of end tokens."""
    tokenizer = copy.deepcopy(TOKENIZER)
    tokenizer.chat_template = template or tokenizer.chat_template
    chat_encoder = ChatTemplateEncoder(tokenizer)
    rendered = render_document(chat_encoder, deserialize_document(serialize_document(parse_conversation(record))))
    (chat,) = chat_encoder.encode([rendered])
    return rendered.text, tokenizer.decode(chat.ids[chat.is_target]), (chat.ids == chat_encoder.end).sum()


@pytest.mark.parametrize(
    "record",
    [
        *(
            {"messages": [QUESTION, BAD_ANSWER | flag, QUESTION, ANSWER]}
            for flag in ({"weight": 0}, {"weight": 0.0}, {"train": False}, {"loss": "false"}, {"masked": True})
        ),
        {"messages": [QUESTION | {"weight": 0}, ANSWER | {"weight": 1}]},
        {"prompt": "Asked", "chosen": "Good", "rejected": "Bad", "score_chosen": 8},
        {"chosen": [QUESTION, ANSWER], "rejected": [QUESTION, BAD_ANSWER]},
        {
            "prompt": "Asked",
            "chosen": [QUESTION, ANSWER],
            "rejected": [QUESTION, BAD_ANSWER],
            "messages": [QUESTION, ANSWER],
        },
        {
            "conversations": [QUESTION, ANSWER | {"content": "Earlier"}, QUESTION],
            "chosen": ANSWER,
            "rejected": BAD_ANSWER,
        },
        {"prompt": "Asked", "completion": "Good", "label": True},
    ],
)
def test_only_good_replies_are_in_loss(record):
    assert encode_record(record)[1] == "Good<|im_end|>"
    assert "Bad" not in parse_conversation(record).text


@pytest.mark.parametrize("flag", [{"label": False}, {"kto_tag": False}, {"weight": 0}, {"Label": "False"}])
def test_record_marked_as_bad_has_no_target(flag):
    assert encode_record({"prompt": "Asked", "completion": "Bad"} | flag)[1] == ""


@pytest.mark.parametrize(
    "record",
    [
        {"instruction": "Extract", "output": {"city": "Pokhara"}},
        {"instruction": "Extract", "output": [{"type": "LOC", "text": "Pokhara"}]},
        {"instruction": "Which city?", "context": "Pokhara", "output": "That one"},
        {"system_prompt": "You live in Pokhara.", "question": "Hi", "response": "Hi"},
        {"system": "You live in Pokhara.", "messages": [QUESTION, ANSWER]},
        {"instruction": "And now?", "output": "Here", "history": [["Where?", "Pokhara"]]},
        {"messages": [QUESTION, {"role": "assistant", "content": [{"type": "text", "value": "Pokhara"}]}]},
        {"messages": [QUESTION, {"role": "assistant", "content": None, "function_call": {"name": "Pokhara"}}]},
        {"messages": [QUESTION, ANSWER], "tools": json.dumps([{"name": "Pokhara"}])},
        {"messages": [QUESTION], "response": "Pokhara"},
    ],
)
def test_content_fields_reach_text_and_template(record, tmp_path):
    assert "Pokhara" in read_documents(write_file(tmp_path / "a.jsonl", json.dumps(record)))[0]
    assert "Pokhara" in encode_record(record)[0]


def test_history_precedes_prompt():
    record = {"instruction": "Third", "output": "Fourth", "history": [["First", "Second"]]}
    assert parse_conversation(record).text.split() == ["First", "Second", "Third", "Fourth"]


@pytest.mark.parametrize(
    ("record", "name"),
    [
        ({"messages": [QUESTION, ANSWER], "documents": ["A passage"]}, "documents"),
        ({"messages": [QUESTION, ANSWER], "text": "An article"}, "text"),
        ({"question": "Asked", "answer": "B", "choices": ["x", "y"]}, "choices"),
        ({"prompt": "Asked", "response": "Bad", "rating": 1}, "rating"),
        ({"prompt": "Asked", "response": "Bad", "label": 0}, "label"),
        ({"messages": [QUESTION, ANSWER | {"weight": 0.5}]}, "weight"),
        ({"messages": [QUESTION, ANSWER | {"thumbs": "down"}]}, "thumbs"),
    ],
)
def test_unused_field_is_rejected_until_ignored(record, name, tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), tmp_path / "a.parquet")
    for path in (write_file(tmp_path / "a.jsonl", json.dumps(record)), tmp_path / "a.parquet"):
        with pytest.raises(UsageError, match=f"(line|row) 1.*ignore={name}"):
            read_documents(path)
        assert read_documents(f"{path},ignore={name}")[0].startswith("Asked")


def test_image_part_is_rejected():
    with pytest.raises(UsageError, match="image_url"):
        parse_conversation({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": "a.png"}]}]})


@pytest.mark.parametrize(
    "call_message",
    [
        {"from": "function_call", "value": json.dumps(CALL)},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "type": "function", "function": CALL}]},
    ],
)
def test_tool_calls_are_in_loss(call_message):
    record = {"tools": TOOLS, "messages": [QUESTION, call_message, {"from": "observation", "value": "Sent"}, ANSWER]}
    text, target, end_count = encode_record(record, TOOL_TEMPLATE)
    assert target == '<call>track{"parcel": 7}</call><|im_end|>Good<|im_end|>'
    assert json.dumps(TOOLS) in text and "tool\nSent" in text and end_count == 5
    text, target, end_count = encode_record(record)
    assert "track" in target and "Sent" not in target and json.dumps(TOOLS) in text and end_count == 5


def test_reasoning_is_in_loss_or_rejected():
    record = {"messages": [QUESTION, ANSWER | {"thinking": "Because"}]}
    assert encode_record(record, TOOL_TEMPLATE)[1] == "<think>Because</think>Good<|im_end|>"
    with pytest.raises(UsageError, match="ignore=reasoning_content"):
        encode_record(record)


def test_message_that_template_drops_is_rejected():
    template = TOOL_TEMPLATE.replace("in messages", "in messages if message.role != 'system'")
    with pytest.raises(UsageError, match="leaves messages out.*system"):
        encode_record({"system": "Be brief.", "messages": [QUESTION, ANSWER]}, template)


def test_unknown_role_is_rejected():
    with pytest.raises(UsageError, match="doctor"):
        encode_record({"messages": [QUESTION, {"role": "Doctor", "content": "Rest."}]})


def test_survey_reports_preference_pairs():
    records = [{"prompt": text[:40], "chosen": text[40:], "rejected": "Bad"} for text in DOCUMENTS[:30]]
    assert "only 'chosen' is trained on" in slmzoo.data(slmzoo.Texts(records)).line()


def test_token_cache_distinguishes_roles_in_memory():
    targets = []
    for roles in (("user", "assistant"), ("assistant", "user")):
        record = {"messages": [{"role": roles[0], "content": "Asked"}, {"role": roles[1], "content": "Good"}]}
        corpus = build_or_load_corpus(
            [slmzoo.Texts([record])], DataConfig(held_out=0), TokenizerSpec("chat", pretrained=TOKENIZER)
        )
        targets.append(TOKENIZER.decode(corpus.tokens[corpus.is_target]))
    assert targets == ["Good<|im_end|>", "Asked<|im_end|>"]


def test_plain_conversation_keeps_stored_split_key():
    assert serialize_document(parse_conversation({"messages": [QUESTION, ANSWER]})) == json.dumps([QUESTION, ANSWER])
