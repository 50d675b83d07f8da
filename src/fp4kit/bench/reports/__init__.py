"""The benchmark's results as tables, JSON and charts."""
