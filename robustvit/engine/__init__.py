"""Plan a suite, schedule it, and verify each verdict."""
