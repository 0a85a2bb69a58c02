"""`generate`, `stream` and a call of a loaded language model, against the eager model."""

import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers as hf
from tiny_generators import CONTEXT, VOCABULARY, exported, with_documents
from tiny_tokenizers import tiny_tokenizer

import axloom
from axloom import costs
from axloom.errors import ArgumentError, LimitError, ModelFileError
from axloom.frontend.torch.language.text import documents_of
from axloom.language.steps import Sequences

IDS = torch.tensor([[0, 0, 17, 40, 9], [33, 8, 210, 8, 77], [0, 5, 6, 7, 8]])
ROW = IDS[1:2]
HELLO = [{"role": "user", "content": "A cat"}]


@pytest.fixture(scope="module")
def eager():
    return exported("decoder")[0]


@pytest.fixture(scope="module")
def model():
    return axloom.load(exported("decoder")[1])


@pytest.fixture
def fed(monkeypatch):
    """How many tokens each step was given."""
    counts, extend = [], Sequences.extend

    def counted(self, ids, *args, **kwargs):
        counts.append(ids.shape[1])
        return extend(self, ids, *args, **kwargs)

    monkeypatch.setattr(Sequences, "extend", counted)
    return counts


def assert_same(model, eager, *args, **given):
    actual = model.generate(*args, **given)
    np.testing.assert_array_equal(actual, eager.generate(*args, **given).numpy(), strict=True)
    return actual


@pytest.mark.parametrize(
    "given",
    [
        {"max_new_tokens": 90},
        {"max_length": 9, "attention_mask": torch.ones_like(IDS)},
        {"max_new_tokens": 30, "repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"max_new_tokens": 30, "eos_token_id": list(range(100, 140))},
        {"max_new_tokens": 30, "eos_token_id": list(range(100, 140)), "min_new_tokens": 12},
        {"max_new_tokens": 9, "forced_eos_token_id": 3, "suppress_tokens": list(range(9, 99))},
        {"max_new_tokens": 9, "do_sample": True, "top_k": 1, "num_return_sequences": 2},
        {"max_new_tokens": 9, "eos_token_id": None, "pad_token_id": None},
        {"max_new_tokens": 9, "max_time": 0.0},
        {"generation_config": hf.GenerationConfig(max_new_tokens=7, repetition_penalty=2.0)},
    ],
    ids=lambda given: ",".join(given),
)
def test_the_result_is_eagers(model, eager, given):
    assert_same(model, eager, IDS, **given)


def test_a_length_that_the_caller_did_not_choose_is_announced(model, eager):
    with pytest.warns(UserWarning, match="cut at 20 tokens") as caught:
        actual = model.generate(ROW)
    assert caught[0].filename == __file__
    np.testing.assert_array_equal(actual, eager.generate(ROW, max_new_tokens=20))


def test_ids_come_in_any_form_and_are_left_alone(model):
    expected, array = model.generate(ROW, max_new_tokens=3), ROW.numpy().copy()
    for ids in (array, array.astype(np.uint8), array.tolist(), array[0].tolist(), ROW.int()):
        np.testing.assert_array_equal(model.generate(input_ids=ids, max_new_tokens=3), expected)
    np.testing.assert_array_equal(array, ROW)


def test_settings_may_be_arrays_and_their_scalars(model):
    given = {"max_new_tokens": 4, "num_beams": 1, "suppress_tokens": [7, 8], "temperature": 0}
    expected = model.generate(ROW, **given)
    for convert in (np.int64, torch.tensor):
        actual = model.generate(ROW, **{name: convert(value) for name, value in given.items()})
        np.testing.assert_array_equal(actual, expected)


def test_a_seed_repeats_a_sample(model):
    first, again, other, unseeded = (
        model.generate(IDS, max_new_tokens=9, do_sample=True, seed=seed).tolist()
        for seed in (1, 1, 2, None)
    )
    assert first == again and other != first != unseeded


@torch.no_grad()
def test_a_call_gives_the_logits_of_rows_without_their_padding(model, eager):
    logits = model(IDS, attention_mask=IDS != 0).logits
    for row, actual in zip(IDS, logits):
        expected = eager(row[row != 0][None]).logits[0]
        np.testing.assert_allclose(actual[row != 0], expected, atol=1e-4)


def test_texts_give_the_new_text(model, eager):
    tokenizer, texts = tiny_tokenizer(padding_side="left"), ["The cat sat on", "Rain"]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    given = {"max_new_tokens": 25, "eos_token_id": list(range(100, 120))}
    new = assert_same(model, eager, **batch, **given)[:, batch.input_ids.shape[1] :]
    expected = tokenizer.batch_decode(new, skip_special_tokens=True)
    assert model.generate(texts, **given) == model.decode(new) == expected
    assert model.generate(texts[1], **given) == model.decode(new[1]) == expected[1]
    assert "".join(model.stream(texts[0], **given)) == expected[0]
    assert list(map("".join, zip(*model.stream(texts, **given)))) == expected


def test_a_text_goes_on_from_characters_of_several_tokens(tmp_path):
    tokenizer = tiny_tokenizer("pieces")
    model = axloom.load(with_documents("decoder", tmp_path / "m", **documents_of(tokenizer)))
    others = {*range(VOCABULARY)} - {tokenizer.convert_tokens_to_ids("<0x21>")}
    assert model.generate("猫猫猫", max_new_tokens=2, suppress_tokens=others) == "!!"


def test_messages_give_the_reply(model, eager):
    tokenizer = tiny_tokenizer()
    ids = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_tensors="pt")
    new = eager.generate(**ids, max_new_tokens=12)[0, -12:]
    expected = tokenizer.decode(new, skip_special_tokens=True)
    assert model.generate(HELLO, max_new_tokens=12) == expected
    assert model.generate([HELLO, HELLO * 2], max_new_tokens=12)[0] == expected


