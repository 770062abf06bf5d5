"""Recorded provider traffic. It is other projects' data, so it lives outside the repository."""

import os
from pathlib import Path

import pytest

CORPUS = Path(os.environ.get("TRIMTAB_CORPUS", Path(__file__).parents[3] / "shared" / "corpus"))
needs_corpus = pytest.mark.skipif(not CORPUS.is_dir(), reason="no recorded traffic; set TRIMTAB_CORPUS")
