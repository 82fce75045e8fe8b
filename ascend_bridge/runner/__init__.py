"""The MindSpore trainer. It is copied into each export and runs in the cluster's own environment.

`layout`, `shape`, `plan` and `folder` need no MindSpore, and the exporting side uses them too.
"""
