"""PMH for other libraries' trainers. Each module needs its library to be installed."""
