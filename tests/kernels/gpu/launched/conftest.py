"""These tests launch the kernels: on the GPU, or on the CPU if TRITON_INTERPRET=1."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

_FLOATS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn}
_BITS = {8: torch.uint8, 16: torch.uint16, 32: torch.uint32}


@pytest.fixture
def device(monkeypatch):
    torch.manual_seed(0)
    if not triton.knobs.runtime.interpret:
        return torch.device("cuda")
    _mend_interpreter(monkeypatch)
    return torch.device("cpu")


@pytest.fixture(autouse=True)
def _poisoned_scratch(monkeypatch):
    """Fresh memory holds NaN, so that reading what no program wrote shows."""

    def new_empty(*arguments, fresh=torch.Tensor.new_empty, **options):
        tensor = fresh(*arguments, **options)
        tensor.untyped_storage().fill_(0xFF)
        return tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)


def _mend_interpreter(monkeypatch):
    """As it comes, it multiplies the bit patterns of bf16, and rounds wrongly to bf16 and e4m3."""
    dot = interpreter.InterpreterBuilder.create_dot

    def convert(data, source, target, rounding):
        numbers = torch.frombuffer(bytearray(data.tobytes()), dtype=_FLOATS[source.name])
        return numbers.to(_FLOATS[target.name]).view(_BITS[target.primitive_bitwidth]).numpy().reshape(data.shape)

    def widened(operand):
        return interpreter.TensorHandle(
            convert(operand.data, operand.dtype, tl.float32, None).view(np.float32), tl.float32
        )

    def patch_tensor(tensor, scope, patch=interpreter._patch_lang_tensor):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())  # 3.6's own fails on NumPy 2.4

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_tensor)
    monkeypatch.setattr(interpreter, "_convert_float", convert)
    monkeypatch.setattr(
        interpreter.InterpreterBuilder, "create_dot", lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)
    )
