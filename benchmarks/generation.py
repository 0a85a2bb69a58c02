"""Races `generate` against llama.cpp: short texts, 2,000 tokens of context, and a batch of 8.

python benchmarks/generation.py [int8 int4=chat.axloom ...] [--model NAME] [--rounds 3]

A precision may name a file that is exported already. llama.cpp is left out unless `gguf` and
`llama-cpp-python` are installed. Its figures are the better of its two kinds of attention, and it
is spared the choice of the next token. KL is the mean divergence of the next token's distribution
from eager float32's, over 512 tokens of Python's manual. "reading" is how often a second the
threads can read as many bytes as axloom's file has.
"""

import argparse
import ctypes
import importlib.util
import logging
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
import transformers as hf
from generation_suite import SMOLLM2

import axloom

FORMATS = {
    "float32": "ALL_F32",
    "bfloat16": "MOSTLY_BF16",
    "int8": "MOSTLY_Q8_0",
    "int4": "MOSTLY_Q4_0",
}
JUDGED_TOKENS = 512
SETTLING_SECONDS = 0.05
"""For the last engine's threads to stop spinning."""


class Case(NamedTuple):
    batch: int
    prompt: int
    new: int
    """The steps after the prompt's."""


PROMPT, REPLY, LONG, BATCH = Case(1, 256, 0), Case(1, 1, 64), Case(1, 2000, 32), Case(8, 64, 32)
COLUMNS = {
    "prompt": (PROMPT, 0),
    "new": (REPLY, 1),
    "prompt of 2,000": (LONG, 0),
    "new after it": (LONG, 1),
    "8 prompts": (BATCH, 0),
    "8 new": (BATCH, 1),
}
"""Each one's case, and which of its two times."""


class Axloom:
    def __init__(self, path):
        self.model, self.path = axloom.load(path), path

    def seconds(self, ids, new):
        """Those of the prompt, and of the steps after it."""
        times = [time.perf_counter()]
        clock = SimpleNamespace(put=lambda _: times.append(time.perf_counter()), end=lambda: None)
        counts = {"max_new_tokens": new + 1, "min_new_tokens": new + 1}
        mask = np.ones_like(ids)
        self.model.generate(ids, attention_mask=mask, **counts, do_sample=False, streamer=clock)
        return times[2] - times[0], times[-1] - times[2]

    def logits(self, ids):
        return self.model(ids).logits


class LlamaCpp:
    def __init__(self, whole, precision):
        import llama_cpp as llama

        logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
        llama.llama_backend_init()
        self._llama, self.path = llama, whole.with_stem(precision)
        rounding = llama.llama_model_quantize_default_params()
        rounding.ftype = getattr(llama, f"LLAMA_FTYPE_{FORMATS[precision]}")
        failed = llama.llama_model_quantize(bytes(whole), bytes(self.path), ctypes.byref(rounding))
        assert not failed
        defaults = llama.llama_model_default_params()
        self._model = llama.llama_model_load_from_file(bytes(self.path), defaults)
        self._vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self._model))

    def seconds(self, ids, new):
        parts = [ids, *[ids[:, :1]] * new]
        runs = [[time for time, _ in self._fed(parts, flash)] for flash in (0, 1)]
        return min(run[0] for run in runs), min(sum(run[1:]) for run in runs)

    def logits(self, ids):
        parts = np.split(ids, ids.shape[1], axis=1)
        return np.stack([row.copy() for _, row in self._fed(parts, flash=1)])[None]

    def close(self):
        self._llama.llama_model_free(self._model)

    def _fed(self, parts, flash):
        """For each part of the rows, its seconds and the last row's logits."""
        llama, rows, total = self._llama, len(parts[0]), sum(part.shape[1] for part in parts)
        settings = llama.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max = rows * max(total, 512), rows
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        settings.flash_attn_type = flash
        context = llama.llama_init_from_model(self._model, settings)
        batch = llama.llama_batch_init(parts[0].size, 0, 1)
        for is_warm in (False, True):
            llama.llama_memory_clear(llama.llama_get_memory(context), True)
            done = 0
            for part in parts if is_warm else [parts[0][:, :32]]:
                batch.n_tokens = part.size
                for n, ((row, column), token) in enumerate(np.ndenumerate(part)):
                    batch.token[n], batch.pos[n], batch.n_seq_id[n] = token, done + column, 1
                    batch.seq_id[n][0], batch.logits[n] = row, column == part.shape[1] - 1
                done, start = done + part.shape[1], time.perf_counter()
                assert llama.llama_decode(context, batch) == 0
                logits = llama.llama_get_logits_ith(context, -1)
                seconds = time.perf_counter() - start
                if is_warm:
                    yield seconds, np.ctypeslib.as_array(logits, (self._vocabulary,))
        llama.llama_batch_free(batch)
        llama.llama_free(context)


