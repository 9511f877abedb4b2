"""Gzip, text, delimited rows and numbers, as people save them."""
