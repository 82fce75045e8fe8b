#!/usr/bin/env bash
# Run this once on every host, in MindSpore's environment, from a folder that all hosts share:
#
#     MASTER_ADDR=<address of host 0> NODE_RANK=<0, 1, ...> ./launch.sh [--stop_at=STEP]
#
# It runs the self-check, and then trains from the newest checkpoint. One host needs neither variable.
# Optional: CHIPS_PER_HOST (8), MASTER_PORT (8118; the next port is used too).
# SIGTERM or Ctrl-C on any host saves and stops the run on all of them.
cd "$(dirname "$0")" && exec python3 -m runner launch "$@"
