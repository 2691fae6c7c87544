import os
from importlib.util import find_spec

import torch

# Triton reads TRITON_INTERPRET when it is imported, so without a GPU `test_interpreter` runs `launched` in a process.
if not find_spec("triton"):
    collect_ignore_glob = ["*"]
elif not (torch.cuda.is_available() or os.environ.get("TRITON_INTERPRET") == "1"):
    collect_ignore = ["launched"]
