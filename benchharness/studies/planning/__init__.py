"""Which trials a study runs next: its searches, their budgets and their repeats."""
