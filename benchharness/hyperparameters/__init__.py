"""The training hparams, and how all hparams are merged and checked."""
