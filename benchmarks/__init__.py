"""`python -m benchmarks`: time each op and model against its baselines.

Each suite is a module with a `generate_cases` function.
"""

import os

# Memory is measured with torch's profiler, which otherwise logs each start and stop.
os.environ.setdefault("KINETO_LOG_LEVEL", "6")
