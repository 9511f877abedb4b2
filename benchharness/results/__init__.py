"""Loads what trials and studies have stored."""
