"""A test double of Intel's Gaudi SDK. This package is its public surface; `gaudi_double` does the work."""
