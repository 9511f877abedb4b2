"""Quantization-aware training (AQT; Abdolrashidi et al. 2021), and what a model costs."""