def test_a_stop_string_ends_a_row_where_it_does_in_eager(model, eager):
    tokenizer, given = tiny_tokenizer(), {"max_new_tokens": 40, "suppress_tokens": range(100, 262)}
    whole = model.generate(IDS, **given)
    stops = [tokenizer.decode(whole[0, 12:15])[1:], tokenizer.decode(whole[1, 4:7])[:-1]]
    stopped = assert_same(model, eager, IDS, stop_strings=stops, tokenizer=tokenizer, **given)
    assert not stopped[0, 15:].any() and not stopped[1, 7:].any()


def test_tokens_stream_to_an_iterator_and_to_a_streamer(model):
    expected = model.generate(IDS, max_new_tokens=6)
    columns = list(model.stream(IDS, max_new_tokens=6))
    np.testing.assert_array_equal(np.stack(columns, 1), expected[:, 5:])
    streamer = hf.TextIteratorStreamer(tokenizer := tiny_tokenizer(), timeout=5)
    model.generate(ROW, max_new_tokens=6, streamer=streamer)
    assert "".join(streamer) == tokenizer.decode(expected[1])
    with pytest.raises(ArgumentError):
        model.generate(ROW, num_beams=2, streamer=streamer)
    assert "".join(streamer) == ""


def test_a_prompt_that_goes_on_from_a_reply_feeds_only_what_is_new(model, eager, fed):
    first = model.generate(ROW, max_new_tokens=6)
    for kept, count in [(11, 3), (8, 2)]:
        model.generate(ROW, max_new_tokens=6)
        fed.clear()
        longer = torch.tensor([[*first[0, :kept], 44, 45]])
        assert_same(model, eager, longer, max_new_tokens=5)
        assert fed[0] == count


def test_a_repeated_prompt_is_fed_again(model, fed):
    for new in (1, 1, 4, 4):
        fed.clear()
        model.generate(ROW, max_new_tokens=new)[:] = 0
        assert fed[0] == 5


def test_a_chat_feeds_only_its_new_turn(model, fed):
    reply = {"role": "assistant", "content": model.generate(HELLO, max_new_tokens=4)}
    messages, first = [*HELLO, reply, *HELLO], fed[0]
    fed.clear()
    actual = model.generate(messages, max_new_tokens=8)
    assert fed[0] <= len(model._text.encode_chat(messages)) - first
    assert actual == axloom.load(exported("decoder")[1]).generate(messages, max_new_tokens=8)


