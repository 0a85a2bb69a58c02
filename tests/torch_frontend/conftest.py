import pytest
import torch
from eager_comparison import differences, observe
from interpreter_backend import Recorder
from torch.utils._pytree import tree_leaves, tree_map_only


def fresh_copy(tensor):
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
    return copy.copy_(tensor.detach()).requires_grad_(tensor.requires_grad)


def with_gradients(fn):
    """`fn`, returning also the gradient of each input for a fixed random cotangent."""

    def run(*args):
        outputs = [output for output in tree_leaves(fn(*args)) if output.requires_grad]
        generator = torch.Generator().manual_seed(0)
        cotangents = [torch.randn(o.shape, generator=generator).to(o.dtype) for o in outputs]
        wanted = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.requires_grad]
        gradients = torch.autograd.grad(outputs, wanted, cotangents)
        # Eager makes no promise about a gradient's strides or storage.
        return outputs, [g.clone(memory_format=torch.contiguous_format) for g in gradients]

    return run


class Compiler:
    """Compiles for the reference interpreter or for the real back end, and compares with eager."""

    def __init__(self, native):
        self.native = native
        self.recorder = Recorder()

    def compile(self, fn, strict=True, **settings):
        if self.native:
            return torch.compile(fn, backend="axloom", options={"strict": strict}, **settings)
        return torch.compile(fn, backend=self.recorder, **settings)

    def check_calls(self, fn, makers, fallbacks=(), gradients=False, fullgraph=True, **settings):
        """Each of `makers` builds the arguments of one call."""
        compiled = self.compile(fn, strict=not fallbacks, fullgraph=fullgraph, **settings)
        wrap = with_gradients if gradients else lambda function: function
        for make_args in makers:
            runs = []
            for function in (fn, compiled):
                torch.manual_seed(1)
                runs.append(observe(wrap(function), make_args))
            assert list(differences(*runs)) == []
        if not self.native:
            assert set(self.recorder.fallbacks) == set(fallbacks), self.recorder.externals

    def check(self, fn, *args, **settings):
        self.check_calls(fn, [lambda: tree_map_only(torch.Tensor, fresh_copy, args)], **settings)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture(params=["interpreter", "native"])
def compiler(request):
    return Compiler(native=request.param == "native")
