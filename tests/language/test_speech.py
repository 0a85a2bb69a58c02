"""A transcriber's start tokens and result, from its generation config alone."""

from types import SimpleNamespace

import numpy as np
import pytest

from axloom.errors import ModelFileError
from axloom.language.speech import Speech

START, ENGLISH, FRENCH, TRANSLATE, TRANSCRIBE, PLAIN = range(3, 9)
MULTILINGUAL = {
    "lang_to_id": {"<|en|>": ENGLISH, "<|fr|>": FRENCH},
    "task_to_id": {"translate": TRANSLATE, "transcribe": TRANSCRIBE},
    "language_codes": {"french": "fr"},
    "no_timestamps_token_id": PLAIN,
}


@pytest.mark.parametrize(
    ("config", "choices", "expected"),
    [
        ({}, {}, []),
        ({"no_timestamps_token_id": PLAIN}, {}, [PLAIN]),
        ({"no_timestamps_token_id": PLAIN, "forced_decoder_ids": [[1, PLAIN]]}, {}, [PLAIN]),
        (MULTILINGUAL, {}, [FRENCH, PLAIN]),
        (MULTILINGUAL, {"forced_decoder_ids": [[1, None], [2, 9]]}, [FRENCH, 9, PLAIN]),
        (MULTILINGUAL, {"task": "translate"}, [FRENCH, TRANSLATE, PLAIN]),
        (MULTILINGUAL | {"language": "en"}, {}, [ENGLISH, TRANSCRIBE, PLAIN]),
        (MULTILINGUAL | {"language": "en"}, {"language": "French"}, [FRENCH, TRANSCRIBE, PLAIN]),
    ],
)
def test_the_start_tokens(config, choices, expected):
    prefers_high_tokens = SimpleNamespace(extend=lambda ids: np.arange(12.0)[None])
    rows = Speech(dict(config), 12).start_tokens(np.array([[START]]), prefers_high_tokens, choices)
    assert rows == [[START, *expected]]


def test_a_transcript_has_no_end_token():
    rows = [np.array([1, 2]), np.array([1, 9, 1]), np.array([2])]
    transcripts = Speech(dict(MULTILINGUAL), 12).transcripts(rows, (2,), 0)
    assert transcripts.tolist() == [[1, 0, 0], [1, 9, 1], [0, 0, 0]]


@pytest.mark.parametrize(
    "config",
    [
        {"lang_to_id": {"<|en|>": 12}},
        {"task_to_id": [1]},
        {"language_codes": {"french": 1}},
        {"no_timestamps_token_id": "8"},
    ],
)
def test_a_damaged_table_is_refused(config):
    with pytest.raises(ModelFileError):
        Speech(config, 12)
