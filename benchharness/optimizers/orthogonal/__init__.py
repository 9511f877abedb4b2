"""Muon, NorMuon and Scion, which orthogonalize the momentum of each matrix."""
