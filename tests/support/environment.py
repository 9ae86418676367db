"""Where the tests' files are, and whether they run on a real GPU."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests" / "data"
TOOLS = ROOT / ".tools"
ON_GPU = os.environ.get("VKQ_TEST_GPU") == "1"
