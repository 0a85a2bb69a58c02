"""The exceptions and warnings that axloom raises."""


class AxloomError(Exception):
    """Base of the errors that are axloom's own.

    >>> import axloom
    >>> try:
    ...     axloom.Mesh(model=0)
    ... except axloom.errors.AxloomError as error:
    ...     print(error)
    the mesh dim 'model' needs a size of 1 or more, not 0
    """


class InvalidIRError(AxloomError):
    """A graph or loop nest breaks a rule of its IR.

    Only a bug in axloom, or in a pass that you are writing, raises it.

    >>> from axloom.ir.dtype import DType
    >>> from axloom.ir.expr import call, const
    >>> call("exp", const(1, DType.INT32))
    Traceback (most recent call last):
    axloom.errors.InvalidIRError: exp does not take 1 operands of int32
    """


class ScheduleError(AxloomError):
    """A scheduling step would change a result.

    >>> import axloom, numpy as np
    >>> total = axloom.kernel(lambda x: axloom.sum_over(len(x), lambda r: x[r]))
    >>> total.schedule(np.ones(8))["sum"].parallel("r")
    Traceback (most recent call last):
    axloom.errors.ScheduleError: sum, loop r: it is reduced, ...
    """


class KernelError(AxloomError):
    """A loop kernel's definition breaks a rule of the language.

    >>> import axloom, numpy as np
    >>> axloom.kernel(lambda x: axloom.compute(2, lambda i: max(x[i], 0)))(np.ones(2))
    Traceback (most recent call last):
    axloom.errors.KernelError: Python branches on an element, ...
    """


class OutOfBoundsError(KernelError, IndexError):
    """A loop kernel would read outside a tensor, for arguments of these shapes.

    >>> import axloom, numpy as np
    >>> axloom.kernel(lambda x: axloom.compute(2, lambda i: x[i + 1]))(np.ones(2))
    Traceback (most recent call last):
    axloom.errors.OutOfBoundsError: `x` is read out of bounds: axis 0 has extent 2 ...
    """


class ShardingError(AxloomError, ValueError):
    """A mesh, an annotation or a model cannot be sharded as it is given.

    >>> import axloom, numpy as np
    >>> axloom.shard(np.ones((4, 4)), "data", "data")
    Traceback (most recent call last):
    axloom.errors.ShardingError: mesh dim "data" is used for both axis 0 and axis 1 ...
    """


class RankError(AxloomError, RuntimeError):
    """Another process failed, died, or made another call than this one.

    >>> from axloom.errors import RankError
    >>> def loss_or_none(sharded_model, batch):
    ...     try:
    ...         return sharded_model(batch)
    ...     except RankError as error:
    ...         print(f"skipping this batch: {error}")
    """


class DeviceError(AxloomError, RuntimeError):
    """A GPU, its driver or its compiler is missing, or refuses what it is asked.

    `torch.compile` turns most of these into a warning, and runs in eager.

    >>> from axloom.errors import DeviceError
    >>> def run(compiled, model, x):
    ...     try:
    ...         return compiled(x)
    ...     except DeviceError:
    ...         return model(x)
    """


class FallbackError(AxloomError):
    """Code cannot be compiled, and `strict` forbids running it in the framework.

    >>> import axloom, numpy as np
    >>> axloom.jit(lambda x: x[x > 0], strict=True)(np.ones(2))
    Traceback (most recent call last):
    axloom.errors.FallbackError: <lambda> cannot be compiled: ...
    """


class FallbackWarning(UserWarning):
    """A function, or one call in it, runs in plain NumPy or eager PyTorch.

    >>> import axloom, numpy as np, warnings
    >>> with warnings.catch_warnings(action="ignore", category=axloom.errors.FallbackWarning):
    ...     axloom.jit(lambda x: x[x > 0])(np.array([1, -1]))
    array([1])
    """


class CompilerFailureWarning(FallbackWarning):
    """A bug in axloom stopped a compilation. Results are still right.

    >>> import axloom, numpy as np, warnings
    >>> with warnings.catch_warnings(action="error", category=axloom.errors.CompilerFailureWarning):
    ...     axloom.jit(lambda x: x + 1)(np.array([1, 2]))
    array([2, 3])
    """


