"""What all optimizers share: the interface, building blocks, and the wrappers of a trial."""
