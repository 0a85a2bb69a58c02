"""Exported language models, for the benchmarks that start a process of their own."""

import subprocess
import sys
import tempfile
from pathlib import Path

USUAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def language_files(names, precisions):
    """A title and a file for each name and precision. A name may also be an exported file."""
    for name in names or [USUAL_MODEL]:
        if name.endswith(".axloom"):
            yield Path(name).stem, Path(name).resolve()
            continue
        for precision in precisions:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "model.axloom")
                command = [sys.executable, "-m", "axloom", "export", name, "--generate", "--quiet"]
                subprocess.run([*command, "--precision", precision, "-o", path], check=True)
                yield precision, path
