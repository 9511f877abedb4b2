"""What runs inside a command's own Python: it shifts the seeds, and swaps the optimizer.

Like `standalone`, it imports only PyTorch, the standard library and its relatives.
"""
