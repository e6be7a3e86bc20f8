"""What watches a run while it trains. The loop calls each monitor through the methods of `base.Monitor`."""
