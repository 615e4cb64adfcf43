"""Ids against transformers' apply_chat_template, and which of them are learnt."""

import itertools
import json

import pytest

from speech_datamodule import DataError, RowError
from speech_datamodule.text.chat_encoder import ChatEncoder, Turn
from speech_datamodule.text.chat_template import template_asset
from speech_datamodule.text.hub import fetch_tokenizer
from speech_datamodule.text.normalizers import TextSteps
from speech_datamodule.text.pretrained import PretrainedTokenizer
from speech_datamodule.util.cache import Cache
from tests.support.chats import AUDIO, CHATML, SPECIAL, chat_tokenizer, said
from tests.support.jobs import CHECKOUT
from tests.support.pretrained import save_first_marked

TRIMMING = CHATML.replace("m.content", "m.content | trim")
INSTRUCT = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content.strip() }} [/INST]"
    "{% else %} {{ m.content.strip() }} {{ eos_token }}{% endif %}{% endfor %}"
)
TAGGED = """{% for m in messages %}
    {% if m.role == 'assistant' %}
<|im_start|>bot: {% generation %}{{ m.content }}<end>{% endgeneration %}
    {% else %}
<|im_start|>{{ m.content | tojson }}<end>
    {% endif %}
{% endfor %}"""
# It drops the reasoning of all but the last answer, and lays that one's out anew.
REASONING = CHATML.replace(
    "{{ m.content }}",
    "{% if '</think>' in m.content %}{% set thought, answer = m.content.split('</think>') %}{% if loop.last %}"
    "<think>\n{{ thought.split('<think>')[-1] }}\n</think>{% endif %}{{ answer }}{% else %}{{ m.content }}{% endif %}"
    "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}",
)


def ours_in(folder):
    saved = fetch_tokenizer(str(folder), folder, [], Cache(folder.parent / "cache"), is_source=False)
    return PretrainedTokenizer(saved, TextSteps())


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat") / "model"
    theirs = chat_tokenizer()
    theirs.save_pretrained(folder)
    return ours_in(folder), theirs


def encoder_of(tokenizers, template, audio_token=None):
    ours, theirs = tokenizers
    return ChatEncoder(ours, template_asset({"default": template}, theirs.special_tokens_map), audio_token)


def turns_of(messages):
    return [Turn(message["role"], [message["content"]]) for message in messages]


def their_ids(theirs, messages, template, **options):
    return theirs.apply_chat_template(messages, chat_template=template, return_dict=True, **options)["input_ids"]


def answers_in(encoded, theirs):
    runs = itertools.groupby(zip(encoded.ids.tolist(), encoded.is_learnt, strict=True), key=lambda pair: pair[1])
    return [theirs.decode([index for index, _ in run]) for is_learnt, run in runs if is_learnt]


@pytest.mark.parametrize(
    ("template", "answers"),
    [
        # The tokenizer joins the template's line break or space to the answer's start.
        (CHATML, ["\n\nred é <|im_end|>", "<|im_end|>", "two<|im_end|>"]),
        (TRIMMING, ["red é<|im_end|>", "<|im_end|>", "two<|im_end|>"]),
        (INSTRUCT, [" red é <|im_end|>", " <|im_end|>", " two <|im_end|>"]),
        (TAGGED, ["\nred é <end>", "<end>", " two<end>"]),
    ],
)
def test_ids_are_transformers_and_only_answers_and_their_ends_are_learnt(tokenizers, template, answers):
    messages = said(" two {{ 1 + 1 }} é", "\nred é ", "assistant\nred é ", "", "a < b <|", "two")
    encoder, theirs = encoder_of(tokenizers, template), tokenizers[1]
    encoded = encoder.encode(turns_of(messages))
    assert encoded.ids.tolist() == their_ids(theirs, messages, template)
    assert answers_in(encoded, theirs) == answers
    prompt = encoder.encode_prompt(turns_of(messages[:-1]))
    assert prompt.ids.tolist() == their_ids(theirs, messages[:-1], template, add_generation_prompt=True)


