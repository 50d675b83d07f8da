"""Where fp4kit meets other libraries' model code."""
