"""Record a model's layers on one platform, and compare them on another."""

import hpu_runtime.platforms  # noqa: F401 (first, as it imports torch with care)
