"""The built-in datasets, in one folder for each kind of data.

A new dataset is a module in `vision/`, `text/`, `tabular/` or `graphs/`, with a function under
`@datasets.register`. The registry imports every module here, so there is no list to update.
`core/` has what all datasets share, and `tfds/` reads folders that TensorFlow Datasets prepared.
"""
