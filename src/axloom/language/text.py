"""Text to token ids and back, by the tokenizer in a file, as Hugging Face's tokenizer does it."""

from __future__ import annotations

import contextlib
import importlib
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from axloom.errors import ArgumentError, ModelFileError
from axloom.shipping import fields

if TYPE_CHECKING:
    from axloom.language.templates import ChatTemplate

TOKENIZER, SETTINGS, CHAT_TEMPLATE = "tokenizer", "tokenizer_settings", "chat_template"
"""The names of the documents."""

Messages = Sequence[Mapping[str, Any]]

_INSTALL = 'pip install "axloom[text]"'
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_BEFORE_ANY_SPACED = re.compile(r".*[^ ]{3}|", re.DOTALL)
"""None of `_SPACED` can lie across the end of a match."""
_MARK = "\U0010fffd"
"""A private character, which is put around the control tokens in a message."""


class _Settings(NamedTuple):
    special_tokens: dict[str, str]
    """By the names that a chat template has for them."""
    split_special_tokens: bool
    control_tokens: list[str]
    """In a message, these are encoded as ordinary text."""
    clean_up_spaces: bool
    skipped: frozenset[int]
    """Tokens that are not special, but are left out with those that are."""


class Tokens(NamedTuple):
    ids: list[int]
    types: list[int]
    was_cut: bool


