"""Hugging Face's `Trainer` with a sharded model, beside one process. See `rank_scenarios.py`."""

import copy
import os
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from tiny_models import DATA_GLOBS, LLAMA_GLOBS, llama, mixtral, tokens
from torch.distributed.tensor import DTensor
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close
from user_scenarios import CLOSE, assert_same_state

import axloom
from axloom.frontend.torch.sharding.rank_calls import RankCall

TEXTS = [{"input_ids": tokens(1, 5 + n * 7 % 23, seed=n)[0]} for n in range(48)]


def padded(examples):
    rows = [example["input_ids"] for example in examples]
    labels = pad_sequence(rows, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(0), "attention_mask": (labels >= 0).long(), "labels": labels}


def accuracy(prediction):
    return {"right": (prediction.predictions.argmax(-1) == prediction.label_ids).sum().item()}


def trainer_for(model, folder, batch, collator=padded, texts=TEXTS, **settings):
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=batch,
        per_device_eval_batch_size=batch,
        **{"max_steps": 4, "learning_rate": 1e-2, "adam_epsilon": 1e-4, "max_grad_norm": 0.5}
        | {"logging_steps": 1, "disable_tqdm": True, "dataloader_pin_memory": False}
        | settings,
    )
    trainer = transformers.Trainer(
        model, arguments, collator, texts, texts[:10], compute_metrics=accuracy
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def history(trainer):
    names = "loss", "grad_norm", "eval_loss", "eval_right"
    return [float(log[name]) for log in trainer.state.log_history for name in names if name in log]


def follow_one_process(folder, reference, mesh, globs, use_cpu, fsdp=None, **settings):
    """Without `use_cpu`, accelerate does not notice the other processes."""
    model = copy.deepcopy(reference)
    axloom.parallelize(model, tokens(), mesh=mesh, shardings=globs, fsdp=fsdp)
    untrained = copy.deepcopy(reference)
    settings = {"eval_strategy": "steps", "eval_steps": 4, "save_steps": 2, **settings}
    alone = trainer_for(reference, folder / f"alone-{dist.get_rank()}", 4, **settings)
    alone.train()
    batch = 4 // dict(zip(mesh.names, mesh.shape)).get("data", 1)
    ranks = {"RANK": dist.get_rank(), "LOCAL_RANK": dist.get_rank(), "WORLD_SIZE": mesh.size}
    with mock.patch.dict(os.environ, {name: str(value) for name, value in ranks.items()}):
        for resumed in (None, folder / "checkpoint-2"):
            model.load_state_dict(untrained.state_dict())
            trainer = trainer_for(model, folder, batch, use_cpu=use_cpu, **settings)
            assert trainer.is_world_process_zero() == (dist.get_rank() == 0)
            trainer.train(resume_from_checkpoint=resumed and str(resumed))
            assert trainer.model_wrapped is model
            assert_close(history(trainer), history(alone), **CLOSE)
            assert_same_state(model, reference)
    assert_same_state(type(model).from_pretrained(folder / "checkpoint-4"), reference)
    return model


def fine_tuning(folder):
    """Train on batches of changing length, generate, and save."""
    reference, mesh = llama(), axloom.Mesh(model=2)
    model = axloom.parallelize(copy.deepcopy(reference), tokens(), mesh=mesh, shardings=LLAMA_GLOBS)
    alone = trainer_for(reference, folder / f"alone-{dist.get_rank()}", 4, max_steps=12)
    alone.train()
    lengths = set()
    model.register_forward_hook(lambda *call: lengths.add(call[-1].logits.shape[1]))
    trainer = trainer_for(model, folder / "sharded", 4, max_steps=12)
    with mock.patch.object(
        RankCall, "__init__", autospec=True, side_effect=RankCall.__init__
    ) as made:
        trainer.train()
    assert made.call_count <= 2 and len(lengths) > 4
    assert_close(history(trainer), history(alone), **CLOSE)
    model.save_pretrained(folder / "saved")
    loaded = type(model).from_pretrained(folder / "saved")
    assert_same_state(loaded, reference)
    for settings in ({}, {"do_sample": True}, {"num_beams": 2}):
        generated = []
        for each in (model, loaded):
            torch.manual_seed(dist.get_rank() if each is model else 0)
            with mock.patch.object(DTensor, "full_tensor", side_effect=AssertionError("a gather")):
                generated.append(each.eval().generate(tokens(2, 5), max_new_tokens=6, **settings))
        assert_close(*generated)


def with_a_model_dim(folder):
    mesh, globs = axloom.Mesh(model=2), {**LLAMA_GLOBS, "lm_head.weight": ("model", None)}
    settings = {"use_cpu": False, "activation_checkpointing": True, "label_smoothing_factor": 0.1}
    follow_one_process(folder / "model", llama(1), mesh, globs, **settings)


def with_a_data_dim(folder):
    settings = {"use_cpu": True, "gradient_accumulation_steps": 2}
    follow_one_process(folder / "data", llama(1), axloom.Mesh(data=2), DATA_GLOBS, **settings)


def with_fsdp(folder):
    reference, mesh = llama(1, tie_word_embeddings=True), axloom.Mesh(data=2)
    settings = {"use_cpu": True, "fsdp": "data", "gradient_accumulation_steps": 2}
    model = follow_one_process(folder / "fsdp", reference, mesh, DATA_GLOBS, **settings)
    assert model.lm_head.weight.to_local().shape == (25, 32)
    assert_close(*(m.eval().generate(tokens(2, 5), max_new_tokens=3) for m in (model, reference)))


def with_experts(folder):
    """By default their weights are saved under names that `Trainer` does not resume from."""
    globs = {**DATA_GLOBS, "*.experts.*": ("data", None, None)}
    follow_one_process(folder / "experts", mixtral(1), axloom.Mesh(data=2), globs, use_cpu=False)


def with_both_dims(folder):
    mesh, globs = axloom.Mesh(data=2, model=2), {**LLAMA_GLOBS, **DATA_GLOBS}
    settings = {"use_cpu": True, "gradient_accumulation_steps": 2, "load_best_model_at_end": True}
    reference = llama(1, tie_word_embeddings=True)
    follow_one_process(
        folder / "both", reference, mesh, globs, save_steps=2, eval_steps=2, **settings
    )
