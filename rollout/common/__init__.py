"""Types, options and checks that every other part shares. Importing any of them does not import torch."""
