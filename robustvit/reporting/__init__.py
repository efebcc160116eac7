"""Reports. Each is a pure function of run folders, and needs no model."""
