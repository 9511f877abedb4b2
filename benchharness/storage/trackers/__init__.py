"""Copies of a trial's reports for other tools: TensorBoard, Weights & Biases and MLflow."""
