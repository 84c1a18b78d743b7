import warnings

import pytest
import torch


@pytest.fixture
def fast_bf16_matmul():
    """Compute a bf16 `mm` in fp32 and round once, as a GPU does. Without bf16 instructions, torch's is much slower."""
    kernel = torch.library.get_kernel("aten::mm", "CPU")

    def compute_matmul(keys, left, right):
        if left.dtype == right.dtype == torch.bfloat16:
            return kernel.call_boxed(keys, left.float(), right.float()).bfloat16()
        return kernel.call_boxed(keys, left, right)

    # Both overloads must round alike, or the forward pass would differ between modes.
    def write_matmul(keys, left, right, *, out):
        return out.copy_(compute_matmul(keys, left, right))

    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # about overriding a kernel
            library.impl("mm", compute_matmul, "CPU", with_keyset=True)
            library.impl("mm.out", write_matmul, "CPU", with_keyset=True)
        yield
