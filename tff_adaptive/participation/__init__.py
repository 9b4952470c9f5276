"""Who is sampled and who reports: sampling, availability and stragglers."""
