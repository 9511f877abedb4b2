"""What a study is to run: its spaces, its manifest, and the identity of each trial."""
