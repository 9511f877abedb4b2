"""How a PyTorch optimizer is built, grouped and driven.

These modules import only PyTorch, the standard library and, by relative imports, each other. The
folder therefore also runs as a package of any name in an environment without the harness.
"""
