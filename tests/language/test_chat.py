"""`axloom chat`, with its lines from a pipe or typed."""

import io
import re

import numpy as np
import pytest
from tiny_generators import exported, with_documents

import axloom
from axloom.cli.chat import harmless
from axloom.cli.main import main
from axloom.language.steps import Sequences


@pytest.fixture
def chat(monkeypatch, capsys):
    def run(lines, *flags, path=None, is_typed=False, code=0):
        path, keys = path or exported("decoder")[1], io.StringIO(lines)
        keys.isatty = lambda: is_typed
        monkeypatch.setattr("sys.stdin", keys)
        capsys.readouterr()
        assert main(["chat", str(path), "--max-new-tokens", "6", *flags]) == code
        return capsys.readouterr()

    return run


def replies(lines, messages=(), **given):
    model, messages, printed = axloom.load(exported("decoder")[1]), list(messages), ""
    for line in lines:
        messages.append({"role": "user", "content": line})
        reply = model.generate(messages, **{"max_new_tokens": 6} | given)
        messages.append({"role": "assistant", "content": reply})
        printed += harmless(reply) + "\n"
    return printed


def test_each_line_is_a_turn(chat):
    out, err = chat("A cat\n\nRain\n", "--system", "Hills")
    assert out == replies(["A cat", "Rain"], [{"role": "system", "content": "Hills"}])
    assert "cut by --max-new-tokens 6" in err


def test_a_flag_for_sampling_turns_it_on(chat):
    sampled = replies(["A"], do_sample=True, top_p=0.99, seed=3)
    assert chat("A", "--top-p", "0.99", "--seed", "3").out == sampled != replies(["A"])
    assert chat("A", "--temperature", "0").out == replies(["A"])
    assert "top_p is 2.0" in chat("", "--top-p", "2", code=2).err


def test_the_model_cannot_control_the_terminal(chat):
    assert harmless("a\x1b]0;b\x07\x9b2J\r\té\n") == "a\\x1b]0;b\\x07\\x9b2J\\x0d\té\n"
    out = chat("A", "--temperature", "50", "--seed", "0", "--top-k", "0", "--max-new-tokens", "99")
    assert "\\x" in out.out and not re.search("[\x00-\x08\x0b-\x1f\x7f-\x9f]", out.out)


def test_an_interrupt_stops_only_the_reply(chat, monkeypatch):
    calls, extend = iter(range(99)), Sequences.extend

    def interrupted(self, ids, *args):
        is_chat = ids[0, 0] == 1  # The command warms up on plain text, which has no start token.
        if is_chat and next(calls) == 0:
            raise KeyboardInterrupt
        return extend(self, ids, *args)

    earlier = [{"role": "user", "content": "A"}, {"role": "assistant", "content": ""}]
    expected = "\n" + replies(["cat"], earlier)
    monkeypatch.setattr(Sequences, "extend", interrupted)
    out, err = chat("A\ncat\n", is_typed=True)
    assert out == expected and "the reply was stopped" in err


def test_a_full_context_is_announced(chat):
    assert re.search(r"oldest \d+ messages are forgotten", chat("A cat\n" * 9).err)
    assert "by the end of the context" in chat("A", "--max-new-tokens", "999").err
    long = "z" * 200 + "\nA\n"
    assert "the context holds 160" in chat(long, code=1).err
    out, err = chat(long, is_typed=True)
    assert out == replies(["A"]) and "the context holds 160" in err


def test_without_a_template_each_line_is_continued(chat, tmp_path):
    path = with_documents("decoder", tmp_path / "plain", chat_template=None)
    out, err = chat("Rain\nRain\n", path=path)
    assert out == (harmless(axloom.load(path).generate("Rain", max_new_tokens=6)) + "\n") * 2
    assert "no chat template" in err
    assert "--system" in chat("", "--system", "x", path=path, code=2).err


def test_a_file_that_cannot_chat_says_why(chat, tmp_path):
    bare = with_documents("decoder", tmp_path / "bare", tokenizer=None)
    axloom.export(lambda x: -x, np.ones(2), path=tmp_path / "other")
    assert "has no tokenizer" in chat("", path=bare, code=1).err
    assert "--generate" in chat("", path=tmp_path / "other", code=1).err
    assert "missing" in chat("", path=tmp_path / "missing", code=1).err


@pytest.mark.slow
def test_an_encoder_decoder_chats_if_it_takes_text(chat):
    path = exported("translator")[1]
    expected = axloom.load(path).generate([{"role": "user", "content": "A"}], max_new_tokens=6)
    assert chat("A", path=path).out == harmless(expected) + "\n"
    assert "takes input_features" in chat("", path=exported("transcriber")[1], code=1).err
