"""Checks in a child process, so that a segfault or a hang costs one operator and not the run."""

import multiprocessing


class WorkerLost(Exception):
    pass


class Worker:
    """Calls `work(*job, on_progress)` in a fork, which inherits the slow imports."""

    def __init__(self, work, patience):
        self._work, self._patience = work, patience
        self._process = self._pipe = None

    def run(self, *job):
        """Raises `WorkerLost` if the child dies, or makes no progress for `patience` seconds."""
        if self._process is None:
            context = multiprocessing.get_context("fork")
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=self._serve, args=[theirs], daemon=True)
            self._process.start()
            theirs.close()
        self._pipe.send(job)
        try:
            while self._pipe.poll(self._patience):
                if (result := self._pipe.recv()) is not None:
                    return result
            problem = f"it made no progress for {self._patience} seconds"
        except EOFError:
            self._process.join()
            problem = f"its process ended with code {self._process.exitcode}"
        self.stop()
        raise WorkerLost(problem)

    def stop(self):
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._pipe.close()
            self._process = None

    def _serve(self, pipe):
        self._pipe.close()
        while True:
            pipe.send(self._work(*pipe.recv(), lambda: pipe.send(None)))
