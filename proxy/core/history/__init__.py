"""Hidden rounds between turns: their keys, their records, and putting them back."""
