"""Writes small safetensors files into the folder that it is given."""

import json
import struct
import sys
from pathlib import Path

for dtype, size in {"F32": 4, "BF16": 2, "F16": 2}.items():
    for rows in (2, 3037000500, 2**63 - 1):  # only the first is honest
        header = {
            "__metadata__": {"format": "pt"},
            "norm": {"dtype": dtype, "shape": [3], "data_offsets": [0, 3 * size]},
            "matrix": {"dtype": dtype, "shape": [rows, rows], "data_offsets": [3 * size, 7 * size]},
        }
        text = json.dumps(header).encode()
        data = struct.pack("<Q", len(text)) + text + bytes(range(7 * size))
        Path(sys.argv[1], f"{dtype}-{rows}").write_bytes(data)