class Text:
    """A file's tokenizer and chat template, each read at its first use. Threads may share it."""

    def __init__(self, documents: Mapping[str, str]) -> None:
        self._documents = documents
        self.has_tokenizer = TOKENIZER in documents
        self.has_chat_template = self.has_tokenizer and CHAT_TEMPLATE in documents

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Nothing is cut or padded."""
        ids: list[int] = self._encodings([text], add_special_tokens)[0].ids
        return ids

    def encode_cut(self, texts: Sequence[str], longest: int, side: str) -> list[Tokens]:
        """Each text with its special tokens. One with over `longest` loses others, at `side`."""
        rows = []
        for text, encoding in zip(texts, self._encodings(texts, True)):
            if is_long := len(encoding) > longest:
                (bare,) = self._encodings([text], False)
                with _as_file_error():
                    bare.truncate(max(longest - (len(encoding) - len(bare)), 0), direction=side)
                    encoding = self._tokenizer.post_process(bare)
            rows.append(Tokens(encoding.ids, encoding.type_ids, is_long))
        return rows

    def render(self, messages: Messages, **variables: Any) -> str:
        """The prompt for a reply. `variables`, such as `tools`, are for the template."""
        return self._template.render(messages, variables)

    def encode_chat(self, messages: Messages, **variables: Any) -> list[int]:
        """What `apply_chat_template(messages, add_generation_prompt=True)` gives."""
        if not (controls := self._settings.control_tokens):
            return self.encode(self.render(messages, **variables), False)
        control = re.compile("|".join(map(re.escape, sorted(controls, key=len, reverse=True))))

        def marked(text: str) -> str:
            return control.sub(rf"{_MARK}\g<0>{_MARK}", text.replace(_MARK, ""))

        prompt = self._template.render(messages, variables, marked)
        first, *rest = re.split(f"{_MARK}(?:({control.pattern}){_MARK})?", prompt)
        ids, newline = self.encode(first, False), self.encode("\n", False)
        for number, piece in enumerate(rest):
            if piece:
                encode = self._spelled if number % 2 == 0 else lambda t: self.encode(t, False)
                # After a newline, the piece gets no space of the kind that starts a text.
                found = encode("\n" + piece)
                ids += found[len(newline) :] if found[: len(newline)] == newline else encode(piece)
        return ids

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        stream = self.stream(skip_special_tokens)
        return stream.add(ids) + stream.end()

    def stream(self, skip_special_tokens: bool = True, after: Sequence[int] = ()) -> TextStream:
        """With `after`, the text continues those tokens, so its first word keeps its space."""
        skipped = self.skipped_tokens if skip_special_tokens else frozenset()
        return TextStream(self._tokenizer, skipped, self._settings.clean_up_spaces, after)

    def token_id(self, name: str) -> int | None:
        """That of a special token such as "pad_token", if the tokenizer has one."""
        token = self._settings.special_tokens.get(name)
        return None if token is None else self._tokenizer.token_to_id(token)

    def _encodings(self, texts: Sequence[str], add_special_tokens: bool) -> list[Any]:
        for text in texts:
            if not isinstance(text, str):
                raise ArgumentError(f"a text is a string, not {reprlib.repr(text)}")
            try:
                text.encode()
            except UnicodeEncodeError as error:
                raise ArgumentError(f"{reprlib.repr(text)} is not valid Unicode: {error}") from None
        tokenizer, options = self._tokenizer, {"add_special_tokens": add_special_tokens}
        with _as_file_error():
            if len(texts) == 1:  # A batch would start the library's threads.
                return [tokenizer.encode(texts[0], **options)]
            return list(tokenizer.encode_batch_fast(texts, **options))

    def _spelled(self, text: str) -> list[int]:
        """Encodes `text` as if the tokenizer had no added tokens."""
        tokenizer = self._tokenizer
        normalizer, splitter = tokenizer.normalizer, tokenizer.pre_tokenizer
        with _as_file_error():
            text = normalizer.normalize_str(text) if normalizer else text
            words = [word for word, _ in splitter.pre_tokenize_str(text)] if splitter else [text]
            tokens = [token for word in words for token in tokenizer.model.tokenize(word)]
        if any(token.value == text.strip() for token in tokens):
            raise ArgumentError(f"a message holds the control token {text.strip()!r}")
        return [token.id for token in tokens]

    @cached_property
    def _tokenizer(self) -> Any:
        splits = self._settings.split_special_tokens
        library = _imported("tokenizers")
        if not library.__version__.startswith("0."):
            raise ImportError(f"text needs tokenizers<1, not {library.__version__}: {_INSTALL}")
        with _as_file_error():
            tokenizer = library.Tokenizer.from_str(self._documents[TOKENIZER])
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = splits
        return tokenizer

    @cached_property
    def skipped_tokens(self) -> frozenset[int]:
        """The special tokens, and any others that decoding leaves out with them."""
        added = self._tokenizer.get_added_tokens_decoder()
        return self._settings.skipped | {n for n, token in added.items() if token.special}

    @cached_property
    def _settings(self) -> _Settings:
        if not self.has_tokenizer:
            raise ArgumentError(
                "the model takes token ids but no text, since its file has no tokenizer. Export "
                "stores the one that lies where the model was loaded from, its `name_or_path`."
            )
        with fields.inside("the settings of the file's tokenizer"):
            stored = fields.parsed(self._documents.get(SETTINGS, ""))
            given = fields.record(stored, " ".join(_Settings._fields))
            named = fields.typed(given["special_tokens"], dict)
            return _Settings(
                {name: fields.typed(token, str) for name, token in named.items()},
                fields.typed(given["split_special_tokens"], bool),
                [fields.typed(token, str) for token in fields.items(given["control_tokens"])],
                fields.typed(given["clean_up_spaces"], bool),
                frozenset(map(fields.integer, fields.items(given["skipped"]))),
            )

    @cached_property
    def _template(self) -> ChatTemplate:
        special_tokens = self._settings.special_tokens
        if not self.has_chat_template:
            raise ArgumentError("the model takes no messages, since its file has no chat template")
        _imported("jinja2")
        from axloom.language.templates import ChatTemplate

        return ChatTemplate(self._documents[CHAT_TEMPLATE], special_tokens)


class TextStream:
    """Decodes one sequence as it grows. The pieces join to what `Text.decode` gives."""

    def __init__(
        self, tokenizer: Any, skipped: frozenset[int], cleans_up: bool, after: Sequence[int]
    ) -> None:
        self._tokenizer, self._skipped, self._cleans_up = tokenizer, skipped, cleans_up
        # A token's text depends on the token before it, so the last piece is decoded again.
        self._done = self._kept(after)
        self._waiting: list[int] = []
        self._held = ""

    def add(self, ids: Iterable[int]) -> str:
        """The new text that no later token can change. Part of a character is held back."""
        self._waiting += self._kept(ids)
        new = self._new_text()
        if new and not new.endswith("\N{REPLACEMENT CHARACTER}"):
            self._done, self._waiting, self._held = self._waiting, [], self._held + new
        settled = _BEFORE_ANY_SPACED.match(self._held) if self._cleans_up else None
        return self._released(settled.end() if settled else len(self._held))

    def end(self) -> str:
        """Whatever was held back."""
        self._held, self._waiting = self._held + self._new_text(), []
        return self._released(len(self._held))

    def _kept(self, ids: Iterable[int]) -> list[int]:
        return [token for token in map(int, ids) if token not in self._skipped]

    def _new_text(self) -> str:
        with _as_file_error():
            old: str = self._tokenizer.decode(self._done, False)
            both: str = self._tokenizer.decode(self._done + self._waiting, False)
            # One bad byte turns a whole run of byte tokens into replacement characters.
            is_longer = both.startswith(old)
            return both[len(old) :] if is_longer else self._tokenizer.decode(self._waiting, False)

    def _released(self, count: int) -> str:
        text, self._held = self._held[:count], self._held[count:]
        for spaced in _SPACED if self._cleans_up else ():
            text = text.replace(spaced, spaced.strip())
        return text


def _imported(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(f"text needs the library {name}: {_INSTALL}") from error


@contextlib.contextmanager
def _as_file_error() -> Iterator[None]:
    """The library raises plain `Exception`s, and its panics are not even those."""
    try:
        yield
    except BaseException as error:
        if type(error) is not Exception and type(error).__name__ != "PanicException":
            raise
        raise ModelFileError(f"the file's tokenizer failed: {str(error)[:200]!r}") from None
