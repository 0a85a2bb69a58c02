"""Checks on pretrained and full-size models: `make models`, or `make models CHECKS="t5-small"`.

Each runs in a process of its own under `strict`, prints what it measured, and fails on a miss.
"""

import multiprocessing
import resource
import subprocess
import sys
import tempfile
import time

import torch
import transformers as hf
from architectures import FULL, pretrained, tokens
from model_runs import CountingBackend, errors, generated, labelled_batches, losses

import axloom

CAUSAL = {"distilgpt2": "distilbert/distilgpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
GENERATORS = {
    "smollm2": (hf.AutoModelForCausalLM, CAUSAL["smollm2"]),
    "gpt2": (hf.AutoModelForCausalLM, "openai-community/gpt2"),
    "flan-t5-small": (hf.AutoModelForSeq2SeqLM, "google/flan-t5-small"),
    "whisper-tiny": (hf.AutoModelForSpeechSeq2Seq, "openai/whisper-tiny"),
}
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PROMPT = "The history of the printing press begins"
SENTENCES = [
    "Yes.",
    "Where is the nearest railway station?",
    "A compiler turns a model into machine code.",
    "The river floods every spring, so the farmers plant late.",
    "She paid $1,250 for 3 tickets on 14 March, and never saw the show.",
    "Antibiotics do not work against viruses, although many patients still ask for them.",
    "The printing press spread from Mainz to over two hundred cities within fifty years, and made "
    "books cheap enough for merchants and their children to own.",
]


def check_inference(name):
    ours, eagers = errors(*FULL[name]())
    return f"error against float64 {ours:.1e}, eager's {eagers:.1e}", ours <= 4 * eagers


def check_generation(name, cache):
    model = pretrained(hf.AutoModelForCausalLM, CAUSAL[name])
    prompt = hf.AutoTokenizer.from_pretrained(CAUSAL[name])(PROMPT, return_tensors="pt")
    expected, actual, compilations = generated(model, prompt, 64, cache)
    same = int((expected == actual).sum())
    return (
        f"{same} of 64 tokens are eager's, {compilations} compilations",
        same == 64 and compilations <= 3,
    )


def check_exported_generation(name):
    model = pretrained(*GENERATORS[name])
    with tempfile.TemporaryDirectory() as folder:
        axloom.export(model, path=f"{folder}/model.axloom", generate=True)
        return compare_generation(model, axloom.load(f"{folder}/model.axloom"))


def compare_generation(model, loaded):
    """Greedy tokens for one row, and for a padded batch or with other start tokens."""
    if model.main_input_name == "input_features":
        seconds = torch.arange(48_000) / 16_000
        sounds = [(seconds**2 * 900).sin().numpy(), torch.randn(48_000).numpy() / 10]
        extractor = hf.AutoFeatureExtractor.from_pretrained(model.name_or_path)
        one, both = (
            extractor(s, sampling_rate=16_000, return_tensors="pt") for s in (sounds[0], sounds)
        )
        calls = [one, both, {**both, "language": "french", "task": "translate"}]
    else:
        side = "right" if model.config.is_encoder_decoder else "left"
        tokenizer = hf.AutoTokenizer.from_pretrained(model.name_or_path, padding_side=side)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        texts = [PROMPT], [f"Translate to German: {each}" for each in SENTENCES[1:]]
        calls = [tokenizer(each, padding=True, return_tensors="pt") for each in texts]
    same = count = 0
    for call in calls:
        expected, actual = (m.generate(**call, max_new_tokens=48) for m in (model, loaded))
        same, count = same + (expected.tolist() == actual.tolist()), count + expected.numel()
    return f"{same} of {len(calls)} results are eager's, with {count} tokens", same == len(calls)


def rounded(model, precision):
    options = {"precision": precision, "strict": True}
    return torch.compile(model, backend="axloom", dynamic=False, options=options)


@torch.no_grad()
def check_embeddings(precision, least):
    model, tokenizer = pretrained(hf.AutoModel, MINILM), hf.AutoTokenizer.from_pretrained(MINILM)
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    mask = batch["attention_mask"][..., None]
    sums = (
        (f(**batch).last_hidden_state * mask).sum(1) for f in (model, rounded(model, precision))
    )
    word, *sentences = torch.cosine_similarity(*sums).tolist()
    measured = (
        f"cosine with float32's embedding {min(sentences):.5f} at least; one word, {word:.5f}"
    )
    return measured, min(sentences) >= least


@torch.no_grad()
def check_next_tokens(precision, most):
    model = pretrained(hf.AutoModelForCausalLM, CAUSAL["smollm2"])
    ids = hf.AutoTokenizer.from_pretrained(CAUSAL["smollm2"])(
        " ".join(SENTENCES), return_tensors="pt"
    )
    exact, ours = (
        f(ids.input_ids, use_cache=False).logits[0].log_softmax(-1)
        for f in (model, rounded(model, precision))
    )
    divergence = (exact.exp() * (exact - ours)).sum(-1).mean().item()
    return f"the KL divergence from float32 is {divergence:.4f}", divergence <= most


def fine_tuned(compiled):
    """The losses, and the peak resident MiB of the whole process, compilation included."""
    prepare()
    model = pretrained(
        hf.AutoModelForSequenceClassification,
        MINILM,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
        problem_type="single_label_classification",
    )
    curve = losses(model, labelled_batches(50, 16, 128, model.config.vocab_size), compiled, 2e-5)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return curve, peak >> (20 if sys.platform == "darwin" else 10)


def check_training():
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        (expected, eagers), (actual, ours) = pool.map(fine_tuned, [False, True], chunksize=1)
        pool.close()
        pool.join()
    gap = max(abs(a - b) for a, b in zip(actual, expected))
    measured = (
        f"the loss goes from {actual[0]:.3f} to {actual[-1]:.3f}, within {gap:.1e} of eager's; "
        f"peak memory {ours} MiB, eager's {eagers} MiB"
    )
    return measured, gap < 1e-3 and ours <= eagers


def slowdown(fixed, symbolic, arguments):
    """By the least CPU time of each, taken in turns."""
    least = {fixed: float("inf"), symbolic: float("inf")}
    for version in least:
        version(**arguments)
    end = time.process_time() + 1.5
    while time.process_time() < end:
        for version in least:
            start = time.process_time()
            version(**arguments)
            least[version] = min(least[version], time.process_time() - start)
    return least[symbolic] / least[fixed]


@torch.no_grad()
def check_symbolic_sizes():
    torch.set_num_threads(1)
    model, backend = pretrained(hf.AutoModel, MINILM), CountingBackend()
    fixed = torch.compile(model, backend=CountingBackend(), dynamic=False)
    symbolic = torch.compile(model, backend=backend, dynamic=True)
    ratios = {s: slowdown(fixed, symbolic, tokens(*s)) for s in [(4, 40), (2, 9), (8, 128)]}
    times = ", ".join(f"{ratio:.2f} at {b}x{n}" for (b, n), ratio in ratios.items())
    measured = f"{backend.compilations} compilation; time relative to fixed sizes {times}"
    return measured, backend.compilations == 1 and max(ratios.values()) < 1.5


CHECKS = {
    **{name: (check_inference, name) for name in FULL},
    **{
        f"{name}-{cache}-cache": (check_generation, name, cache)
        for name in CAUSAL
        for cache in ("default", "static")
    },
    **{f"{name}-exported": (check_exported_generation, name) for name in GENERATORS},
    "minilm-bfloat16": (check_embeddings, "bfloat16", 0.9999),
    "minilm-int8": (check_embeddings, "int8", 0.999),
    "minilm-int4": (check_embeddings, "int4", 0.9),
    "smollm2-int8": (check_next_tokens, "int8", 0.01),
    "smollm2-int4": (check_next_tokens, "int4", 0.3),
    "minilm-training": (check_training,),
    "minilm-symbolic-sizes": (check_symbolic_sizes,),
}


def prepare():
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    torch.manual_seed(0)


def main(names):
    if unknown := set(names) - CHECKS.keys():
        sys.exit(f"unknown: {', '.join(unknown)}; the checks are {', '.join(CHECKS)}")
    if len(names) != 1:
        runs = [subprocess.run([sys.executable, __file__, name]) for name in names or CHECKS]
        return any(run.returncode for run in runs)
    prepare()
    check, *arguments = CHECKS[names[0]]
    measured, passed = check(*arguments)
    print(f"{'ok  ' if passed else 'MISS'} {names[0]}: {measured}", flush=True)
    return not passed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
