"""A file's tokenizer and chat template, against Hugging Face's."""

import dataclasses
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers
from tiny_tokenizers import KINDS, SENTENCES, tiny_tokenizer

from axloom.errors import ArgumentError, ExportError, LimitError, ModelFileError
from axloom.frontend.torch.language.text import documents_for, documents_of
from axloom.language import sandbox
from axloom.language.text import Text

TEXTS = [*SENTENCES, "", " a", "naïve 猫 🙂🙂 <|end|> x", "a ' b n ' t . ."]
CHAT = [
    {"role": "system", "content": "Be brief. {{ 7 * 7 }} {% raw %}"},
    {"role": "user", "content": " the <|end|> 猫 <b>"},
    {"role": "assistant", "content": "a", "reasoning": "hm", "tool_calls": None},
    {"role": "user", "content": "<s>"},
]


def text_with(template):
    return Text(documents_of(tiny_tokenizer(chat_template=template)))


@pytest.mark.parametrize("kind", KINDS)
def test_text_is_encoded_and_decoded_as_by_hugging_face(kind):
    tokenizer = tiny_tokenizer(kind)
    tokenizer(TEXTS, truncation=True, max_length=4, padding="max_length")
    text = Text(documents_of(tokenizer))
    for each in TEXTS:
        ids = tokenizer(each).input_ids
        assert text.encode(each) == ids
        assert text.encode(each, False) == tokenizer(each, add_special_tokens=False).input_ids
        for skips in (True, False):
            stream = text.stream(skips)
            pieces = [*(stream.add([token]) for token in ids), stream.end()]
            expected = tokenizer.decode(ids, skip_special_tokens=skips)
            assert "".join(pieces) == text.decode(ids, skips) == expected
    assert (text.token_id("pad_token"), text.token_id("mask_token")) == (0, None)


@pytest.mark.parametrize("kind", ["bytes", "words"])
def test_a_stream_of_any_tokens_joins_to_their_text(kind):
    tokenizer, draw = tiny_tokenizer(kind), random.Random(0)
    text = Text(documents_of(tokenizer))
    for _ in range(200):
        ids, stream = draw.choices(range(len(tokenizer)), k=20), text.stream()
        pieces = [*(stream.add([token]) for token in ids), stream.end()]
        assert "".join(pieces) == tokenizer.decode(ids, skip_special_tokens=True)


def test_a_stream_gives_text_at_once_and_can_continue_a_prompt():
    text = Text(documents_of(tiny_tokenizer("pieces")))
    stream = text.stream(after=text.encode("on"))
    assert [stream.add([token]) for token in text.encode("a猫", False)] == [" a", "", "", "猫"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sanitizes", [False, True])
def test_a_chat_is_encoded_as_by_hugging_face(kind, sanitizes):
    tokenizer = tiny_tokenizer(kind, sanitize_control_tokens=sanitizes)
    text = Text(documents_of(tokenizer))
    expected = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(text.encode_chat, [CHAT] * 8)) == [expected] * 8
    assert "{{ 7 * 7 }}" in text.render(CHAT)


def test_a_template_has_what_hugging_face_gives_it():
    template = """
    {% macro line(m, end='.') %}[{{ m.role|upper }}{{ end }}{{ caller() if caller }}]{% endmacro %}
    {% set ns = namespace(seen='', n=0) %}
    {% for m in messages[::-1] if m.role != 'tool' %}
        {% if loop.index0 % 2 == 1 and loop.revindex > 9 %}{% break %}{% endif %}
        {% set ns.seen = ns.seen ~ m.content.replace('a', 'bb').split('<')[0] | trim + '|' * 2 %}
        {% generation %}{{ line(m) }}{{ m | tojson(indent=2) }}{% endgeneration %}
        {% call line(m, end='!') %}{{ loop.last }} {{ loop.length }}{% endcall %}
        {% for key, value in m | items %}{{ '%s=%3s' % (key, value) }}{% else %}none{% endfor %}
        {{ '{}: {:>4}'.format(m.thinking, 2 ** 3) }} {{ loop.previtem is defined }}
    {% endfor %}
    {% set block | indent(2) %}a\nb{% endset %}{% filter upper %}{{ block }}{% endfilter %}
    {{ messages | map(attribute='role') | map('title') | unique | join(', ') }}
    {{ ', '.join(dict(a=1, b=2)) }} {{ dict.fromkeys('ab') }} {{ range(3) | sum }} {{ missing }}
    {{ ns.seen }} {{ eos_token }} {{ tools }} {{ documents }} {{ strftime_now('%Y') | length }}
    """
    expected = tiny_tokenizer(chat_template=template).apply_chat_template(
        CHAT, add_generation_prompt=True, tokenize=False, tools=[{"name": "f"}]
    )
    assert text_with(template).render(CHAT, tools=[{"name": "f"}]) == expected


@pytest.mark.parametrize("tools", [None, [{"name": "f"}]])
def test_tools_choose_the_template_that_is_for_them(tools):
    templates = {
        "default": "\n{{ messages[0].role }}\n  ",
        "tool_use": "  {% macro f(t) %}{{ t.name }}{% endmacro %}\n{{ f(tools[0]) }}\n\n",
    }
    tokenizer = tiny_tokenizer(chat_template=templates)
    expected = tokenizer.apply_chat_template(CHAT, tokenize=False, tools=tools)
    assert text_with(templates).render(CHAT, tools=tools) == expected


