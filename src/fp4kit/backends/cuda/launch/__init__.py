"""Turns a config into launches: their grids, arguments and workspaces."""
