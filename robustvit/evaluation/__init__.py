"""`robustvit.evaluate`: joins data, models, fitted surrogates, the engine and the report."""
