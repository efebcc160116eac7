"""Statistics, comparisons, worst cases, the audit and the gate, from run folders alone."""
