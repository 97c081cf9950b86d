#!/usr/bin/env python3
"""Runs context-prepare from the source tree."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "scripts"))
from context_tools.console import launch  # noqa: E402

launch("prepare", "transformers,jinja2,datasets,xopen")