def test_a_state_that_cannot_go_back_starts_again(model, eager, fed, monkeypatch):
    monkeypatch.setattr(Sequences, "crop", lambda self, length: False)
    longer = torch.tensor([[*model.generate(ROW, max_new_tokens=6)[0, :8], 44]])
    assert_same(model, eager, longer, max_new_tokens=1)
    assert fed[-1] == 9


def test_a_stream_that_is_left_keeps_its_prefix(model, eager, fed):
    stream = model.stream(ROW, max_new_tokens=30)
    longer = torch.tensor([[*ROW[0], *next(stream), *next(stream), 44]])
    stream.close()
    assert_same(model, eager, longer, max_new_tokens=1)
    assert fed == [5, 1, 2]


def test_an_interrupt_in_a_step_leaves_the_model_usable(model, eager, monkeypatch):
    longer, extend = torch.tensor(model.generate(ROW, max_new_tokens=3)), Sequences.extend

    def interrupted(self, ids, *args):
        extend(self, ids + 1, *args)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Sequences, "extend", interrupted)
        model.generate(longer, max_new_tokens=3)
    assert_same(model, eager, torch.hstack([longer, ROW]), max_new_tokens=8)


def test_threads_hold_conversations_at_once(model):
    def converse(number):
        ids = [[7, 8, 9 + number % 3]]
        for _ in range(5):
            ids = [[*model.generate(ids, max_new_tokens=8)[0].tolist(), 20 + number]]
        return ids

    expected = list(map(converse, range(12)))
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(converse, range(12))) == expected
    assert len(model._conversations._idle) <= costs.KEPT_CONVERSATIONS


def test_the_context_can_be_filled_but_not_passed(model, eager, fed):
    ids = torch.arange(3, CONTEXT)[None]
    with pytest.raises(ArgumentError, match=r"context of 160 tokens.*max_new_tokens=4 or fewer"):
        model.generate(ids, max_new_tokens=5, min_new_tokens=5)
    assert not fed
    with pytest.raises(ArgumentError, match="context of 160 tokens"):
        model.generate(ids, max_new_tokens=5)
    last = assert_same(model, eager, ids, max_new_tokens=4)[0, -1]
    assert model.generate(ids, max_new_tokens=10**9, eos_token_id=last)[0, -1] == last


