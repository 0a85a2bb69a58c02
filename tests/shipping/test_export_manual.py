import json
import re
from pathlib import Path

import numpy as np
from edited_files import seal

import axloom
from axloom.shipping import vocabulary

DOCS = Path(__file__).parents[2] / "docs"


def fenced(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def test_the_format_s_example_is_a_model(tmp_path):
    interface, graph = map(json.loads, fenced("format.md", "json"))
    path = seal(
        tmp_path / "sum.axloom", {"interface": interface, "weights": {}, "graph.0": graph}, {}
    )
    assert axloom.load(path)(np.ones((3, 8), np.float32)).tolist() == [8, 8, 8]


def test_the_format_s_page_has_every_name():
    words = set(re.findall(r"\w+", (DOCS / "format.md").read_text()))
    assert words >= {*vocabulary.FUNCTIONS, *vocabulary.COMBINERS}
