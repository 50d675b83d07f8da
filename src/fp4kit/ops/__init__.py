"""The public functions, and the torch.library operators and gradients behind them."""
