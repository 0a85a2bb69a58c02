"""Small tokenizers of the usual kinds, trained on a few sentences."""

import functools

import tokenizers
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

SENTENCES = [
    "The cat sat on the mat, and it didn't move.",
    "Is n't it a fine day ? We 've seen worse , I 'm sure !",
    "A compiler needs no port.",
    "Rain is expected over the hills by the evening, and the rivers will rise.",
    "user assistant system\n<|> _ end start",
]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ '<|start|>' + message.role + '\n' + message.content + '<|end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|start|>assistant\n' }}{% endif %}"
)
KINDS = ["bytes", "pieces", "words"]
_SPECIAL = ["<pad>", "<s>", "</s>", "<unk>", "<|start|>", "<|end|>"]


def tiny_tokenizer(kind="bytes", **settings):
    """`kind` is "bytes" as in GPT-2, "pieces" as in Llama 2, or "words" as in BERT."""
    usual = {"chat_template": CHAT_TEMPLATE, "clean_up_tokenization_spaces": kind == "words"}
    named = dict(zip(["pad_token", "bos_token", "eos_token", "unk_token"], _SPECIAL))
    backend = tokenizers.Tokenizer.from_str(_trained(kind))
    return transformers.TokenizersBackend(tokenizer_object=backend, **usual | named | settings)


@functools.cache
def _trained(kind):
    text = " ".join(SENTENCES)
    if kind == "bytes":
        made = tokenizers.Tokenizer(models.BPE())
        made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        made.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=320, special_tokens=_SPECIAL, initial_alphabet=alphabet, show_progress=False
        )
        made.train_from_iterator(SENTENCES, trainer)
        return made.to_str()
    letters = sorted(set(text) - {" "})
    if kind == "pieces":
        tokens = [*_SPECIAL, *(f"<0x{n:02X}>" for n in range(256)), "▁", *letters, "▁t", "▁a"]
        vocabulary = {token: n for n, token in enumerate(tokens)}
        merges = [("▁", "t"), ("▁", "a")]
        made = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
        made.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        made.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    else:
        words = sorted({word for word in text.split() if word.isalpha()} - {*letters})
        tokens = [*_SPECIAL, *letters, *(f"##{letter}" for letter in letters), *words]
        vocabulary = {token: n for n, token in enumerate(tokens)}
        made = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token="<unk>"))
        made.normalizer = normalizers.BertNormalizer(lowercase=False)
        made.pre_tokenizer, made.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    made.add_special_tokens(_SPECIAL)
    made.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>" if kind == "words" else "<s> $A",
        pair="<s> $A </s> $B:1 </s>:1",
        special_tokens=[("<s>", 1), ("</s>", 2)],
    )
    return made.to_str()
