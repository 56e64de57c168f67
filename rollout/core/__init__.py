"""The running engine: start-up, the step loop, its lifecycle, and the commands that change it."""