@pytest.mark.parametrize(
    ("prompt", "given", "message"),
    [
        ([[5] * (CONTEXT + 1)], {}, "161 tokens, and the context holds 160"),
        ([[5, VOCABULARY]], {}, "token 320, which is outside the vocabulary"),
        ([[-1, 5]], {}, "token -1, which is outside"),
        (np.array([[2**64 - 1]], np.uint64), {}, "outside the vocabulary"),
        (np.ones((1, 2)), {}, "float64, but token ids are integers"),
        (np.ones(2, int), {}, r"shape \(2,\), but must be \[batch, length\]"),
        ([[1, 2], [3]], {}, "differ in length"),
        ({"input_ids": [[1]]}, {}, r"\*\*tokenizer"),
        (5, {}, "input_ids is a int"),
        (None, {}, "prompt is missing"),
        ([[5]], {"input_ids": [[5]]}, "given twice"),
        *((empty, {}, "is empty") for empty in ([], [[]], "", ["a", ""], [HELLO, []], [[0, 0]])),
        (["a", 5], {}, "not text"),
        ("a", {"attention_mask": [[1]]}, "not with text"),
        ([[5, 6]], {"attention_mask": [[1]]}, r"attention_mask has shape \(1, 1\)"),
        ([[5, 6]], {"attention_mask": [[2, 1]]}, "only 0 and 1"),
        ([[5, 6]], {"attention_mask": [[0, 0]]}, "is all 0"),
        ([[5, 6]], {"max_length": 2}, "max_length is 2"),
        ([[5]], {"num_beams": 4}, "num_beams is 4, which axloom does not support"),
        ([[5]], {"return_dict_in_generate": True}, "return_dict_in_generate"),
        ([[5]], {"language": "en"}, "'language'"),
        ([[5]], {"max_tokens": 4}, "'max_tokens'; did you mean max_new_tokens"),
        ([[5]], {"stream": True}, "model.stream"),
        ([[5]], {"streamer": print}, "put and end"),
        ([[5]], {"max_new_tokens": 0}, "max_new_tokens is 0, but must be an integer of 1 or more"),
        ([[5]], {"max_new_tokens": 2.0}, "must be an integer"),
        ([[5]], {"do_sample": "no"}, "True or False"),
        ([[5]], {"do_sample": True, "temperature": 0}, "do_sample=False"),
        ([[5]], {"do_sample": True, "top_p": float("nan")}, "top_p is nan"),
        ([[5]], {"top_k": -5}, "top_k is -5"),
        ([[5]], {"temperature": np.ones(2)}, "temperature is"),
        (HELLO, {"chat_template_kwargs": {"messages": []}}, "cannot set 'messages'"),
        (HELLO, {"chat_template_kwargs": {"continue_final_message": True}}, "cannot set 'cont"),
        ([[5]], {"num_return_sequences": 2}, "needs do_sample"),
        ([[5]], {"eos_token_id": [2, 999]}, "eos_token_id holds the token 999"),
        ([[5]], {"bad_words_ids": [5]}, "list of lists"),
        ([[5]], {"stop_strings": [""]}, "not empty"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_bad_input_is_named(model, prompt, given, message):
    for method in (model.generate, model.stream)[: 1 if "streamer" in given else 2]:
        with pytest.raises(ArgumentError, match=message):
            method(prompt, **given)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"temperature": 0.7}, "temperature has no effect without do_sample"),
        ({"length_penalty": 2.0}, "length_penalty has no effect"),
        ({"max_length": 50}, "max_length has no effect beside max_new_tokens"),
        ({"min_new_tokens": 3}, "min_new_tokens has no effect beyond"),
        ({"attention_mask": [[1, 1, 1, 1, 0]]}, "Pad on the left"),
    ],
)
def test_what_cannot_be_meant_gets_a_warning(model, given, message):
    with pytest.warns(UserWarning, match=message) as caught:
        model.generate(ROW, max_new_tokens=2, **given)
    assert caught[0].filename == __file__


def test_the_config_gives_defaults_that_a_call_may_override(eager, tmp_path):
    config = {"max_new_tokens": 9, "repetition_penalty": 3.0, "eos_token_id": 50256}
    document = json.dumps({**config, "num_beams": 4, "length_penalty": 2.0, "pad_token_id": -1})
    model = axloom.load(with_documents("decoder", tmp_path / "m", generation=document))
    with pytest.raises(ArgumentError, match=r"num_beams is 4 in the generation config.*beams=1"):
        model.generate(ROW)
    with pytest.warns(UserWarning, match="cut at 9"):
        actual = model.generate(ROW, num_beams=1)
    np.testing.assert_array_equal(actual, eager.generate(ROW, **config))


@pytest.mark.parametrize("document", ["", "[]", '{"\\u001b": 1}', "[" * 100_000], ids=len)
def test_a_damaged_config_is_refused(document, tmp_path):
    with pytest.raises(ModelFileError, match=r"cannot load .*its generation config"):
        axloom.load(with_documents("decoder", tmp_path / "m", generation=document))


def test_it_prints_and_pickles_and_keeps_its_limits(model):
    assert repr(model) == "<axloom model m.axloom: generates, vocabulary 320, context 160>"
    copy = pickle.loads(pickle.dumps(model))
    assert copy.generate("A", max_new_tokens=5) == model.generate("A", max_new_tokens=5)
    limited = pickle.loads(pickle.dumps(axloom.load(exported("decoder")[1], max_bytes=64)))
    with pytest.raises(LimitError):
        limited.generate(ROW, max_new_tokens=1)


