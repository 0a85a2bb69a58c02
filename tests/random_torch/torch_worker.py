"""A process that makes calls for its parent, and is replaced if one crashes or hangs it."""

import faulthandler
import gc
import logging
import multiprocessing

SECONDS_FOR_A_CALL = 120
_CALLS_IN_A_LIFE = 2000
"""PyTorch's tracer keeps something of every program."""

if "forkserver" in multiprocessing.get_all_start_methods():
    _context = multiprocessing.get_context("forkserver")
    _context.set_forkserver_preload(["torch._dynamo", "axloom.frontend.torch.backend"])
else:
    _context = multiprocessing.get_context("spawn")


class Died(Exception):
    """The process crashed or hung."""


class Worker:
    def __init__(self):
        self._process = None

    def __call__(self, function, *args):
        if self._process is None:
            self._connection, theirs = _context.Pipe()
            self._process = _context.Process(target=_serve, args=(theirs,), daemon=True)
            self._process.start()
            self._calls = 0
            theirs.close()
        try:
            self._connection.send((function, args))
            raised, outcome = self._connection.recv()
        except (EOFError, ConnectionError):
            raise Died(f"the process died with status {self.close()}") from None
        self._calls += 1
        if self._calls == _CALLS_IN_A_LIFE:
            self.close()
        if raised:
            raise outcome
        return outcome

    def close(self):
        """Returns the exit status."""
        process, self._process = self._process, None
        if process is None:
            return None
        self._connection.close()
        process.join()
        return process.exitcode


def _serve(connection):
    faulthandler.enable()
    logging.disable(logging.ERROR)  # PyTorch logs the errors that it also raises.
    gc.freeze()
    gc.set_threshold(50_000, 5, 5)
    while True:
        try:
            function, args = connection.recv()
        except EOFError:
            return
        faulthandler.dump_traceback_later(SECONDS_FOR_A_CALL, exit=True)
        try:
            reply = False, function(*args)
        except Exception as error:
            reply = True, error
        faulthandler.cancel_dump_traceback_later()
        connection.send(reply)
