"""Where two runs part ways. compare.py runs both, and hands them through alignment.py, measuring.py and blame.py."""
