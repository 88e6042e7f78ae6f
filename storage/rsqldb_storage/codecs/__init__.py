"""Wire formats that both a broker client and the server use."""
