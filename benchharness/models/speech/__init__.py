"""Speech recognizers. Each maps `features` and `lengths` to `logits` and `lengths`, for CTC."""
