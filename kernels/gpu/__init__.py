"""The backend for fp16 and bf16 on CUDA, written in Triton. `checked.CheckedBackend` is the way in."""

# For every launch. Triton is changing this default, and warns those who leave it open.
OPTIONS = {"enable_fp_fusion": True}
