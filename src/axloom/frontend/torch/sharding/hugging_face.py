"""Make a sharded model an ordinary one for Hugging Face's `transformers`, which is never imported.

To `Trainer`, the whole mesh is one device. Every rank loads the same batch, and the model's globs
cut it. So losses, clipping, metrics and checkpoints are computed as they are in one process.

`Trainer` has its own path for tensor parallelism, but that refuses CPUs and cannot save an
optimiser. Nor does it let a model say how it is to be trained. So its constructor is wrapped, and
a trainer that has a sharded model gets `_OnAMesh` as its first base.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import gc
import inspect
import os
import sys
import weakref
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves, tree_map_only

from axloom.frontend.torch.sharding import eager
from axloom.frontend.torch.sharding.copies import require_alike
from axloom.frontend.torch.sharding.dtensors import whole_of
from axloom.frontend.torch.sharding.modules import EagerMethod
from axloom.frontend.torch.sharding.saving import save_on_first_rank
from axloom.frontend.torch.sharding.state import cut_optimiser_state

_TRAINER = "transformers.trainer"
_batch_parts: weakref.WeakKeyDictionary[torch.nn.Module, int] = weakref.WeakKeyDictionary()
"""For each sharded model, the number of parts into which its globs cut a batch."""


def adapt(model: torch.nn.Module, batch_parts: int) -> None:
    for module in model.modules():
        for name in ("generate", "resize_token_embeddings"):
            if callable(getattr(type(module), name, None)):
                vars(module).setdefault(name, EagerMethod(module, name, is_checked=True))
        if hasattr(type(module), "save_pretrained"):
            vars(module).setdefault("save_pretrained", _SavePretrained(module))
    _batch_parts[model] = batch_parts
    if _TRAINER in sys.modules:
        _wrap_constructor(trainer_class := sys.modules[_TRAINER].Trainer)
        for trainer in [each for each in gc.get_objects() if trainer_class in type(each).__mro__]:
            _adopt(trainer)
    elif _TrainerFinder not in sys.meta_path:
        sys.meta_path.insert(0, _TrainerFinder)


class _SavePretrained:
    def __init__(self, module: Any) -> None:
        self._module = module
        functools.update_wrapper(self, module.save_pretrained, updated=())

    def __call__(self, /, *args: Any, state_dict: Any = None, **kwargs: Any) -> None:
        save = functools.partial(type(self._module).save_pretrained, self._module, *args, **kwargs)
        state = self._module.state_dict() if state_dict is None else state_dict
        if not any(isinstance(leaf, DTensor) for leaf in tree_leaves(state)):
            save(state_dict=state)
            return
        with eager.suspended():
            save_on_first_rank(state, lambda whole: save(state_dict=whole))


@contextlib.contextmanager
def _under_own_names(model: Any) -> Iterator[None]:
    """Some weights, such as Mixtral's experts, are saved under older names by default. `Trainer`
    would skip those when it resumes."""
    save = vars(model).get("save_pretrained")
    if save and "save_original_format" in inspect.signature(save).parameters:
        model.save_pretrained = functools.partial(save, save_original_format=False)
    try:
        yield
    finally:
        if save:
            model.save_pretrained = save


class _TrainerFinder:
    """`transformers` imports its trainer on first use, which may come after `parallelize`."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _TRAINER else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                _wrap_constructor(module.Trainer)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


@functools.cache
def _wrap_constructor(trainer_class: Any) -> None:
    construct, move = trainer_class.__init__, trainer_class._move_model_to_device

    @functools.wraps(construct)
    def __init__(trainer: Any, /, *args: Any, **kwargs: Any) -> None:
        construct(trainer, *args, **kwargs)
        _adopt(trainer)

    def _move_model_to_device(trainer: Any, model: torch.nn.Module, device: Any) -> None:
        if not _parts_of_batch(model):  # Moving a DTensor drops its hooks, even if it stays put.
            move(trainer, model, device)

    trainer_class.__init__, trainer_class._move_model_to_device = __init__, _move_model_to_device


def _parts_of_batch(model: torch.nn.Module) -> int:
    """Zero if no part of the model is sharded."""
    return next((_batch_parts[each] for each in model.modules() if each in _batch_parts), 0)


