"""Whether a job will work on the hosts that were launched, checked in about a minute."""
