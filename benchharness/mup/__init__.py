"""The maximal update parameterization: how a model is scaled from its base size."""
