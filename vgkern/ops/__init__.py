"""The functional ops, one package each. Each api.py has the public functions and declares the op."""
