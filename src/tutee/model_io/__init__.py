"""Reading and writing models in the formats of timm, transformers and ONNX."""
