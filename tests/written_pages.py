"""Arrays that tell which of their elements have been stored to, even with the value that they had.

Such an array lies in a private mapping of a file, where a store gives its page a copy of its own.
The pages that still follow the file afterwards have had none.
"""

import mmap
import tempfile

import numpy as np

PAGE = mmap.PAGESIZE


class Watched:
    """A copy of `values` with a page for each element, or for each block of the last `dense` axes.

    With `dense=0` it has any view that a row-major array has. With more, vectors can store to it.
    """

    def __init__(self, values, dense=0):
        outer, block = values.shape[: values.ndim - dense], values[(0,) * (values.ndim - dense)]
        step = -(-(block.nbytes + 1) // PAGE) * PAGE  # The last byte of a block's pages is spare.
        count = int(np.prod(outer))
        strides = [*(s * step for s in np.empty(outer, np.uint8).strides), *np.copy(block).strides]
        with tempfile.TemporaryFile() as file:
            file.truncate(count * step)
            self._file = mmap.mmap(file.fileno(), 0)
            self._private = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        np.ndarray(values.shape, values.dtype, self._file, 0, strides)[...] = values
        self.array = np.ndarray(values.shape, values.dtype, self._private, 0, strides)
        self._outer = outer

    def written(self):
        """For each block, whether anything has been stored to it."""
        shared, private = (np.frombuffer(m, np.uint8)[PAGE - 1 :: PAGE] for m in self._maps())
        before = private.copy()
        shared ^= 1
        is_written = private == before
        shared ^= 1
        return is_written.reshape(*self._outer, -1).any(-1)

    def _maps(self):
        return self._file, self._private
