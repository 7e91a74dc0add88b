"""Large outputs of the CPU kernels request transparent huge pages."""

import re
from pathlib import Path

import pytest
import torch

import vgkern

pytestmark = pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="requires Linux THP")


def has_huge_page_flag(tensor):
    midpoint_address = tensor.data_ptr() + tensor.nbytes // 2
    regions = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
    (flags,) = [flags for start, end, flags in regions if int(start, 16) <= midpoint_address < int(end, 16)]
    return "hg" in flags.split()


def test_large_output_requests_huge_pages():
    x = torch.ones(2**24 + 1)  # each output is a new mapping, with no earlier madvise flags
    results = [vgkern.activation_dropout(x) for _ in range(2)]
    assert all(map(has_huge_page_flag, results))
    assert all(torch.equal(result, x) for result in results)
