"""`encode`: from texts to embeddings, as sentence-transformers gives them."""

from __future__ import annotations

import contextlib
import functools
import reprlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from axloom import costs
from axloom.errors import ArgumentError, TruncationWarning
from axloom.ir.dtype import DType
from axloom.language.text import Text, Tokens
from axloom.progress import progress, step
from axloom.shipping import fields
from axloom.shipping.ahead import Stated, by_variant, calls_in, compile_ahead
from axloom.shipping.fields import expect, inside
from axloom.shipping.interface import Interface
from axloom.shipping.limits import Limits
from axloom.shipping.model import Model
from axloom.shipping.plans import Plans
from axloom.shipping.source import ModelFile

DOCUMENT, ENTRY = "embedding", "embed"
INPUTS = "input_ids", "attention_mask", "token_type_ids", "pooling_mask"
"""What the entry point may take. The last is the attention mask without the prompt."""
AXES, LEAST_LENGTH = ("batch", "length"), 2

_ONLY_VALUES: dict[str, list[Any]] = {
    "output_value": ["sentence_embedding"],
    "precision": ["float32", None],
    "convert_to_numpy": [True],
    "convert_to_tensor": [False],
    "device": [None, "cpu"],
}
"""Further arguments of sentence-transformers, with the values that ask for what is done anyway."""


class Settings(NamedTuple):
    dimension: int
    max_seq_length: int
    truncation_side: str
    truncate_dim: int | None
    prompts: dict[str, str]
    default_prompt_name: str | None

    @staticmethod
    def parse(source: str) -> Settings:
        given = fields.record(fields.parsed(source), " ".join(Settings._fields))
        prompts = fields.typed(given["prompts"], dict)
        kept, default = given["truncate_dim"], given["default_prompt_name"]
        return Settings(
            fields.integer(given["dimension"], 1, 1 << 20),
            fields.integer(given["max_seq_length"], 1),
            fields.one_of(given["truncation_side"], {"left": "left", "right": "right"}, "side"),
            kept if kept is None else fields.integer(kept, 1),
            {fields.text(name): fields.typed(prompt, str) for name, prompt in prompts.items()},
            default
            if default is None
            else fields.one_of(default, {n: n for n in prompts}, "prompt"),
        )

    def prompt_name_for(self, task: str) -> str | None:
        names = ["query"] if task == "query" else ["document", "passage", "corpus"]
        return next((name for name in names if name in self.prompts), None)

    def prompt(self, name: str | None) -> str:
        name = self.default_prompt_name if name is None else name
        if name is not None and name not in self.prompts:
            raise ArgumentError(f"there is no prompt {name!r}; the model has {list(self.prompts)}")
        return "" if name is None else self.prompts[name]


class Embedder:
    """Tokenises texts, and feeds them to an entry point in batches of similar lengths."""

    def __init__(
        self,
        documents: Mapping[str, str],
        inputs: Sequence[str],
        run: Callable[[list[NDArray[np.int64]]], NDArray[Any]],
    ) -> None:
        with inside("its settings for embeddings"):
            self.settings = Settings.parse(documents[DOCUMENT])
        self.text, self._inputs, self._run = Text(documents), inputs, run

    def tokens(self, texts: Sequence[str]) -> list[Tokens]:
        settings = self.settings
        return self.text.encode_cut(texts, settings.max_seq_length, settings.truncation_side)

    def embed(
        self, texts: Sequence[str], prompt: str, most_texts: int | None = None
    ) -> tuple[NDArray[np.float32], list[int]]:
        """The embeddings, and the positions of the texts that were too long."""
        embeddings = np.empty((len(texts), self.settings.dimension), np.float32)
        cut: list[int] = []
        unpooled = self._prompt_length(prompt) if prompt and "pooling_mask" in self._inputs else 0
        for first in range(0, len(texts), costs.TEXTS_SORTED_TOGETHER):
            part = texts[first : first + costs.TEXTS_SORTED_TOGETHER]
            rows = self.tokens([prompt + text for text in part])
            cut += (first + k for k, row in enumerate(rows) if row.was_cut)
            for batch in batches([len(row.ids) for row in rows], most_texts):
                result = self._run(self._padded([rows[k] for k in batch], unpooled))
                shape = len(batch), self.settings.dimension
                expect(result.shape == shape, "the model gives no embeddings")
                embeddings[first:][batch] = result
            step(f"{first + len(part):,} of {len(texts):,} texts")
        return embeddings, cut

    def _padded(self, rows: Sequence[Tokens], unpooled: int) -> list[NDArray[np.int64]]:
        """Padding goes on the right, where it moves no token's position."""
        lengths = np.array([len(row.ids) for row in rows])
        positions = np.arange(max(lengths.max(), LEAST_LENGTH))
        is_token = positions < lengths[:, None]
        ids, mask, types, pooled = arrays = np.zeros((len(INPUTS), *is_token.shape), np.int64)
        ids[:], mask[:], pooled[:] = self._padding, is_token, is_token & (positions >= unpooled)
        ids[is_token] = [token for row in rows for token in row.ids]
        types[is_token] = [kind for row in rows for kind in row.types]
        return [arrays[INPUTS.index(name)] for name in self._inputs]

    def _prompt_length(self, prompt: str) -> int:
        """With the special token that starts a text, but not one that ends it."""
        ids = self.tokens([prompt])[0].ids
        return len(ids) - (bool(ids) and ids[-1] in self.text.skipped_tokens)

    @functools.cached_property
    def _padding(self) -> int:
        return self.text.token_id("pad_token") or 0


