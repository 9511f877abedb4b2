"""How far a study has come. Nothing here takes a lock."""
