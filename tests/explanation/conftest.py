import pytest

from axloom.explanation import report_data
from axloom.explanation.roofline import Roofline


@pytest.fixture
def known_roofline(monkeypatch):
    monkeypatch.setattr(report_data, "measure_roofline", lambda host: Roofline(2e10, 1e11))
