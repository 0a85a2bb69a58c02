"""Counting the plans that loaded models compile, or take from the cache."""

import contextlib
from unittest import mock

from axloom.shipping.source import ModelFile


@contextlib.contextmanager
def plans_made():
    """Gives a list that gets the arguments of each. Weights are packed only for a new plan."""
    made, compiled = [], ModelFile.compiled

    def counted(source, *arguments):
        made.append(arguments)
        return compiled(source, *arguments)

    with mock.patch.object(ModelFile, "compiled", counted):
        yield made
