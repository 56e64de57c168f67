"""Runs a StepPlan on the device and gives back a StepResult."""
