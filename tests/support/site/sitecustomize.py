"""Python imports this at the start of every process that the tests launch; conftest.py puts it on their path."""

import gc

# Importing torch and transformers makes a million objects, which the collector would scan again and again.
gc.set_threshold(50_000)
