"""What the back ends share: their interface, their view of tensors, and planning that no kernel changes."""