def batches(lengths: Sequence[int], most_texts: int | None = None) -> Iterator[list[int]]:
    """Positions in `lengths`, longest first. A batch ends where its values would leave the cache,
    or where its padding would cost more than another call."""
    batch, longest, padding = list[int](), 0, 0
    for position in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        padding += longest - lengths[position]
        is_full = len(batch) == most_texts or not _has_room(len(batch), longest)
        if batch and (is_full or padding > costs.PADDING_WORTH_A_CALL):
            yield batch
            batch = []
        if not batch:
            longest, padding = lengths[position], 0
        batch.append(position)
    if batch:
        yield batch


def _has_room(texts: Any, length: Any) -> Any:
    return texts * length < costs.EMBEDDED_TOKENS


class EmbeddingModel(Model):
    """What `axloom.load` gives for a sentence-transformers model. Threads may share it.

    >>> import axloom
    >>> def best_match(path, query, documents):
    ...     model = axloom.load(path)
    ...     scores = model.encode_document(documents) @ model.encode_query(query)
    ...     return documents[scores.argmax()]
    """

    def __init__(self, source: ModelFile, limits: Limits) -> None:
        super().__init__(source, limits)
        self._entry = _CompiledEntry(source, limits)
        self._embedder = Embedder(source.contents.documents, self._entry.inputs, self._entry)

    @property
    def max_seq_length(self) -> int:
        """The tokens of a text that count. To change it, set the original's and export again."""
        return self._embedder.settings.max_seq_length

    def encode(
        self,
        inputs: str | Iterable[str],
        prompt_name: str | None = None,
        prompt: str | None = None,
        batch_size: int | None = None,
        show_progress_bar: bool | None = None,
        *,
        normalize_embeddings: bool = False,
        truncate_dim: int | None = None,
        **others: Any,
    ) -> NDArray[np.float32]:
        """A row for each text, or for one string a vector, as `SentenceTransformer.encode` gives.

        `batch_size` is an upper limit. A text beyond `max_seq_length` gets a `TruncationWarning`.
        """
        settings, texts = self._embedder.settings, _texts(inputs)
        _check_options(others, batch_size=batch_size, truncate_dim=truncate_dim)
        if prompt is not None and (prompt_name is not None or not isinstance(prompt, str)):
            raise ArgumentError("prompt takes a string, and is given in place of a prompt_name")
        prompt = settings.prompt(prompt_name) if prompt is None else prompt
        with progress("encoding") if show_progress_bar else contextlib.nullcontext():
            embeddings, cut = self._embedder.embed(texts, prompt, batch_size)
        if cut:
            problem = (
                f"{len(cut):,} of {len(texts):,} texts have over {settings.max_seq_length} tokens, "
                f"the model's max_seq_length, and the rest is left out. The first is text {cut[0]}."
            )
            warnings.warn(problem, TruncationWarning, stacklevel=2)
        embeddings = np.ascontiguousarray(embeddings[:, : truncate_dim or settings.truncate_dim])
        if normalize_embeddings:
            embeddings /= np.maximum(np.linalg.norm(embeddings, axis=1, keepdims=True), 1e-12)
        return embeddings[0] if isinstance(inputs, str) else embeddings

    def encode_query(self, inputs: str | Iterable[str], **options: Any) -> NDArray[np.float32]:
        """`encode`, with the model's prompt for queries if it has one."""
        return self.encode(inputs, **self._for_task("query", options))

    def encode_document(self, inputs: str | Iterable[str], **options: Any) -> NDArray[np.float32]:
        """`encode`, with the model's prompt for documents if it has one."""
        return self.encode(inputs, **self._for_task("document", options))

    def _compile_ahead(self, stated: Stated) -> None:
        """For `encode` of any texts, and for plain calls if sizes are stated."""
        self._embedder.tokens([""])
        self._entry.compile_ahead(self.max_seq_length)
        if stated != {}:
            super()._compile_ahead(stated)

    def _for_task(self, task: str, options: dict[str, Any]) -> dict[str, Any]:
        if options.get("prompt") is None and options.get("prompt_name") is None:
            return options | {"prompt_name": self._embedder.settings.prompt_name_for(task)}
        return options


