"""Files of i-vectors."""

import io
import re
import struct
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote

import numpy as np
from torch import Tensor

from ivtorch.report.output import claim_folder
from ivtorch.runtime.errors import require
from ivtorch.workspace import write_whole


def claim_vector_file(path: Path) -> None:
    require(path.suffix in (".npz", ".ark"), f"{path}: must end in .npz, or .ark for Kaldi")
    claim_folder(path.parent, [path.name])


def write_vectors(vectors: Mapping[str, Tensor], path: str | Path) -> None:
    """A new `.npz` with the arrays `paths` and `ivectors`, or a binary Kaldi `.ark`."""
    claim_vector_file(path := Path(path))
    rows = np.array([vector.numpy(force=True) for vector in vectors.values()], "<f4")
    contents = io.BytesIO()
    if path.suffix == ".npz":
        np.savez(contents, paths=np.array(list(vectors)), ivectors=rows)
    else:
        for name, row in zip(vectors, rows, strict=True):
            # White space would end a Kaldi key.
            key = re.sub(r"[\s%]", lambda match: quote(match[0]), name)
            contents.write(key.encode(errors="surrogateescape"))
            contents.write(b" \0BFV \4" + struct.pack("<i", len(row)) + row.tobytes())
    write_whole(path, contents.getbuffer())
