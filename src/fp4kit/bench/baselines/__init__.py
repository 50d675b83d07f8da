"""The other implementations that the benchmark times beside fp4kit."""
