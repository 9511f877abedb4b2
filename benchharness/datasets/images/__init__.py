"""Decoding, cropping and augmenting images, for any dataset."""
