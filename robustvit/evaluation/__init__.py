"""Run attacks on models, and store the outcomes. `evaluate.py` is the place to start reading.

Each subpackage imports only from those that are listed after it: `execute`, `prepare`, `plan`,
`schedule`, `inference`, `probe` and `verify`.
"""
