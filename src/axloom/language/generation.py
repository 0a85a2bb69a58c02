"""A loaded model that generates text."""

from __future__ import annotations

import contextlib
import math
import numbers
import warnings
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from axloom.errors import ArgumentError
from axloom.language import speech
from axloom.language.conversations import Conversation, Conversations
from axloom.language.decoding import Decoding
from axloom.language.prompts import Mask, Prompt, take_prompt, token_ids
from axloom.language.sampling import Tokens
from axloom.language.settings import Settings, parse_config, settings_of, without_effect
from axloom.language.steps import Sequences, Steps
from axloom.language.text import Text, TextStream
from axloom.shipping.ahead import Stated
from axloom.shipping.arguments import Binder
from axloom.shipping.fields import inside
from axloom.shipping.limits import Limits
from axloom.shipping.model import Model
from axloom.shipping.source import ModelFile
from axloom.shipping.trees import Fields

_USUAL_LENGTH = 20
"""Hugging Face's default for `max_length`."""


class LanguageModel(Model):
    """What `axloom.load` gives for a file exported with `generate=True`. Threads may share it.

    >>> import axloom, tempfile, torch, transformers
    >>> config = transformers.GPT2Config(n_layer=1, n_embd=24, vocab_size=64, eos_token_id=None)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     original = transformers.GPT2LMHeadModel(config).eval()
    ...     axloom.export(original, path=f"{folder}/m.axloom", generate=True)
    ...     model = axloom.load(f"{folder}/m.axloom")
    >>> model.generate([[5, 6, 7]], max_new_tokens=4).shape
    (1, 7)
    """

    def __init__(self, source: ModelFile, limits: Limits) -> None:
        super().__init__(source, limits)
        self._steps, self._text = Steps(source, limits), Text(source.contents.documents)
        self._conversations = Conversations()
        with inside("its generation config"):
            self._config = config = parse_config(source.contents.documents["generation"])
            is_speech = self._steps.encoder and "return_timestamps" in config
            self._speech = speech.Speech(config, self._steps.vocabulary) if is_speech else None

    def __repr__(self) -> str:
        steps, precision = self._steps, self._source.interface.precision
        source = f" from {steps.encoder_inputs[0]}" if steps.encoder_inputs else ""
        context = f", context {steps.context:,}" if steps.context else ""
        rounded = f", rounded to {precision}" if precision != "float32" else ""
        name = self._source.path.name
        return (
            f"<axloom model {name}: generates{source}, "
            f"vocabulary {steps.vocabulary:,}{context}{rounded}>"
        )

    def _compile_ahead(self, stated: Stated) -> None:
        self._steps.compile_ahead(stated)
        if self._text.has_tokenizer:
            with contextlib.suppress(ImportError):  # Token ids need no library.
                self._text.encode("")

    def __call__(self, inputs: Any = None, attention_mask: Any = None, /, **given: Any) -> Fields:
        """Every position's `logits`, as the original's `forward` gives for rows without padding."""
        if attention_mask is not None and "attention_mask" in given:
            raise ArgumentError("the argument 'attention_mask' was given twice")
        given.setdefault("attention_mask", attention_mask)
        prompt = self._take_prompt(inputs, given)
        for name in given.keys() - {"use_cache"}:
            raise ArgumentError(f"a call takes no argument {name!r}; did you mean model.generate?")
        if prompt.ids is None:
            raise ArgumentError("the argument 'decoder_input_ids' is missing")
        sequences = self._steps.start(prompt.batch, prompt.encoded)
        return Fields(logits=sequences.extend(prompt.ids, prompt.mask, every_position=True))

    def _take_prompt(self, first: Any, given: dict[str, Any]) -> Prompt:
        if self._speech:  # Its mask only tells Hugging Face where long recordings end.
            given.pop("attention_mask", None)
        return take_prompt(first, given, self._steps, self._text)

    def _bound(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[dict[str, int], list[Any]]:
        """For `explain`: the sizes of a first step that takes the whole prompt."""
        given = dict(zip(["attention_mask"], args[1:])) | dict(kwargs)
        prompt = self._take_prompt(args[0] if args else None, given)
        length, sizes = 1 if prompt.ids is None else prompt.ids.shape[1], dict[str, int]()
        if encoder := self._steps.encoder:
            binder = Binder(encoder)
            sizes = binder.sizes([array.shape for array in binder.arrays((), prompt.encoded)])
        return {**sizes, "batch": prompt.batch, "length": length, "total": length}, []

    def generate(self, inputs: Any = None, /, *, streamer: Any = None, **settings: Any) -> Any:
        """Hugging Face's `generate`, with a `seed`. Token ids give an array of the prompt and the
        new tokens. A text or chat messages give the new text, and a list of those gives a list."""
        if streamer is not None and not (hasattr(streamer, "put") and hasattr(streamer, "end")):
            raise ArgumentError("streamer must have the methods put and end, as Hugging Face's do")
        try:
            call = Call(self, inputs, settings)
            if streamer is not None:
                streamer.put(call.decoding.tokens.copy())
            for _ in call.run():
                if streamer is not None:
                    streamer.put(call.decoding.tokens[:, -1].copy())
        finally:
            if streamer is not None:  # A thread that reads it would wait for ever.
                streamer.end()
        return call.result()

    def stream(self, inputs: Any = None, /, **settings: Any) -> Iterator[Any]:
        """`generate`, as an iterator over pieces of the new text, or over each step's tokens."""
        return Call(self, inputs, settings).pieces()

    def decode(self, ids: Any, /, skip_special_tokens: bool = True) -> str | list[str]:
        """The text of a row of token ids, or a list with each row's."""
        rows = ids.tolist() if hasattr(ids, "tolist") else ids
        if isinstance(rows, list | tuple) and rows and isinstance(rows[0], list | tuple):
            return [str(self.decode(row, skip_special_tokens)) for row in rows]
        row = [] if rows == [] else token_ids(rows, "ids", self._steps.vocabulary)[0]
        return self._text.decode(row, skip_special_tokens)


class Call:
    """One call of `generate`. Its arguments are checked at once, and it runs as it is iterated."""

    def __init__(self, model: LanguageModel, inputs: Any, given: dict[str, Any]) -> None:
        self._model, steps = model, model._steps
        given = _with_config(given)
        self._prompt = prompt = model._take_prompt(inputs, given)
        choices = {k: given.pop(k) for k in speech.CHOICES if model._speech and k in given}
        if model._speech and isinstance(temperature := given.get("temperature"), numbers.Real):
            given.setdefault("do_sample", temperature != 0)  # As in Whisper's own `generate`.
        settings = settings_of(model._config, given, steps.vocabulary)
        for reason in without_effect(given, settings):
            warnings.warn(reason, stacklevel=3)
        self._is_length_given = any(given.get(k) for k in ("max_new_tokens", "max_length"))
        if (times := settings.num_return_sequences) > 1:
            prompt.repeat_rows(times)
            if isinstance(choices.get("language"), list | tuple):
                choices["language"] = [name for name in choices["language"] for _ in range(times)]
        self._is_conversation = False
        if prompt.ids is not None and not steps.encoder:
            sequences, ids, mask = self._for_decoder(prompt.ids, settings)
        else:
            sequences, ids, mask = self._for_encoder_decoder(settings, choices)
        most = self._most_tokens(ids.shape[1], settings)
        self.decoding = Decoding(steps, model._text, sequences, ids, mask, settings, most)

    def _for_decoder(self, ids: Tokens, settings: Settings) -> tuple[Sequences, Tokens, Mask]:
        model, mask, pad = self._model, self._prompt.mask, settings.pad_token_id
        if mask is None:
            is_telling = pad is not None and pad not in settings.eos_token_id
            mask = ids != pad if is_telling else np.ones(ids.shape, bool)
            if not mask.any(axis=1).all():
                raise ArgumentError(
                    f"a row is empty, since it is all the pad token {pad}. If that is no padding, "
                    "pass an attention_mask."
                )
        if not mask[:, -1].all():
            warnings.warn(
                "a row ends in padding, so its reply will be wrong. Pad on the left, with the "
                "tokenizer's padding_side='left'.",
                stacklevel=4,
            )
        self._is_conversation = len(ids) == 1 and bool(mask.all())
        kept = self._is_conversation and model._conversations.take(ids[0], self._prompt.is_chat)
        return kept or model._steps.start(len(ids)), ids, mask

    def _for_encoder_decoder(
        self, settings: Settings, choices: dict[str, Any]
    ) -> tuple[Sequences, Tokens, Mask]:
        model, prompt, vocabulary = self._model, self._prompt, self._model._steps.vocabulary
        start = settings.decoder_start_token_id
        if (start := settings.bos_token_id if start is None else start) is None:
            raise ArgumentError("the generation config has no decoder_start_token_id: pass one")
        first = token_ids([[start]] * prompt.batch, "decoder_start_token_id", vocabulary)
        sequences, ids, mask = model._steps.start(prompt.batch, prompt.encoded), first, prompt.mask
        if prompt.ids is None and model._speech:
            rows = model._speech.start_tokens(first, sequences, choices)
            ids = token_ids(rows, "forced_decoder_ids", vocabulary)
        elif prompt.ids is not None:
            for name in (name for name, value in choices.items() if value is not None):
                raise ArgumentError(f"decoder_input_ids are the start tokens, so {name} cannot be")
            ids = prompt.ids
            if not model._speech and (ids[:, 0] != start).all():
                ids = np.hstack([first, ids])
                mask = None if mask is None else np.hstack([np.ones(first.shape, bool), mask])
        return sequences, ids, np.ones(ids.shape, bool) if mask is None else mask

    def _most_tokens(self, prompt: int, settings: Settings) -> int:
        """A `max_length` counts the prompt, unless it is the default or the prompt is speech's."""
        if settings.max_new_tokens is not None:
            return prompt + settings.max_new_tokens
        if settings.max_length is not None and not self._model._speech:
            return settings.max_length
        most = prompt + (settings.max_length or _USUAL_LENGTH)
        return max(int(min(most, self._model._steps.context or math.inf)), prompt + 1)

    def run(self) -> Generator[list[int]]:
        """The steps of `decoding`. Its state is kept if it ends, or is closed between steps."""
        decoding = self.decoding
        with contextlib.suppress(GeneratorExit):
            yield from decoding
            if decoding.live and decoding.length == decoding.most and not self._is_length_given:
                count = decoding.length - decoding.prompt
                advice = "Pass max_new_tokens to choose the limit."
                warnings.warn(f"the reply was cut at {count} tokens. {advice}", stacklevel=3)
        if self._is_conversation:
            kept = Conversation(decoding.sequences, decoding.tokens[0], decoding.prompt)
            self._model._conversations.keep(kept)

    def result(self) -> Any:
        decoding, model = self.decoding, self._model
        rows = [row[decoding.prompt : n] for row, n in zip(decoding.tokens, decoding.lengths)]
        if self._prompt.is_text:
            texts = [s.add(row.tolist()) + s.end() for s, row in zip(self._text_streams(), rows)]
            return texts[0] if self._prompt.is_single else texts
        if model._speech:
            return model._speech.transcripts(rows, decoding.settings.eos_token_id, decoding.pad)
        return decoding.tokens.copy()

    def pieces(self) -> Generator[Any]:
        """Text as it becomes final, with a piece for each row of a list; or else tokens."""
        with contextlib.closing(self.run()) as steps:
            if not self._prompt.is_text:
                yield from (self.decoding.tokens[:, -1].copy() for _ in steps)
                return
            for pieces in filter(any, self._texts(steps)):
                yield pieces[0] if self._prompt.is_single else pieces

    def _texts(self, steps: Iterator[list[int]]) -> Iterator[list[str]]:
        streams = self._text_streams()
        for rows in steps:
            pieces = [""] * len(streams)
            for row in rows:
                pieces[row] = streams[row].add(self.decoding.tokens[row, -1:])
            yield pieces
        yield [stream.end() for stream in streams]

    def _text_streams(self) -> list[TextStream]:
        """A reply starts a text of its own, but a continuation keeps its first space. It is given
        the whole prompt, since a part might begin within a character."""
        prompt, decoding = self._prompt, self.decoding
        before = 0 if prompt.is_chat or prompt.encoded else decoding.prompt
        return [self._model._text.stream(after=row) for row in decoding.tokens[:, :before].tolist()]


def _with_config(given: dict[str, Any]) -> dict[str, Any]:
    """The arguments, over those in a `generation_config` among them."""
    given = dict(given)
    if (config := given.pop("generation_config", None)) is None:
        return given
    if not hasattr(config, "to_dict"):
        raise ArgumentError("generation_config must be a GenerationConfig; pass a dict with **")
    return {name: value for name, value in config.to_dict().items() if value is not None} | given


def parts_of(model: LanguageModel) -> tuple[Steps, Text, dict[str, Any]]:
    """Attributes would be public."""
    return model._steps, model._text, model._config
