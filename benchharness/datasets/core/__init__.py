"""What all datasets share: `Dataset`, splits, and the order of examples."""