def write_gguf(model, path):
    """With no vocabulary. llama.cpp rotates neighbouring pairs, and Hugging Face halves."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2))
            weight = weight.transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def divergence(logits, exact):
    got, wanted = (torch.as_tensor(np.array(x)).double().log_softmax(-1) for x in (logits, exact))
    return (wanted.exp() * (wanted - got)).sum(-1).mean().item()


def race(engines, text, rounds):
    """Each engine's tokens a second by column, and the readings a second. All take turns."""
    weights = np.ones(engines["axloom"].path.stat().st_size // 4, np.float32)
    total, reading = axloom.jit(lambda x: x.sum()), np.inf
    best = {(name, case): np.inf for name in engines for case, _ in COLUMNS.values()}
    for case in (REPLY, BATCH):
        engines["axloom"].seconds(text[: case.batch, None], 1)  # This compiles.
    for number in range(rounds):
        for shift, case in enumerate((PROMPT, REPLY, LONG, BATCH), 4 * number):
            # Each prompt starts differently, so that no engine can reuse a prefix.
            ids = np.resize(text[7 * shift :], (case.batch, case.prompt))
            for name, engine in engines.items():
                time.sleep(SETTLING_SECONDS)
                best[name, case] = np.minimum(best[name, case], engine.seconds(ids, case.new))
        for _ in range(10):
            start = time.perf_counter()
            total(weights)
            reading = min(reading, time.perf_counter() - start)
    speeds = {
        name: [c.batch * (c.prompt, c.new)[k] / best[name, c][k] for c, k in COLUMNS.values()]
        for name in engines
    }
    return speeds, 1 / reading


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("precisions", nargs="*", default=list(FORMATS), metavar="PRECISION[=FILE]")
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    model = hf.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).eval()
    text = np.array(hf.AutoTokenizer.from_pretrained(options.model)(topics["execmodel"]).input_ids)
    judged = text[None, :JUDGED_TOKENS]
    exact = model(torch.from_numpy(judged)).logits
    has_peer = all(map(importlib.util.find_spec, ("llama_cpp", "gguf")))
    has_peer = has_peer and model.config.model_type == "llama"
    widths = [max(len(name), 6) + 2 for name in COLUMNS]
    heads = "".join(name.rjust(width) for name, width in zip(COLUMNS, widths))
    print(f"{'tokens/s':20}{heads}{'KL':>9}{'MiB':>6}{'reading':>9}")
    with tempfile.TemporaryDirectory() as folder:
        whole = Path(folder, "whole.gguf")
        if has_peer:
            write_gguf(model, whole)
        for precision, _, file in (each.partition("=") for each in options.precisions):
            path = Path(file or Path(folder, f"{precision}.axloom"))
            if not file:
                axloom.export(model, path=path, generate=True, precision=precision)
            engines = {"llama.cpp": LlamaCpp(whole, precision)} if has_peer else {}
            engines["axloom"] = Axloom(path)
            speeds, readings = race(engines, text, options.rounds)
            for name, engine in engines.items():
                cells = "".join(f"{speed:{w}.0f}" for speed, w in zip(speeds[name], widths))
                kl, size = divergence(engine.logits(judged), exact), engine.path.stat().st_size
                last = f"{readings:9.0f}" if name == "axloom" else ""
                print(f"{precision:9}{name:11}{cells}{kl:9.4f}{size / 2**20:6.0f}{last}")
            if has_peer:
                ratios = np.divide(speeds["axloom"], speeds["llama.cpp"])
                cells = "".join(f"{ratio:{w - 1}.2f}x" for ratio, w in zip(ratios, widths))
                print(f"{'':9}{'ratio':11}{cells}", flush=True)
                engines["llama.cpp"].close()


if __name__ == "__main__":
    main()
