"""Where images are kept: folders, archives, lists, Parquet files and memory."""