def test_a_long_chat_is_within_the_limits():
    message = dataclasses.make_dataclass("Message", ["role", "content"])("user", "word " * 1000)
    template = (
        "{% set ns = namespace(all='') %}{% for m in messages %}"
        "{% set ns.all = ns.all + m.role + ':' + m.content %}{% endfor %}{{ ns.all }}"
    )
    assert len(text_with(template).render([message] * 300)) == 300 * 5005


_DOUBLING = (
    "{%% set n = namespace(x=%s) %%}{%% for _ in range(99) %%}{%% set n.x = %s %%}{%% endfor %%}"
)


@pytest.mark.parametrize(
    "template",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}",
        "{% for a in range(99999) %}" + "x" * 9999 + "{% endfor %}",
        "{{ 'a' * 10 ** 9 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'a' | center(1000000000) }}",
        "{{ ['a'] | map('center', 1000000000) | list }}",
        "{{ 'a'.ljust(1000000000) }}",
        "{{ '%1000000000d' % 1 }}",
        "{{ '{:{}}'.format(1, 1000000000) }}",
        "{{ ('a' * 30000).replace('a', 'b' * 30000) }}",
        "{{ range(30000) | join('b' * 30000) }}",
        "{{ ('a' * 10 ** 7).strip('b' * 10 ** 7 + 'a') }}",
        "{{ ('a' * 10 ** 7).rfind('ab' + 'a' * 10 ** 6) }}",
        "{{ ('%c' % 233 * 10 ** 5).encode('punycode') }}",
        "{{ ([0] * 10 ** 5) | select('in', [1] * 10 ** 5) | list }}",
        "{{ (['a'] * 10 ** 5) | map(attribute='0.' * 10 ** 5 + '0') | list }}",
        "{{ range(0, 10 ** 5 * (2 ** 61 - 1), 2 ** 61 - 1) | unique | list }}",
        _DOUBLING % ("'a'", "n.x ~ n.x"),
        _DOUBLING % ("'a'", "n.x + n.x"),
        _DOUBLING % ("'a' * 999", "[n.x, n.x]"),
        _DOUBLING % ("3", "n.x * n.x"),
    ],
    ids=lambda template: template[:70],
)
def test_a_template_cannot_run_or_grow_without_end(template, monkeypatch):
    monkeypatch.setattr(sandbox, "_MOST_SECONDS", 0.1)
    with pytest.raises(LimitError, match="the chat template"):
        text_with(template).render(CHAT)


@pytest.mark.parametrize(
    ("template", "error", "words"),
    [
        ("{{ raise_exception('Roles must alternate') }}", ArgumentError, "Roles must alternate"),
        ("{{ messages[0].absent + 'a' }}", ArgumentError, "fails on these messages.*absent"),
        ("{% if %}", ModelFileError, "not valid"),
        ("{{ messages.__class__.__mro__ }}", ModelFileError, "not safe"),
        ("{{ messages.append(1) }}", ModelFileError, "not safe"),
        ("{{ namespace(__html__=1) }}", ModelFileError, "not safe"),
        (None, ArgumentError, "no chat template"),
    ],
)
def test_a_template_that_fails_says_why(template, error, words):
    with pytest.raises(error, match=words):
        text_with(template).encode_chat(CHAT)


def test_bad_input_is_named():
    text = Text(documents_of(tiny_tokenizer()))
    for messages in ([], "hello", ["hello"], [{"content": "a"}], [{"role": "user"}]):
        with pytest.raises(ArgumentError, match="message"):
            text.encode_chat(messages)
    with pytest.raises(ArgumentError, match="not <module"):
        text.encode_chat([{"role": "user", "content": sys}])
    for given, words in [(b"a", "is a string"), ("\ud800", "not valid Unicode")]:
        with pytest.raises(ArgumentError, match=words):
            text.encode(given)


def test_what_is_missing_or_damaged_is_named(monkeypatch):
    documents = documents_of(tiny_tokenizer())
    with pytest.raises(ArgumentError, match="has no tokenizer"):
        Text({}).encode_chat(CHAT)
    for name in ("tokenizer", "tokenizer_settings"):
        with pytest.raises(ModelFileError, match="the file's tokenizer"):
            Text(documents | {name: "{}"}).encode("a")
    with pytest.raises(ExportError, match="ByT5Tokenizer"):
        documents_of(transformers.ByT5Tokenizer())
    for library in ("jinja2", "tokenizers"):
        with monkeypatch.context() as patch, pytest.raises(ImportError, match=r"axloom\[text\]"):
            patch.setitem(sys.modules, library, None)
            Text(documents).encode_chat(CHAT)
    monkeypatch.setattr("tokenizers.__version__", "1.0.1")
    with pytest.raises(ImportError, match=r"tokenizers<1.*axloom\[text\]"):
        Text(documents).encode("a")


def test_the_tokenizer_is_found_beside_the_model(tmp_path):
    config = transformers.LlamaConfig(
        vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1
    )
    model = transformers.LlamaModel(config)
    assert documents_for(model) == {}
    model.save_pretrained(tmp_path)
    model = transformers.LlamaModel.from_pretrained(tmp_path)
    assert documents_for(model) == {}
    (tokenizer := tiny_tokenizer()).save_pretrained(tmp_path)
    assert Text(documents_for(model)).encode(TEXTS[0]) == tokenizer(TEXTS[0]).input_ids
