"""The life of a trial: setting up, resuming, recording and stopping."""
