"""Control of torch's intra-op thread count."""

import contextlib

import torch


@contextlib.contextmanager
def use_num_threads(num_threads):
    previous_num_threads = torch.get_num_threads()
    torch.set_num_threads(num_threads)
    try:
        yield
    finally:
        torch.set_num_threads(previous_num_threads)
