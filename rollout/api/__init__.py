"""What a user calls: `RolloutEngine`, which turns arguments into requests and requests into results."""
