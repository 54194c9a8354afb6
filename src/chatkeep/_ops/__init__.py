"""The store's operations. Each is a plan, and each statement stands beside the one that uses it."""