def test_it_needs_no_pytorch(model):
    code = (
        f"import axloom, sys; model = axloom.load({str(exported('decoder')[1])!r}); "
        f"print(ascii(model.generate({HELLO}, max_new_tokens=5))); import axloom.cli.chat; "
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    expected = ascii(model.generate(HELLO, max_new_tokens=5))
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == expected


@pytest.mark.slow
@torch.no_grad()
def test_an_encoder_decoder_gives_the_decoders_tokens():
    eager, path = exported("translator")
    model, ids = axloom.load(path), IDS.flip(1)
    given = {"max_new_tokens": 12, "repetition_penalty": 2.0}
    assert_same(model, eager, ids, **given)
    given["attention_mask"] = (ids != 0).long()
    assert_same(model, eager, ids, **given, forced_bos_token_id=9, eos_token_id=[*range(200, 260)])
    for start in ([[0, 7]] * 3, [[6, 7]] * 3):
        assert_same(model, eager, ids, **given, decoder_input_ids=torch.tensor(start))
    inputs = {"input_ids": ids, "attention_mask": ids != 0, "decoder_input_ids": ids + 1}
    np.testing.assert_allclose(model(**inputs).logits, eager(**inputs).logits, atol=2e-3, rtol=1e-3)
    with pytest.raises(ArgumentError, match="'decoder_input_ids' is missing"):
        model(ids)
    tokenizer, texts = tiny_tokenizer(), ["Rain", "The cat sat on the mat"]
    new = eager.generate(**tokenizer(texts, padding=True, return_tensors="pt"), max_new_tokens=6)
    expected = tokenizer.batch_decode(new, skip_special_tokens=True)
    assert model.generate(texts, max_new_tokens=6) == expected


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the reply was cut")
def test_speech_gets_its_start_tokens_from_the_config():
    eager, path = exported("transcriber")
    model, sounds = axloom.load(path), torch.randn(3, 4, 12, generator=torch.manual_seed(1))
    assert len(set(eager.detect_language(sounds).tolist())) > 1
    for given in [
        {},
        {"language": "French", "max_new_tokens": 5},
        {"language": ["en", "<|de|>", "fr"], "task": "translate", "max_length": 6},
        {"task": "translate", "attention_mask": torch.ones(3, 12)},
        {"forced_decoder_ids": [[1, 312], [2, 313], [3, 315]]},
        {"decoder_input_ids": torch.tensor([[3, 311]] * 3), "max_new_tokens": 5},
    ]:
        tokens = assert_same(model, eager, sounds, **given)
    end = int(tokens[0, 2])
    assert_same(model, eager, sounds, **given, eos_token_id=end, pad_token_id=end)
    for given, message in [
        ({"language": "klingon"}, "'klingon', not one of de, en, fr|not one of en, fr, de"),
        ({"language": ["en"]}, "1 entries, for a batch of 3"),
        ({"task": "sing"}, "'sing'"),
        ({"language": "en", "is_multilingual": False}, "not multilingual"),
        ({"forced_decoder_ids": [[2, 5]]}, "positions 1, 2"),
        ({"forced_decoder_ids": [[1, 999]]}, "outside the vocabulary"),
        ({"temperature": (0.0, 0.2)}, "temperature is"),
        ({"return_timestamps": True}, "return_timestamps"),
        ({"suppress_tokens": range(316)}, "segments by timestamps"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            model.generate(sounds, **given)
    with pytest.raises(ArgumentError, match="input_features is empty"):
        model.generate(sounds[:0])
    with pytest.raises(ArgumentError, match=r"input_features has shape \(3, 4, 24\)"):
        model.generate(sounds.repeat(1, 1, 2))


@pytest.mark.slow
def test_a_mask_that_an_encoder_of_sound_would_ignore_is_refused(tmp_path):
    document = json.dumps({"decoder_start_token_id": 3, "max_new_tokens": 1})
    model = axloom.load(with_documents("transcriber", tmp_path / "m", generation=document))
    with pytest.raises(ArgumentError, match="takes no attention_mask"):
        model.generate(torch.ones(1, 4, 12), attention_mask=[[1] * 8 + [0] * 4])
