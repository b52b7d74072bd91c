"""Which channels connect, and models with fewer of them."""
