"""The bundled photographs and the run made from them."""
