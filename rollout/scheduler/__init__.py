"""Decides what each step computes. Plain Python and NumPy: it never sees a tensor."""
