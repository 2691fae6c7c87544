"""What the loader derives from a model's settings."""

from branchwise.engine import ModelConfig
from branchwise.engine.runtime.loader import _bus_name
from support.models import save_tiny


def test_workers_that_compute_in_different_types_share_no_pages(tmp_path):
    """Each of them can store FP8 pages, so the pages' type does not tell them apart."""
    folder = save_tiny(tmp_path)
    options = [{"dtype": dtype} for dtype in ("float32", "bfloat16", "float16")] + [{"quantize": "int8"}]
    assert len({_bus_name(ModelConfig(folder, devices="cpu", **each)) for each in options}) == len(options)
