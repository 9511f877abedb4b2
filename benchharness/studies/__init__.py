"""Study files, search spaces, and the executors that run a study's trials."""
