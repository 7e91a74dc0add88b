import importlib.util
import os
import sys

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

# Triton reads this when it is first imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["VGKERN_CACHE_DIR"] = os.path.join(os.path.dirname(__file__), "missing")  # test the shipped configurations
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
if sanitized_path := os.environ.get("VGKERN_SANITIZED_EXTENSION"):  # set by gpu/test_sanitized.py
    spec = importlib.util.spec_from_file_location("vgkern._C", sanitized_path)
    sys.modules["vgkern._C"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["vgkern._C"])

from python_tests.utils import backend_configs
from vgkern.ops.plans import clear_plan_cache

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.explicit, Phase.generate],  # shrinking a failure takes minutes in Triton's interpreter
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "all_cpu_builds: a numerical test, which runs on every CPU instruction set")
    # No test may pass on the PyTorch fallback unnoticed. In pyproject.toml, this filter would load the extension before
    # the sanitized build is substituted.
    config.addinivalue_line("filterwarnings", "error::vgkern.FallbackWarning")


def pytest_collection_modifyitems(items):
    # The longest test starts first, so that the other workers run the rest meanwhile.
    items.sort(key=lambda item: item.path.name != "test_sanitized.py")


def pytest_runtest_logreport(report):
    # tools.gpu_check may stop the run before pytest's own summary.
    if report.failed and os.environ.get("VGKERN_REPORT_FAILURES_AT_ONCE") and "PYTEST_XDIST_WORKER" not in os.environ:
        print(f"\n{report.nodeid}\n{report.longreprtext}", flush=True)


@pytest.fixture(autouse=True)
def reset_seed_and_caches():
    torch.manual_seed(0)
    clear_plan_cache()


# Each fixture runs a test on the fastest CPU build and on these backends.
_OTHER_BACKENDS = {
    "backend_config": backend_configs.REFERENCES + backend_configs.TRITON,
    "kernel_backend": backend_configs.TRITON,
    "extension_backend": backend_configs.REFERENCES + backend_configs.CUDA_EXTENSION + backend_configs.EMULATED_CUDA,
}


def pytest_generate_tests(metafunc):
    is_numerical = metafunc.definition.get_closest_marker("all_cpu_builds")
    cpu_builds = backend_configs.CPU_BUILDS if is_numerical else backend_configs.CPU_BUILDS[:1]
    for fixture_name, configs in _OTHER_BACKENDS.items():
        if fixture_name in metafunc.fixturenames:
            metafunc.parametrize(fixture_name, cpu_builds + configs, ids=str, indirect=True)


def _make_backend_fixture():
    @pytest.fixture
    def activate_backend(request):
        with request.param.activate():
            yield request.param

    return activate_backend


backend_config = _make_backend_fixture()
kernel_backend = _make_backend_fixture()
extension_backend = _make_backend_fixture()
