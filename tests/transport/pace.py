"""A logit processor for the server's process."""

import time
from pathlib import Path


def linger(logits, rows):
    """From the third token, and while the file custom_params["flag"] exists, steps are slow. It then says "slow"."""
    flag = Path(rows[0]["flag"])
    if flag.exists() and min(len(row["output_ids"]) for row in rows) >= 2:
        flag.with_name("slow").touch()
        time.sleep(0.015)  # a step calls it once for each request
    return logits
