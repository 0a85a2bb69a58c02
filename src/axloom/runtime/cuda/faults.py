"""Bad indices and zero divisors, raised by the call that met them.

A kernel sets a flag in the host's memory and runs on. The call waits for the last kernel that can
do so, but as late as it may, so that the GPU has the rest of the call to get on with.
"""

from __future__ import annotations

from collections.abc import Sequence

from axloom.runtime.cuda.host import GpuHost, Stream
from axloom.runtime.cuda.launch import GpuKernelLaunch
from axloom.runtime.faults import Fault, fault_error


class FaultWatch:
    def __init__(self, launches: Sequence[GpuKernelLaunch], host: GpuHost) -> None:
        self._launches = launches
        self._clusters = [cluster for launch in launches for cluster in launch.fallible]
        self._flags, self._marker = host.flags(len(self._clusters)), host.device.marker()
        self.record = self._marker.record
        self.arm(True)

    def arm(self, is_watching: bool) -> None:
        """Unwatched, a fault stops the GPU, as it does in eager PyTorch."""
        address, step = self._flags.ctypes.data * is_watching, self._flags.itemsize * is_watching
        for launch in self._launches:
            launch.report_to([address + step * n for n in range(len(launch.fallible))])
            address += step * len(launch.fallible)

    def check(self) -> None:
        """Wait for what has been recorded, and raise the first fault."""
        self._marker.wait()
        if any(self._flags.data):
            first = int(self._flags.nonzero()[0][0])
            fault = Fault(self._flags[first])
            self._flags.fill(0)
            raise fault_error(self._clusters[first], fault)

    def forget(self, stream: Stream) -> None:
        """After a call has failed otherwise, its faults are not the next one's."""
        self.record(stream)
        self._marker.wait()
        self._flags.fill(0)
