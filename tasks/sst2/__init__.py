"""SST-2: the sentiment of film reviews, under embedding noise and paraphrase."""
