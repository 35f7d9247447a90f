"""Inputs, projects, subprocess measurement and result tables that all benchmarks share."""
