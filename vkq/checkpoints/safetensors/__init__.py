"""Models in Hugging Face's folder layout, with float or quantized tensors."""
