"""Import, export and the health check: the calls that go through a whole store."""