def _adopt(trainer: Any) -> None:
    if isinstance(trainer, _OnAMesh) or not hasattr(trainer, "state") or not dist.is_initialized():
        return
    if not (parts := _parts_of_batch(trainer.model)):
        return
    trainer.__class__ = type(type(trainer).__name__, (_OnAMesh, type(trainer)), {})
    # The caller may give its arguments to other trainers too.
    trainer.args = args = copy.copy(trainer.args)
    earlier_parts = vars(args.distributed_state).get("batch_parts", 1)
    for name in ("per_device_train_batch_size", "per_device_eval_batch_size"):
        setattr(args, name, getattr(args, name) // earlier_parts * parts)
    trainer._train_batch_size = args.train_batch_size
    # Only the first rank logs and saves.
    args.distributed_state = _alone(
        args.distributed_state,
        process_index=dist.get_rank(),
        local_process_index=int(os.environ.get("LOCAL_RANK", dist.get_rank())),
        batch_parts=parts,
    )
    trainer.state.is_world_process_zero = trainer.is_world_process_zero()
    trainer.state.is_local_process_zero = trainer.is_local_process_zero()
    sys.modules["transformers"].logging.set_verbosity(args.get_process_log_level())
    accelerator = trainer.accelerator
    accelerator.state = _alone(accelerator.state, process_index=0)
    accelerator.dataloader_config.dispatch_batches = False
    accelerator.gather = accelerator.pad_across_processes = lambda value, *_, **__: value
    # This still trims the last batch. Gathering objects would reach the other ranks.
    trainer.gather_function = accelerator.gather_for_metrics
    accelerator.no_sync = lambda model: getattr(model, "no_sync", contextlib.nullcontext)()


def _alone(state: Any, **changes: int) -> Any:
    """A state of `accelerate` for one process. The real ones all share their attributes."""
    private = object.__new__(type(state))
    vars(private).update(vars(state), num_processes=1, **changes)
    private.distributed_type = type(state.distributed_type).NO
    return private


class _OnAMesh:
    def compute_loss(self: Any, *args: Any, **kwargs: Any) -> Any:
        with eager.gathering():  # The loss may be computed from cut logits.
            return super().compute_loss(*args, **kwargs)  # type: ignore[misc]

    def prediction_step(self: Any, *args: Any, **kwargs: Any) -> Any:
        with eager.gathering():
            results = super().prediction_step(*args, **kwargs)  # type: ignore[misc]
        return tree_map_only(DTensor, whole_of, results)

    def get_train_dataloader(self: Any) -> Any:
        """Each rank's workers must make the same batches, even if the collator is random."""
        loader = super().get_train_dataloader()  # type: ignore[misc]
        seeding = getattr(loader, "worker_init_fn", None)
        if isinstance(seeding, functools.partial) and "rank" in seeding.keywords:
            seeding.keywords["rank"] = 0
        return loader

    def _save(self: Any, output_dir: str | None = None, state_dict: Any = None) -> None:
        state = self.model.state_dict() if state_dict is None else state_dict
        save_on_first_rank(state, functools.partial(super()._save, output_dir))  # type: ignore[misc]

    def _save_optimizer_and_scheduler(self: Any, output_dir: str) -> None:
        save = super()._save_optimizer_and_scheduler  # type: ignore[misc]
        optimiser = getattr(self.optimizer, "optimizer", self.optimizer)

        def write(whole: Any) -> None:
            with optimiser.register_state_dict_post_hook(lambda *_: whole):
                save(output_dir)

        save_on_first_rank(optimiser.state_dict(), write)

    def _save_rng_state(self: Any, output_dir: str) -> None:
        if dist.get_rank() == 0:
            super()._save_rng_state(output_dir)  # type: ignore[misc]

    def _save_checkpoint(self: Any, *args: Any, **kwargs: Any) -> None:
        with _under_own_names(self.model):
            super()._save_checkpoint(*args, **kwargs)  # type: ignore[misc]
        require_alike("the end of a checkpoint")  # Any rank may read it next.

    def _load_optimizer_and_scheduler(self: Any, *args: Any, **kwargs: Any) -> None:
        super()._load_optimizer_and_scheduler(*args, **kwargs)  # type: ignore[misc]
        cut_optimiser_state(self.optimizer)
