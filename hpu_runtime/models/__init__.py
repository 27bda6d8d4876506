"""Model families. They know nothing of devices or padding."""
