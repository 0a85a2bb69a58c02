"""The exceptions that axloom raises."""


class AxloomError(Exception):
    """Base of the errors that are axloom's own."""


class InvalidIRError(AxloomError):
    """A graph or loop nest breaks a rule of its IR."""


class ScheduleError(AxloomError):
    """A scheduling step would change a result."""


class KernelError(AxloomError):
    """A loop kernel's definition breaks a rule of the language."""


class OutOfBoundsError(KernelError, IndexError):
    """A loop kernel would read outside a tensor, for arguments of these shapes."""


class ShardingError(AxloomError, ValueError):
    """A mesh, an annotation or a model cannot be sharded as it is given."""


class RankError(AxloomError, RuntimeError):
    """Another process failed, died, or made another call than this one."""


class DeviceError(AxloomError, RuntimeError):
    """A GPU, its driver or its compiler is missing, or refuses what it is asked."""


class FallbackError(AxloomError):
    """Code cannot be compiled, and `strict` forbids running it in the framework."""


class FallbackWarning(UserWarning):
    """A function, or one call in it, runs in plain NumPy or eager PyTorch."""


class CompilerFailureWarning(FallbackWarning):
    """A bug in axloom stopped a compilation. Results are still right."""


class VerificationError(AxloomError):
    """Under `verify`, a kernel disagrees with the reference."""


class EscapedTracerError(AxloomError):
    """A stand-in for an array was used after its function had been traced."""


class ExportError(AxloomError):
    """A model cannot be written to a file as it is given."""


class ModelFileError(AxloomError, ValueError):
    """A file is no exported model, is damaged, or is of a newer format."""


class ArgumentError(AxloomError, TypeError, ValueError):
    """A loaded model was called with a wrong name, dtype or size."""


class LimitError(AxloomError):
    """A call of a loaded model would take more memory or work than `load` was told to allow."""

    @classmethod
    def of_bytes(cls, wanted: int, limit: int, purpose: str) -> "LimitError":
        return cls(
            f"the call needs {wanted:,} bytes for {purpose}, and the limit is {limit:,}.\n"
            "If you trust the file, pass a larger max_bytes to axloom.load."
        )


class IndexOutOfRangeError(IndexError, RuntimeError):
    """An index tensor points outside its axis. PyTorch raises either base, by operation."""


class IntegerDivisionError(ZeroDivisionError, RuntimeError):
    """An integer was divided by zero. PyTorch raises RuntimeError for it."""


class OutOfMemoryError(MemoryError, RuntimeError):
    """A tensor could not be allocated. PyTorch raises RuntimeError for it."""
