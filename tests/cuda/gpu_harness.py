"""Comparing code that is compiled for a GPU with eager on the same tensors."""

from dataclasses import dataclass

import pytest
import torch
from eager_comparison import differences, observe
from torch.utils._pytree import tree_map_only

import axloom

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="it takes a real GPU")


@dataclass
class Gpu:
    device: str
    """Where its tensors lie."""
    simulated: object = None

    def moved(self, values):
        """Copies of the tensors, with their strides, offsets and shared storage."""
        memories = {}

        def move(x):
            storage = x.untyped_storage()
            if storage._cdata not in memories:
                memories[storage._cdata] = storage.clone().to(device=torch.device(self.device))
            copy = torch.empty(0, dtype=x.dtype, device=self.device)
            copy.set_(memories[storage._cdata], x.storage_offset(), x.shape, x.stride())
            return copy.requires_grad_(x.requires_grad)

        return tree_map_only(torch.Tensor, move, values)

    def compile(self, fn, dynamic=False, **options):
        options = {"strict": True, **options}
        return torch.compile(fn, backend="axloom", dynamic=dynamic, options=options)

    def check(self, fn, *args, compiled=None, **settings):
        compiled = compiled or self.compile(fn, **settings)
        expected = observe(fn, lambda: self.moved(args))
        for _ in self.orders():
            found = list(differences(expected, observe(compiled, lambda: self.moved(args))))
            assert not found, found

    def orders(self):
        """In which the threads take their turns."""
        for backwards in (False, True):
            if self.simulated:
                self.simulated.backwards = backwards
            yield

    def explain(self, fn, *args):
        return axloom.explain(fn, *self.moved(args))
