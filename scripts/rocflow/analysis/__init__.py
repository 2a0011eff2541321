"""Analysis of stored versions: comparisons, gates, the leaderboard and the run summary."""