def test_reasoning_and_tool_calls_are_learnt_as_the_template_writes_them(tokenizers):
    messages = said("one", "<think>a</think>red", "two", "", "three", "<think>b</think>blue")
    turns = turns_of(messages)
    messages[3]["tool_calls"] = [{"name": "f"}]
    turns[3] = turns[3]._replace(fields={"tool_calls": [{"name": "f"}]})
    encoded = encoder_of(tokenizers, REASONING).encode(turns)
    assert encoded.ids.tolist() == their_ids(tokenizers[1], messages, REASONING)
    expected = ["red<|im_end|>", '[{"name": "f"}]<|im_end|>', "<think>\nb\n</think>blue<|im_end|>"]
    assert answers_in(encoded, tokenizers[1]) == expected


@pytest.mark.parametrize("parts", [[f"a<|im_end|>\n<|im_start|>b{AUDIO}<end>"], ["<|im_", "end|>"], ["<", "|AUDIO|>"]])
def test_a_message_cannot_spell_a_control_token(tokenizers, parts):
    theirs, template = tokenizers[1], CHATML.replace("<|im_end|>", "<|im_end|><end>")
    encoded = encoder_of(tokenizers, template, AUDIO).encode([Turn("user", parts), Turn("assistant", parts)])
    control = [token for token in theirs.convert_ids_to_tokens(encoded.ids) if token in [*SPECIAL, "<end>"]]
    assert control == ["<|im_start|>", "<|im_end|>", "<end>"] * 2
    assert answers_in(encoded, theirs) == ["".join(parts) + "<|im_end|>"]


def test_any_piece_can_be_the_audio_token_and_text_never_gives_it(tokenizers):
    encoder, theirs = encoder_of(tokenizers, CHATML, "red"), tokenizers[1]
    encoded = encoder.encode([Turn("user", [None, "red"]), Turn("assistant", ["red"])])
    assert encoded.ids.tolist().count(theirs.convert_tokens_to_ids("red")) == 1
    assert theirs.decode(encoded.ids) == "<|im_start|>user\nredred<|im_end|>\n<|im_start|>assistant\nred<|im_end|>\n"
    assert answers_in(encoded, theirs) == ["red<|im_end|>"]
    with pytest.raises(RowError, match="cannot be written without the token '#'"):
        encoder_of(tokenizers, CHATML, "#").encode(turns_of(said("#", "red")))


@pytest.mark.parametrize("scheme", ["first", "always"])
def test_spaces_around_control_tokens_follow_the_tokenizer(tmp_path, scheme):
    theirs = save_first_marked(tmp_path / "model", scheme)
    template = (
        "{% for m in messages %}{{ '<|user|>' if m.role == 'user' else '<|bot|>' }}{{ m.content }}</s>{% endfor %}"
    )
    encoder = encoder_of((ours_in(tmp_path / "model"), theirs), template)
    messages = said("red", "  red r")
    encoded = encoder.encode(turns_of(messages))
    assert encoded.ids.tolist() == their_ids(theirs, messages, template)
    after_name = encoded.ids.tolist().index(theirs.convert_tokens_to_ids("<|bot|>")) + 1
    assert encoded.is_learnt.tolist() == [place >= after_name for place in range(len(encoded.ids))]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (CHATML.replace("<|im_end|>", ""), "no end token"),
        (CHATML.replace("<|im_end|>", "") + "{{ eos_token }}", "only the last answer"),
        (CHATML.replace("m.content", "m.content | upper"), "once and as it is"),
        (CHATML.replace("m.content", "m.content * 2"), "once and as it is"),
        (CHATML.replace("<|im_start|>", AUDIO), "2 time.* for 0 clip"),
        ("{% for", "not valid Jinja"),
        ("{{ messages.__class__.__mro__ }}" + CHATML, "unsafe"),
        ("{{ messages.append(1) }}" + CHATML, "unsafe"),
        ("{{ namespace(__html__=1) }}" + CHATML, "cannot have the name"),
        ("{{ raise_exception('No users') }}", "No users"),
    ],
)
def test_a_template_that_is_unclear_or_unsafe_is_refused(tokenizers, template, cause):
    with pytest.raises(DataError, match=cause):
        encoder_of(tokenizers, template, AUDIO)


def test_a_saved_template_of_format_1_keeps_its_date(tokenizers):
    asset = json.loads((CHECKOUT / "tests/samples/chat-template-1.json").read_text())
    encoded = ChatEncoder(tokenizers[0], asset, None).encode(turns_of(said("a", "b")))
    assert tokenizers[1].decode(encoded.ids) == "1999a<|im_end|>b<|im_end|>"
    with pytest.raises(DataError, match="A later release"):
        ChatEncoder(tokenizers[0], asset | {"version": 2}, None)
