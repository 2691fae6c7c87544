import sys
from pathlib import Path

from branchwise.kernels import cpu
from branchwise.kernels.cpu.jit import SOURCES


def test_an_edit_to_what_the_cpu_kernels_use_compiles_them_again_and_one_to_gpu_code_does_not():
    modules = [module for name, module in sys.modules.items() if name.startswith("branchwise.kernels.")]
    used = {Path(module.__file__) for module in modules if ".gpu" not in module.__name__}
    assert Path(cpu.__file__) in used <= set(SOURCES)
    assert not [path for path in SOURCES if path.parent.name == "gpu"]
