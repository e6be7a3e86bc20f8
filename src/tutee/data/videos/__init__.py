"""Videos as images: what their frames are called, which of them are good, and reading one."""