class VerificationError(AxloomError):
    """Under `verify`, a kernel disagrees with the reference.

    >>> import axloom, numpy as np
    >>> try:
    ...     axloom.jit(lambda x: np.exp(x).sum(), verify=True)(np.zeros(4))
    ... except axloom.errors.VerificationError as error:
    ...     print(f"a bug to report: {error}")
    np.float64(4.0)
    """


class EscapedTracerError(AxloomError):
    """A stand-in for an array was used after its function had been traced.

    >>> import axloom, numpy as np
    >>> def check(x):
    ...     raise ValueError(x)
    >>> try:
    ...     axloom.jit(check, strict=True)(np.ones(2))
    ... except ValueError as error:
    ...     error.args[0] + 1
    Traceback (most recent call last):
    axloom.errors.EscapedTracerError: ...
    """


class ExportError(AxloomError):
    """A model cannot be written to a file as it is given.

    >>> import axloom, numpy as np
    >>> axloom.export(lambda x: np.unwrap(x), np.ones(4), path="angles.axloom")
    Traceback (most recent call last):
    axloom.errors.ExportError: unwrap cannot be exported: ...
    """


class ModelFileError(AxloomError, ValueError):
    """A file is no exported model, is damaged, or is of a newer format.

    >>> import axloom
    >>> axloom.load(axloom.__file__)
    Traceback (most recent call last):
    axloom.errors.ModelFileError: cannot load ...: it is cut short, damaged or no safetensors ...
    """


class ArgumentError(AxloomError, TypeError, ValueError):
    """A loaded model was called with a wrong name, dtype or size.

    >>> import axloom, numpy as np, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     axloom.export(lambda x: -x, np.ones(2), path=f"{folder}/m.axloom")
    ...     axloom.load(f"{folder}/m.axloom")(np.ones(2, np.int32))
    Traceback (most recent call last):
    axloom.errors.ArgumentError: x is int32, but the model takes float64[2]
    """


class LimitError(AxloomError):
    """A call of a loaded model would take more memory or work than `load` was told to allow.

    >>> import axloom, numpy as np, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     axloom.export(lambda x: -x, np.ones(100), path=f"{folder}/m.axloom")
    ...     axloom.load(f"{folder}/m.axloom", max_bytes=64)(np.ones(100))
    Traceback (most recent call last):
    axloom.errors.LimitError: the call needs 800 bytes for its results, and the limit is 64...
    """

    @classmethod
    def of_bytes(cls, wanted: int, limit: int, purpose: str) -> "LimitError":
        return cls(
            f"the call needs {wanted:,} bytes for {purpose}, and the limit is {limit:,}.\n"
            "If you trust the file, pass a larger max_bytes to axloom.load."
        )


class TruncationWarning(UserWarning):
    """`encode` has left out the part of a text that lies beyond the model's `max_seq_length`.

    >>> import axloom, warnings
    >>> def encode_whole(model, texts):
    ...     with warnings.catch_warnings(action="error", category=axloom.errors.TruncationWarning):
    ...         return model.encode(texts)
    """


class IndexOutOfRangeError(IndexError, RuntimeError):
    """An index tensor points outside its axis. PyTorch raises either base, by operation.

    >>> import axloom, numpy as np
    >>> axloom.jit(lambda x, at: x[at], strict=True)(np.ones(2), np.array([0, 5]))
    Traceback (most recent call last):
    axloom.errors.IndexOutOfRangeError: index out of range, in the kernel for:...
    """


class IntegerDivisionError(ZeroDivisionError, RuntimeError):
    """An integer was divided by zero. PyTorch raises RuntimeError for it.

    >>> import torch
    >>> torch.compile(lambda x: x // (x - 1), backend="axloom")(torch.tensor([1, 2]))
    Traceback (most recent call last):
    axloom.errors.IntegerDivisionError: ZeroDivisionError: integer division by zero...
    """


class OutOfMemoryError(MemoryError, RuntimeError):
    """A tensor could not be allocated. PyTorch raises RuntimeError for it.

    >>> import torch
    >>> torch.compile(lambda x: x.expand(2**30, 2**29) + 1, backend="axloom")(torch.ones(1))
    Traceback (most recent call last):
    axloom.errors.OutOfMemoryError: ...
    """
