"""The parts of a study's page, each with its tables, plots and captions."""
