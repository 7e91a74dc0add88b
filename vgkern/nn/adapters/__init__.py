"""Replacement of third-party modules that pass an equivalence check against a vgkern module.

attention.py, context_query.py and matcher.py each define a ReplacementRule: the expected structure, the test cases and
the fused forward. equivalence.py runs the test cases on a ModuleProxy, and traces some of them.
swapped.py creates the replacement class.
"""