class _CompiledEntry:
    """Each graph has one plan, so no text compiles another."""

    def __init__(self, source: ModelFile, limits: Limits) -> None:
        entry: Interface = fields.one_of(ENTRY, source.interface.entries, "entry point")
        self.inputs = [each.name for each in entry.inputs]
        layouts = {(each.dtype, each.shape) for each in entry.inputs}
        takes_tokens = {*self.inputs} <= {*INPUTS} and layouts == {(DType.INT64, AXES)}
        gives_one = not entry.state and all(each.result_count == 1 for each in entry.variants)
        expect(takes_tokens and gives_one, f"its entry point {ENTRY} does not embed tokens")
        self._entry, self._limits = entry, limits
        self._plans = {
            each.graph: Plans(source, each, each.form._replace(is_rolled=True), each.example)
            for each in entry.variants
        }
        self._weight_elements = source.weights.elements

    def __call__(self, arrays: list[NDArray[np.int64]]) -> NDArray[Any]:
        sizes = dict(zip(AXES, arrays[0].shape))
        plans = self._plans[self._entry.variant_for(sizes).graph]
        values = plans.form.values(sizes)
        runner = plans.runner_within(self._limits, self._elements(sizes), values)
        result: NDArray[Any] = runner(arrays, values)[0]
        return result

    def compile_ahead(self, longest: int) -> None:
        lengths = range(LEAST_LENGTH, max(longest, LEAST_LENGTH) + 1)
        calls = calls_in({"batch": range(1, costs.EMBEDDED_TOKENS + 1), "length": lengths})
        calls = calls.where(_has_room(calls.sizes["batch"] - 1, calls.sizes["length"]))
        wanted = [(self._plans[v.graph], own) for v, own in by_variant(self._entry, calls)]
        compile_ahead(wanted, self._limits, self._elements)

    def _elements(self, sizes: Mapping[str, int]) -> int:
        return self._weight_elements + sizes["batch"] * sizes["length"]


def _texts(inputs: Any) -> list[str]:
    is_many = isinstance(inputs, Iterable) and not isinstance(inputs, str | bytes | Mapping)
    texts = list(inputs) if is_many else [inputs]
    for position, text in enumerate(texts):
        if not isinstance(text, str):
            raise ArgumentError(
                f"encode takes strings, but text {position} is {reprlib.repr(text)}"
            )
    return texts


def _check_options(others: Mapping[str, Any], **counts: Any) -> None:
    for name, value in others.items():
        if name not in _ONLY_VALUES:
            raise ArgumentError(f"encode does not support the argument {name!r}")
        if value not in _ONLY_VALUES[name]:
            only = _ONLY_VALUES[name][0]
            raise ArgumentError(f"encode supports only {name}={only!r}, not {reprlib.repr(value)}")
    for name, value in counts.items():
        if value is not None and not (isinstance(value, int | np.integer) and value > 0):
            raise ArgumentError(f"{name} takes a positive integer, not {reprlib.repr(value)}")
