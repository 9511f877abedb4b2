"""Replays a study's selected trials with measurements on, to describe how they differ."""
