"""Decoding, cropping and augmenting images, shared by the image datasets."""
