import pytest

from python_tests.utils.datasets import TINY_MODEL_FLAGS, write_dataset
from vgkern.cli.main import main


@pytest.fixture(scope="session", params=["vigt", "prvg"])
def run_directory(request, tmp_path_factory):
    """Return a directory with a tiny trained model and its data."""
    directory = tmp_path_factory.mktemp(request.param)
    flags = [
        f"--preset={request.param}-small",
        *write_dataset(directory),
        *TINY_MODEL_FLAGS,
        "--epochs=1",
        f"--out={directory}",
    ]
    assert main(["train", *flags]) == 0
    return directory
