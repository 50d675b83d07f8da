"""Connects fp4kit to other libraries' model code."""
